"""Tiles of a mask as words: bit j of a row's int64 says whether it sees the tile's j-th key."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fasterattn._core.problem import FULL_TILE, TILE

_TILES_AT_ONCE = 4096  # bounds the temporaries of a constructor to a few megabytes each

# Given query indices [tiles, TILE] and each tile's first key [tiles, 1], the words [tiles, TILE].
WordsOf = Callable[[Tensor, Tensor], Tensor]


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
    keys = visible.shape[-1]
    padded = torch.nn.functional.pad(visible, (0, -keys % TILE))
    bits = padded.unflatten(-1, (tile_count(keys), TILE)).long()
    return (bits << torch.arange(TILE, device=visible.device)).sum(-1)


def ranges(starts: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """For every member of the ranges `start .. start + count`: its range's index, and itself."""
    owner = torch.repeat_interleave(counts)
    within = torch.arange(len(owner), device=counts.device) - (counts.cumsum(0) - counts)[owner]
    return owner, starts[owner] + within


def classify(
    tile_rows: Tensor, columns: Tensor, words_of: WordsOf, shape: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The four tensors of a SparseMask of `shape`, from candidate tiles in row-major order.

    Rows of tiles are numbered through the leading dimensions, and so are the query indices given
    to `words_of`: query i of matrix m is `m * L + i`. Equal patterns are stored once.
    """
    *leading, queries, keys = shape
    rows_each, matrices = tile_count(queries), torch.Size(leading).numel()
    kinds = torch.empty(len(columns), dtype=torch.int32, device="cpu")
    visible = torch.empty(len(columns), dtype=torch.bool, device="cpu")
    patterns, stored = [torch.empty(0, TILE, dtype=torch.int64, device="cpu")], 0
    for start in range(0, len(columns), _TILES_AT_ONCE):
        part = slice(start, start + _TILES_AT_ONCE)
        matrix, first_key = tile_rows[part, None] // rows_each, columns[part, None] * TILE
        rows = tile_rows[part, None] % rows_each * TILE + torch.arange(TILE, device="cpu")
        inside = span_words(0, keys, first_key) * (rows < queries)
        words = words_of(matrix * queries + rows.clamp(max=queries - 1), first_key) & inside
        visible[part] = (words != 0).any(1)
        mixed = visible[part] & (words != inside).any(1)
        kinds[part] = FULL_TILE
        if mixed.any():
            distinct, index = words[mixed].unique(dim=0, return_inverse=True)
            kinds[part][mixed] = (stored + index).int()
            patterns.append(distinct)
            stored += len(distinct)
    firsts = torch.arange(matrices, device="cpu")[:, None] * rows_each
    bounds = firsts + torch.arange(rows_each + 1, device="cpu")
    offsets = torch.searchsorted(tile_rows[visible], bounds).view(*leading, rows_each + 1)
    return offsets, columns[visible].int(), kinds[visible], torch.cat(patterns)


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
