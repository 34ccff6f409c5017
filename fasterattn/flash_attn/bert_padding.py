"""Between a padded batch and a packed one."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from fasterattn._core import checks
from fasterattn._core.torch_internals import assert_on_device

__all__ = ["index_first_axis", "pad_input", "unpad_input"]


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens that the masks mark. It waits for a GPU, to learn how many there are.

    Args:
        hidden_states: `[B, L, ...]`.
        attention_mask: `[B, L]`: 1 or True for a token, 0 for padding.
        unused_mask: Likewise, for slots that get room among the tokens and are not yet in use.

    Returns:
        The tokens `[total, ...]`; their places among the `B x L`; `cu_seqlens`, int32 `[B + 1]`;
        the longest length; and the int32 lengths `[B]` by `attention_mask` alone.
    """
    checks.check_tensor("hidden_states", hidden_states)
    packed = used = _marked("attention_mask", attention_mask, hidden_states)
    if unused_mask is not None:
        packed = used | _marked("unused_mask", unused_mask, hidden_states)
    lengths = packed.sum(1, dtype=torch.int32)
    indices = packed.flatten().nonzero().flatten()
    return (
        hidden_states.flatten(0, 1).index_select(0, indices),
        indices,
        functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)),
        cast(int, lengths.max().item()) if lengths.shape[0] else 0,
        used.sum(1, dtype=torch.int32),
    )


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`: `[total, ...]` to `[batch, seqlen, ...]`, padded with zeros."""
    checks.check_tensor("hidden_states", hidden_states)
    checks.check_integers("indices", indices, hidden_states.device)
    if indices.dim() != 1 or indices.shape != hidden_states.shape[:1]:
        raise ValueError(
            f"indices has shape {list(indices.shape)}, expected one place for each token of "
            f"hidden_states, whose shape is {list(hidden_states.shape)}"
        )
    batch, seqlen = checks.integer("batch", batch, 0), checks.integer("seqlen", seqlen, 0)
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_copy_(0, indices.long(), hidden_states).unflatten(0, (batch, seqlen))


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """`input[indices]`, for the places that `unpad_input` gives."""
    checks.check_tensor("input", input)
    checks.check_integers("indices", indices, input.device)
    if indices.dim() != 1:
        raise ValueError(f"indices has shape {list(indices.shape)}, expected [tokens]")
    return input.index_select(0, indices)


def _marked(name: str, mask: Any, hidden_states: Tensor) -> Tensor:
    checks.check_tensor(name, mask, hidden_states.device)
    if mask.dim() != 2 or mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} has shape {list(mask.shape)}, expected the (batch, seqlen) of hidden_states, "
            f"whose shape is {list(hidden_states.shape)}"
        )
    marked = mask.bool()
    if mask.dtype is not torch.bool:
        others = mask != marked
        if torch.compiler.is_compiling():
            assert_on_device(~others.any(), f"{name} must hold only 0 and 1")
        elif others.any():
            raise ValueError(f"{name} must hold only 0 and 1, got {mask[others][0].item()}")
    return marked
