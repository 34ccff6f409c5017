"""The two masks of `torch.nn.MultiheadAttention`, in which True blocks, as `mask` and `bias`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fasterattn._core import checks
from fasterattn._core.eager import is_readable
from fasterattn._core.strides import unexpanded


def mask_and_bias(
    attn_mask: Tensor | None,
    key_padding_mask: Tensor | None,
    query: Tensor,
    scores_shape: Sequence[int],
    total_keys: int,
) -> tuple[Tensor | None, Tensor | None]:
    """One mask goes in each slot where it can, so that the two are not broadcast together.

    `scores_shape` is `[B, H, L, S]`. The keys from `S` to `total_keys` are visible to all.
    """
    batch, heads, queries, keys = scores_shape
    pairs = padding = None
    if attn_mask is not None:
        _check("attn_mask", attn_mask, query, (queries, keys), (batch * heads, queries, keys))
        pairs = attn_mask if attn_mask.dim() == 2 else attn_mask.view(batch, heads, queries, keys)
        pairs = _widened(pairs, total_keys)
    if key_padding_mask is not None:
        unbatched = [(keys,)] if batch == 1 else []
        _check("key_padding_mask", key_padding_mask, query, (batch, keys), *unbatched)
        padding = _widened(key_padding_mask.view(batch, 1, 1, keys), total_keys)

    if pairs is not None and padding is not None:
        if pairs.dtype is torch.bool and padding.dtype is torch.bool:
            padding = query.new_zeros(padding.shape).masked_fill(padding, -math.inf)
        elif pairs.dtype is not torch.bool and padding.dtype is not torch.bool:
            if not _only_blocks(padding):
                return None, pairs + padding
            padding = padding != 0

    mask = bias = None
    for given in (pairs, padding):
        if given is not None and given.dtype is torch.bool:
            mask = ~unexpanded(given)
        elif given is not None:
            bias = given
    return mask, bias


def compact_copy(bias: Tensor) -> Tensor:
    """A learned one is copied whole, as each of its elements is owed a gradient of its own."""
    return (bias if bias.requires_grad else unexpanded(bias)).clone()


def _check(name: str, mask: Tensor, query: Tensor, *shapes: tuple[int, ...]) -> None:
    checks.check_tensor(name, mask, query.device)
    if mask.dtype is not torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} must be bool (True = blocked) or floating, got {mask.dtype}")
    if not any(mask.shape == shape for shape in shapes):
        expected = " or ".join([str(list(shape)) for shape in shapes])
        raise ValueError(f"{name} has shape {list(mask.shape)}, expected {expected}")


def _widened(mask: Tensor, keys: int) -> Tensor:
    return mask if mask.shape[-1] == keys else functional.pad(mask, (0, keys - mask.shape[-1]))


def _only_blocks(padding: Tensor) -> bool:
    """torch's Transformer layers turn a bool padding mask into 0 and -inf before passing it on."""
    if padding.requires_grad or not is_readable(padding):
        return False
    return bool(((padding == 0) | (padding == -math.inf)).all())
