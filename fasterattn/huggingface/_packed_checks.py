"""How a layer's own mask or choice of keys compares with the offsets of its packed sequences."""

import itertools
from typing import Any

import torch
from torch import Tensor

from fasterattn._adapters.common import require
from fasterattn._core.eager import is_plain
from fasterattn.huggingface._packed import Packing, locate

_ROWS_AT_ONCE = 256  # of a mask, so that comparing it takes memory linear in the length


def covers(packing: Packing, mask: Tensor | None) -> bool:
    """Whether, within the sequences, `mask` says just what the packed kernel does without it.

    Each layer asks anew, since a mask can be edited without a trace. That reads only the
    sequences' own blocks, which is a small part of attending to them.
    """
    if mask is None:
        return True
    if mask.requires_grad or not is_plain((mask, packing.query_starts, packing.key_starts)):
        return False
    batch, queries, keys = packing.shape
    if mask.dim() != 4 or len(mask) not in (1, batch) or mask.shape[3] != keys:
        return False
    if mask.shape[2] not in (1, queries):
        return False
    mask = mask.expand(batch, -1, queries, keys)
    query_spans, key_spans = (itertools.pairwise(starts.tolist()) for starts in packing[:2])
    blocks = []
    for (top, bottom), (first, last) in zip(query_spans, key_spans, strict=True):
        if top == bottom:
            continue
        row = top // queries
        if bottom > (row + 1) * queries or not row * keys <= first < last <= (row + 1) * keys:
            return False
        rows = slice(top - row * queries, bottom - row * queries)
        blocks.append(mask[row, :, rows, first - row * keys : last - row * keys])
    return _match_pattern(blocks, packing)


def require_own_keys(packing: Packing, options: dict[str, Any], layer: torch.nn.Module) -> None:
    """A layer that chose its keys across sequences has lost those that it should have chosen."""
    message = (
        f"{type(layer).__name__} chooses its keys without regard to cu_seq_lens_q, so fasterattn "
        "cannot keep packed sequences apart; pad the batch instead of packing it"
    )
    if "index_block_size" in options:  # blocks are counted from the start of the row
        raise ValueError(message)
    (batch, queries, keys), indices = packing.shape, options["indices"]
    _, query_sequence = locate(packing.query_starts, batch, queries)
    _, key_sequence = locate(packing.key_starts, batch, keys)
    chosen = key_sequence.gather(1, indices.flatten(1).long().clamp(0, keys - 1))
    own = query_sequence[:, None, :, None]
    is_padding = (indices < 0) | (own == len(packing.query_starts) - 1)
    require(is_padding | (chosen.view(indices.shape) == own), message)


def _match_pattern(blocks: list[Tensor], packing: Packing) -> bool:
    """Sequences align bottom-right, so any few rows of a block `[heads, l, s]` are some columns
    of one pattern, whose first query is at the position `size`."""
    if not blocks:
        return True
    size = max(max(block.shape[1:]) for block in blocks)
    pattern = blocks[0].new_ones(min(size, _ROWS_AT_ONCE), 2 * size, dtype=torch.uint8)
    left, right = packing.window
    if left is not None:
        pattern.triu_(size - left)
    if right is not None:
        pattern.tril_(size + right)
    differences = []
    for block in blocks:
        _, queries, keys = block.shape
        for top in range(0, queries, _ROWS_AT_ONCE):
            rows, first = block[:, top : top + _ROWS_AT_ONCE], size - (keys - queries + top)
            expected = pattern[: rows.shape[1], first : first + keys]
            # As bytes, since torch's comparisons and reductions of bools are not vectorised.
            differences.append((_as_bytes(rows) ^ expected).amax())
    return not torch.stack(differences).any()


def _as_bytes(mask: Tensor) -> Tensor:
    """1 where a bool or additive mask shows a key, 0 where it hides one, and 2 for a bias."""
    if mask.dtype is torch.bool:
        return mask.view(torch.uint8)
    return 2 - (mask == 0).view(torch.uint8) - 2 * _hides(mask).view(torch.uint8)


def _hides(mask: Tensor) -> Tensor:
    return ~mask if mask.dtype is torch.bool else mask <= torch.finfo(mask.dtype).min
