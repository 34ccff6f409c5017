"""Sequences packed into one row and told apart by `cu_seq_lens_q` and `cu_seq_lens_k`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fasterattn._adapters.common import is_readable, require
from fasterattn._core import checks
from fasterattn._core.eager import is_plain
from fasterattn._core.torch_internals import changes_of
from fasterattn._functional.attention import varlen_attention

# The last answer of `covers` for each living mask: every layer of a pass asks the same question.
_verdicts = WeakIdKeyDictionary()


class Packing(NamedTuple):
    query_starts: Tensor  # [sequences + 1], counting through the whole batch
    key_starts: Tensor
    shape: tuple[int, int, int]  # B, L, S
    causal: bool
    reach: int | None  # how far a query sees on each side


def describe(
    query: Tensor,
    key: Tensor,
    query_starts: Any,
    key_starts: Any,
    causal: bool,
    sliding_window: int | None,
) -> Packing:
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    for name, starts, length in (("q", query_starts, queries), ("k", key_starts, keys)):
        checks.check_tensor(f"cu_seq_lens_{name}", starts, query.device)
        # Models pass their keywords to every layer, even to one that works on other tokens.
        require(
            starts[-1:] == batch * length,
            f"cu_seq_lens_{name} must end at the number of tokens that this layer was given",
        )
    reach = None if sliding_window is None else sliding_window - 1
    return Packing(query_starts, key_starts, (batch, queries, keys), causal, reach)


def attention(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, **options: Any
) -> Tensor:
    """`[B, L, H, Ev]` from operands `[B, H, length, E]`."""
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    for name in ("max_seqlen_q", "max_seqlen_k"):
        if isinstance(options[name], Tensor):  # only a hint, and not worth waiting for a GPU
            options[name] = None
    output = varlen_attention(
        query, key, value, packing.query_starts, packing.key_starts,
        causal=packing.causal, window=(packing.reach, packing.reach), **options,
    )  # fmt: skip
    return output.unflatten(0, packing.shape[:2]).contiguous()


def visible(packing: Packing, by_position: bool) -> Tensor:
    """`[B, 1, L, S]`: the pairs within a sequence; if `by_position`, only the visible ones."""
    batch, queries, keys = packing.shape
    query_sequence, query_from_end = _locate("q", packing.query_starts, batch, queries)
    key_sequence, key_from_end = _locate("k", packing.key_starts, batch, keys)
    result = query_sequence[:, :, None] == key_sequence[:, None]
    rows, columns = query_from_end[:, :, None], key_from_end[:, None]
    if by_position and packing.causal:
        result &= columns >= rows
    if by_position and packing.reach is not None:
        result &= (columns <= rows + packing.reach) & (columns >= rows - packing.reach)
    return result[:, None]


def covers(packing: Packing, mask: Tensor | None) -> bool:
    """Whether, within the sequences, `mask` says just what `attention` does without it."""
    if mask is None:
        return True
    tensors = (mask, packing.query_starts, packing.key_starts)
    # Inference tensors do not count their changes, so an answer about one cannot be kept.
    if not is_plain(tensors) or None in (changes := [changes_of(x) for x in tensors]):
        return False
    question = (*map(id, tensors), *changes, *packing[2:])
    if mask not in _verdicts or _verdicts[mask][0] != question:
        differs = (mask & visible(packing, False)) != visible(packing, True)
        _verdicts[mask] = question, not differs.any(), packing  # the packing keeps the ids taken
    return _verdicts[mask][1]


def _locate(name: str, starts: Tensor, batch: int, length: int) -> tuple[Tensor, Tensor]:
    """`[B, length]`: each token's sequence, and how far it is from that sequence's end."""
    if is_readable(starts):
        checks.check_offset_values(name, starts, batch * length, None)
    tokens = torch.arange(batch * length, device=starts.device).view(batch, length)
    sequence = torch.searchsorted(starts.long(), tokens, right=True)
    return sequence, starts[sequence.clamp(max=len(starts) - 1)] - tokens
