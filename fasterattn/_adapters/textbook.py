"""The attention functions of the from-scratch Transformer, and its convention for masks."""

from typing import Any

import torch
from torch import Tensor

from fasterattn._adapters.common import attend, check_ungrouped, require
from fasterattn._core import checks
from fasterattn._core.fx import leaf
from fasterattn._core.sparse_mask import SparseMask
from fasterattn._core.strides import unexpanded
from fasterattn._functional.attention import attention

_FOR_GROUPED_HEADS = "use fasterattn.attention for grouped heads"


def self_attention(
    query: Tensor, key: Tensor, value: Tensor, *, need_weights: bool = True
) -> tuple[Tensor, Tensor | None]:
    """`softmax(query @ key.mT / sqrt(E)) @ value`, and the weights `[..., L, S]`.

    With `need_weights=False` the weights are None and never take memory.
    """
    return masked_self_attention(query, key, value, need_weights=need_weights)


@leaf
def masked_self_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | SparseMask | None = None,
    *,
    need_weights: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """`self_attention` without the keys where `mask`, of any dtype, is 0.

    `mask` broadcasts from the right to `[..., L, S]`. A wholly hidden row gives zeros.
    """
    check_ungrouped(query, key, value, _FOR_GROUPED_HEADS)
    need_weights = checks.flag("need_weights", need_weights)
    return attend(query, key, value, need_weights, mask=visible_keys("mask", mask))


@leaf
def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparsity_factor: float = 0.1,
    *,
    mask: Tensor | SparseMask | None = None,
) -> Tensor:
    """Attention over each query's best `max(1, int(S * sparsity_factor))` keys, ties included.

    `mask` is as in `masked_self_attention`, and hides keys before the best are chosen.
    """
    check_ungrouped(query, key, value, _FOR_GROUPED_HEADS)
    share = checks.probability("sparsity_factor", sparsity_factor)
    keys: Any = key.shape[-2] if key.dim() > 1 else 0  # `attention` reports too low a rank
    if isinstance(keys, Tensor):  # under torch.jit.trace
        top_k: Any = (keys.double() * share).long().clamp(min=1)
    else:
        top_k = torch.sym_max(1, torch.sym_int(keys * share))
    return attention(query, key, value, mask=visible_keys("mask", mask), top_k=top_k)


def visible_keys(name: str, mask: Tensor | SparseMask | None) -> Tensor | SparseMask | None:
    """A textbook mask, in which 0 hides and anything else attends, as `attention` takes it."""
    if mask is None or isinstance(mask, SparseMask):
        return mask
    checks.check_tensor(name, mask)
    if mask.dtype is torch.bool:
        return mask
    stored = unexpanded(mask)
    if stored.dtype.is_signed:
        require(
            ~(stored < 0),
            f"{name} has negative entries, so it looks additive, but here 0 hides a key and "
            "anything else attends; pass an additive mask as bias to fasterattn.attention",
        )
    return mask.bool() if stored is mask else stored.bool().expand(mask.shape)
