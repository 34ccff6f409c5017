"""Sequences packed into one row and told apart by `cu_seq_lens_q` and `cu_seq_lens_k`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasterattn._adapters.common import require
from fasterattn._adapters.unpadded.attention import SHARED_OPTIONS, Window
from fasterattn._core import checks
from fasterattn._core.eager import is_readable
from fasterattn._functional.attention import varlen_attention


class Packing(NamedTuple):
    query_starts: Tensor  # [sequences + 1], counting through the whole batch
    key_starts: Tensor
    shape: tuple[int, int, int]  # B, L, S
    window: Window


def describe(
    query: Tensor,
    key: Tensor,
    query_starts: Any,
    key_starts: Any,
    tokens: tuple[int, ...] | None,
    causal: bool,
    sliding_window: int | tuple[int, int] | None,
) -> Packing:
    """`tokens` are the B and L of the model's text, if the offsets are of that."""
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    query_starts = checked_offsets("q", query_starts, query.device)
    key_starts = checked_offsets("k", key_starts, query.device)
    if len(query_starts) != len(key_starts):
        raise ValueError(
            f"cu_seq_lens_k has {len(key_starts)} offsets, expected as many as cu_seq_lens_q, "
            f"{len(query_starts)}"
        )
    # Models pass their keywords to every layer, even to one that works on other tokens. So what
    # follows the last offset is padding only among the tokens that the model was given.
    may_be_padded = queries == keys and tokens in (None, (batch, queries))
    for name, starts, length in (("q", query_starts, queries), ("k", key_starts, keys)):
        missing = batch * length - starts[-1:]
        require(
            (missing == 0) | ((missing > 0) & (missing < length) & may_be_padded),
            f"cu_seq_lens_{name} must end at the number of tokens that this layer was given, or "
            "where their last row's padding starts; fasterattn cannot pack tokens of several kinds "
            "or after a filled cache, so pad such a batch instead",
        )
    window = window_of(causal, sliding_window)
    return Packing(query_starts, key_starts, (batch, queries, keys), window)


def window_of(causal: bool, sliding_window: int | tuple[int, int] | None) -> Window:
    if isinstance(sliding_window, tuple):
        left, right = (None if side < 0 else side for side in sliding_window)
    else:
        left = right = None if sliding_window is None else sliding_window - 1
    return left, 0 if causal else right


def checked_offsets(name: str, starts: Any, device: torch.device) -> Tensor:
    """`starts` on the layer's device, which a keyword that the model dropped may not be on."""
    checks.check_tensor(f"cu_seq_lens_{name}", starts)
    if starts.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"cu_seq_lens_{name} must be int32 or int64, got {starts.dtype}")
    if starts.dim() != 1 or len(starts) == 0:
        raise ValueError(
            f"cu_seq_lens_{name} has shape {list(starts.shape)}, expected [sequences + 1]"
        )
    if is_readable(starts):
        checks.check_offset_values(name, starts, checks.LARGEST_INDEX, None)
    return starts.to(device, torch.int64)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    longest: tuple[Any, Any],
    options: dict[str, Any],
) -> Tensor:
    """`[B, L, H, Ev]` from operands `[B, H, length, E]`. `packing` replaces the options' masks."""
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    # These are only hints, and not worth waiting for a GPU.
    queries, keys = (None if isinstance(length, Tensor) else length for length in longest)
    output = varlen_attention(
        query, key, value, packing.query_starts, packing.key_starts,
        max_seqlen_q=queries, max_seqlen_k=keys, window=packing.window,
        **{name: options[name] for name in SHARED_OPTIONS if name in options},
    )  # fmt: skip
    return output.unflatten(0, packing.shape[:2]).contiguous()


def locate(starts: Tensor, batch: int, length: int) -> tuple[Tensor, Tensor]:
    """`[B, length]`: each token's number, and its sequence. Padding is one more sequence."""
    tokens = torch.arange(batch * length, device=starts.device).view(batch, length)
    return tokens, torch.searchsorted(starts, tokens, right=True) - 1


def visible(packing: Packing, by_position: bool) -> Tensor:
    """`[B, 1, L, S]`: the pairs within a sequence; if `by_position`, only the visible ones."""
    batch, queries, keys = packing.shape
    query_tokens, query_sequence = locate(packing.query_starts, batch, queries)
    key_tokens, key_sequence = locate(packing.key_starts, batch, keys)
    padding = len(packing.key_starts) - 1
    of_real_keys = key_sequence.masked_fill(key_sequence == padding, -1)
    result = query_sequence[:, :, None] == of_real_keys[:, None]
    if by_position:
        rows = packing.query_starts[(query_sequence + 1).clamp(max=padding)] - query_tokens
        columns = packing.key_starts[(key_sequence + 1).clamp(max=padding)] - key_tokens
        rows, columns = rows[:, :, None], columns[:, None]  # distances from the sequence's end
        left, right = packing.window
        if left is not None:
            result &= columns <= rows + left
        if right is not None:
            result &= columns >= rows - right
    return result[:, None]
