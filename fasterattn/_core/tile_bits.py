"""Tiles of a mask as words: bit j of a row's int64 says whether it sees the tile's j-th key."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fasterattn._core.problem import FULL_TILE, TILE

# Times eight bytes of 0 or 1, it puts byte j at bit 56 + j, with no carries.
_GATHERS_BYTES = 0x0102040810204080


def tile_count(length: int) -> int:
    return -(-length // TILE)


def span_words(start: Tensor | int, stop: Tensor | int, first_key: Tensor) -> Tensor:
    """Words in which the keys from `start` up to `stop` are set."""

    def below(key: Tensor | int) -> Tensor:
        bits = (key - first_key).clamp(0, TILE)
        return torch.where(bits == TILE, -1, ~(-1 << bits.clamp(max=TILE - 1)))

    return below(stop) & ~below(start)


def pack_words(visible: Tensor) -> Tensor:
    """bool [..., S] to int64 [..., ceil(S / TILE)]."""
    *leading, keys = visible.shape
    padded = visible.new_zeros(*leading, tile_count(keys), TILE, dtype=torch.uint8)
    padded.flatten(-2)[..., :keys] = visible
    eights = padded.view(torch.int64) * _GATHERS_BYTES >> 56
    return eights.to(torch.uint8).view(torch.int64).squeeze(-1)


def ranges(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """For every member of the ranges `start .. start + count`: its range's index, and itself."""
    owner = torch.repeat_interleave(counts)
    within = torch.arange(len(owner), device=counts.device) - (counts.cumsum(0) - counts)[owner]
    return owner, starts[owner] + within


def sorted_lines(
    offsets: Tensor, columns: Tensor, kinds: Tensor, keys: int
) -> tuple[Tensor, Tensor]:
    """A SparseMask's rows of tiles and then its columns, each with its full tiles first.

    The spans, int64 [..., rows + columns, 3], say where a line starts, turns to mixed tiles, and
    stops in the entries. Those are int32 [2 * tiles, 2]: a place along the line, and a kind.
    """
    *leading, stops = offsets.shape
    rows, lines, device = stops - 1, stops - 1 + tile_count(keys), offsets.device
    tiles = torch.arange(len(columns), device=device)
    stop = torch.searchsorted(offsets.flatten().contiguous(), tiles, right=True) - 1
    first_line, row = stop // stops * lines, stop % stops
    ranks = 2 * (first_line + torch.stack([row, rows + columns])) + (kinds != FULL_TILE)
    # `offsets` may be a slice of the mask's. Tiles outside it sort before every line.
    ranks, order = torch.where(row < rows, ranks, -1).flatten().sort(stable=True)
    entries = torch.stack([torch.cat([columns, row.int()]), kinds.repeat(2)], 1)[order]
    every_line = torch.arange(torch.Size(leading).numel() * lines, device=device)
    spans = torch.searchsorted(ranks, 2 * every_line[:, None] + torch.arange(3, device=device))
    return spans.view(*leading, lines, 3), entries


def tiles_to_dense(
    offsets: Tensor,
    columns: Tensor,
    kinds: Tensor,
    patterns: Tensor,
    size: Sequence[int],
    rows: Tensor | None = None,
) -> Tensor:
    """The bool mask [..., L, S] for `size` (L, S), or only the given rows of it."""
    queries, keys = size
    rows = torch.arange(queries, device=offsets.device) if rows is None else rows
    starts = offsets[..., rows // TILE]
    line, tile = ranges(starts.flatten(), (offsets[..., rows // TILE + 1] - starts).flatten())
    with_full = torch.cat([patterns, patterns.new_full((1, TILE), -1)])  # FULL_TILE is last
    words = offsets.new_zeros(starts.numel(), tile_count(keys))
    words[line, columns[tile]] = with_full[kinds[tile], rows[line % max(len(rows), 1)] % TILE]
    # Byte by byte, so that no temporary is larger than the result.
    bits = torch.arange(8, dtype=torch.uint8, device=offsets.device)
    dense = (words[..., None].view(torch.uint8)[..., None] >> bits) & 1
    return dense.flatten(1)[:, :keys].bool().reshape(*starts.shape, keys)
