"""Turns a mask or a SparseMask into `Tiles`, by row or by column, without synchronising."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasterattn._problem import Problem
from fasterattn._tile_bits import tile_count
from fasterattn.kernels.arguments import EMPTY_TILE, FULL_TILE, TILE, Tiles, View, broadcast_view
from fasterattn.kernels.memory import line_pointers

_MOST_TILES = 2**28  # a walk takes up to 4 steps in each, and counts them in an int32
_LISTED_AT_ONCE = tl.constexpr(256)  # one pass covers a line of 16k tokens


class Classified(NamedTuple):
    """A mask by tile. An axis along which the mask repeats has size 1."""

    kinds: Tensor  # int32 [B, H, tile rows, tile columns]: also EMPTY_TILE
    patterns: Tensor  # int64 [tiles, TILE]; written only for the tiles that are mixed


def classify(mask: Tensor) -> Classified:
    """Reads the mask once, however many heads share it. A float mask hides where it is -inf."""
    for axis in range(4):
        if mask.stride(axis) == 0:
            mask = mask.narrow(axis, 0, 1)
    batch, heads, queries, keys = mask.shape
    _check_count(batch * heads * tile_count(queries) * tile_count(keys))
    kinds = mask.new_empty(batch, heads, tile_count(queries), tile_count(keys), dtype=torch.int32)
    patterns = mask.new_empty(kinds.numel(), TILE.value, dtype=torch.int64)
    # A single row or column stands for a whole tile of them.
    queries, keys = (TILE.value if size == 1 else size for size in (queries, keys))
    source = broadcast_view(mask.view(torch.uint8) if mask.dtype is torch.bool else mask, keys)
    _classify[(kinds.numel(),)](source, heads, queries, kinds, patterns, enable_fp_fusion=False)
    return Classified(kinds, patterns)


def list_classified(mask: Classified, length: int, by_column: bool) -> Tiles:
    """`length` is the number of tokens along a line of tiles."""
    kinds = mask.kinds.mT if by_column else mask.kinds
    batch, heads, lines, count = kinds.shape
    if count < tile_count(length):  # as for padding by column: a list would grow with L x S
        return Tiles(broadcast_view(kinds, 1), None, None, mask.patterns)
    spans = kinds.new_empty(batch, heads, lines, 2)
    indices, listed = (kinds.new_empty(batch * heads * lines * count) for _ in range(2))
    tiles = Tiles(broadcast_view(spans, 2), indices, listed, mask.patterns)
    grid = (batch * heads * lines,)
    _list[grid](broadcast_view(kinds, 0), heads, lines, count, tiles, enable_fp_fusion=False)
    return tiles


def list_sparse(problem: Problem, by_column: bool) -> Tiles:
    """A SparseMask is listed by row already. Listing it by column sorts its visible tiles."""
    offsets, indices, kinds, patterns = problem.tiles()
    _check_count(len(indices))
    if by_column:
        batch, heads, stops = offsets.shape
        columns, device = tile_count(problem.key.shape[2]), offsets.device
        entries = torch.arange(len(indices), device=device)
        line = torch.searchsorted(offsets.flatten().contiguous(), entries, right=True) - 1
        matrix, row = line // stops, line % stops
        # `offsets` may be a slice of the mask's. Entries outside it sort before every column.
        column = torch.where(row < stops - 1, matrix * columns + indices, -1)
        column, order = column.sort(stable=True)
        firsts = torch.arange(batch * heads, device=device).view(batch, heads, 1) * columns
        offsets = torch.searchsorted(column, firsts + torch.arange(columns + 1, device=device))
        indices, kinds = row[order].int(), kinds[order]
    return Tiles(broadcast_view(offsets.unfold(2, 2, 1), 2), indices, kinds, patterns)


def _check_count(tiles: int) -> None:
    if tiles > _MOST_TILES:
        raise ValueError(
            f'backend="triton" takes a mask or shared bias of up to {_MOST_TILES} tiles of '
            f"{TILE.value} x {TILE.value}, got {tiles}"
        )


@triton.jit(do_not_specialize=["heads", "queries"])
def _classify(
    mask: View, heads: tl.tensor, queries: tl.tensor, kinds: tl.tensor, patterns: tl.tensor
) -> None:
    """One program for each tile."""
    tile, lanes = tl.program_id(0), tl.arange(0, TILE)
    tile_rows, tile_columns = tl.cdiv(queries, TILE), tl.cdiv(mask.width, TILE)
    line, keys = tile // tile_columns, tile % tile_columns * TILE + lanes
    matrix, rows = line // tile_rows, line % tile_rows * TILE + lanes
    starts = line_pointers(mask, matrix // heads, matrix % heads, rows)
    pointers = starts[:, None] + keys[None, :].to(tl.int64) * mask.column_stride
    inside = (rows < queries)[:, None] & (keys < mask.width)[None, :]
    if pointers.dtype.element_ty == tl.uint8:
        visible = tl.load(pointers, inside, other=0) != 0
    else:
        visible = inside & (tl.load(pointers, inside).to(tl.float32) != float("-inf"))

    seen = tl.sum(visible.to(tl.int32))
    area = tl.sum((rows < queries).to(tl.int32)) * tl.sum((keys < mask.width).to(tl.int32))
    kind = tl.where(seen == 0, EMPTY_TILE, tl.where(seen == area, FULL_TILE, tile))
    tl.store(kinds + tile, kind)
    if kind == tile:
        words = tl.sum(visible.to(tl.int64) << lanes[None, :].to(tl.int64), 1)
        tl.store(patterns + tile.to(tl.int64) * TILE + lanes, words)


@triton.jit(do_not_specialize=["heads", "lines", "count"])
def _list(kinds: View, heads: tl.tensor, lines: tl.tensor, count: tl.tensor, tiles: Tiles) -> None:
    """One program for each line, which has room for all `count` of its tiles."""
    line = tl.program_id(0)
    matrix = line // lines
    source = line_pointers(kinds, matrix // heads, matrix % heads, line % lines)
    stop = line * count
    for start in range(0, count, _LISTED_AT_ONCE):
        indices = start + tl.arange(0, _LISTED_AT_ONCE)
        pointers = source + indices.to(tl.int64) * kinds.column_stride
        kind = tl.load(pointers, indices < count, other=EMPTY_TILE)
        wanted = kind != EMPTY_TILE
        entries = stop + tl.cumsum(wanted.to(tl.int32), 0) - 1
        tl.store(tiles.indices + entries, indices, wanted)
        tl.store(tiles.kinds + entries, kind, wanted)
        stop += tl.sum(wanted.to(tl.int32), 0)
    tl.store(tiles.spans.pointer + 2 * line, line * count)
    tl.store(tiles.spans.pointer + 2 * line + 1, stop)
