"""Rotary position embedding on its own, with FlashAttention's arguments."""

import torch
from torch import Tensor

from fasterattn._adapters.common import require
from fasterattn._core import checks
from fasterattn.flash_attn import _arguments, _rotary

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first `rotary_dim` features of each token for its position, with gradients.

    Args:
        x: `[B, L, H, E]`; with `cu_seqlens`, `[tokens, H, E]`.
        cos: `[positions, rotary_dim / 2]`.
        sin: Likewise.
        interleaved: Pair neighbouring features, as GPT-J does; or else halves, as Llama.
        inplace: Write the result to `x`.
        seqlen_offsets: An int or `[B]`: the position of each sequence's first token.
        cu_seqlens: `[B + 1]`: where each packed sequence starts, and where the last one ends.
        max_seqlen: Has no effect.
    """
    _arguments.check_layout("x", x, _arguments.BATCHED if cu_seqlens is None else _arguments.PACKED)
    _rotary.check_tables(cos, sin, x, ("cos", "sin"))
    interleaved, inplace = checks.flag("interleaved", interleaved), checks.flag("inplace", inplace)
    if cu_seqlens is None:
        positions = (
            torch.arange(x.shape[1], device=x.device) + _offsets(seqlen_offsets, len(x), x)[:, None]
        )
    else:
        positions = _packed_positions(x, cu_seqlens, seqlen_offsets)[None]
    require(
        (positions >= 0) & (positions < len(cos)),
        "cos and sin must have a row for each position, counted from seqlen_offsets",
    )
    rotated = _rotary.rotated(
        x if cu_seqlens is None else x[None], cos, sin, positions, interleaved
    )
    if cu_seqlens is not None:
        is_used = torch.arange(len(x), device=x.device) < cu_seqlens[-1]
        rotated = rotated[0].where(is_used[:, None, None], x)
    return x.copy_(rotated) if inplace else rotated


apply_rotary_emb_func = apply_rotary_emb


def _offsets(offsets: int | Tensor, sequences: int, x: Tensor) -> Tensor:
    if not isinstance(offsets, Tensor):
        return torch.full((sequences,), checks.count("seqlen_offsets", offsets, 0), device=x.device)
    checks.check_integers("seqlen_offsets", offsets, x.device)
    if offsets.shape != (sequences,):
        raise ValueError(
            f"seqlen_offsets has shape {list(offsets.shape)}, expected one value for each "
            f"sequence, [{sequences}]"
        )
    return offsets


def _packed_positions(x: Tensor, starts: Tensor, offsets: int | Tensor) -> Tensor:
    """0 for the tokens after the last sequence."""
    checks.check_offsets("cu_seqlens", starts, x.device)
    require(
        (starts.diff() >= 0).all() & (starts[0] == 0) & (starts[-1] <= len(x)),
        "cu_seqlens must rise from 0 to at most the number of tokens in x",
    )
    tokens = torch.arange(len(x), device=x.device)
    sequence = torch.searchsorted(starts.long().contiguous(), tokens, right=True) - 1
    shifts = torch.nn.functional.pad(_offsets(offsets, len(starts) - 1, x), (0, 1)) - starts
    return (tokens + shifts[sequence]).where(tokens < starts[-1], 0)
