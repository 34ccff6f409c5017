"""Turns a mask or a SparseMask into `Tiles`, by row or by column, without synchronising."""

import dataclasses
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fasterattn._core.problem import Problem
from fasterattn._core.tile_bits import tile_count
from fasterattn.kernels.arguments import EMPTY_TILE, FULL_TILE, TILE, Tiles, View, broadcast_view
from fasterattn.kernels.memory import is_visible, line_pointers
from fasterattn.kernels.program import Buffer, Program

# A walk takes up to 4 steps in each, and counts them in an int32. A SparseMask lists each twice.
_MOST_TILES = 2**28
_LISTED_AT_ONCE = tl.constexpr(256)  # one pass covers a line of 16k tokens


class Classified(NamedTuple):
    """A mask by tile. An axis along which the mask repeats has size 1."""

    mask: Buffer  # uint8, or float and hiding where it is -inf
    kinds: Buffer  # int32 [B, H, tile rows, tile columns]: also EMPTY_TILE
    patterns: Buffer  # int64 [tiles, TILE]; written only for the tiles that are mixed


def classify(program: Program, given: Any) -> Classified:
    """Reads a mask or bias once, however many heads share it."""
    dtype = torch.uint8 if given.dtype is torch.bool else given.dtype
    mask = dataclasses.replace(given.unexpanded(), dtype=dtype)
    batch, heads, queries, keys = mask.shape
    count = batch * heads * tile_count(queries) * tile_count(keys)
    _check_count(count)
    kinds = program.scratch(torch.int32, batch, heads, tile_count(queries), tile_count(keys))
    patterns = program.scratch(torch.int64, count, TILE.value)
    # A single row or column stands for a whole tile of them.
    queries, keys = (TILE.value if size == 1 else size for size in (queries, keys))
    program.launch(_classify, (count,), broadcast_view(mask, keys), heads, queries, kinds, patterns)
    return Classified(mask, kinds, patterns)


def list_classified(program: Program, mask: Classified, length: int, by_column: bool) -> Tiles:
    """`length` is the number of tokens along a line of tiles."""
    kinds = mask.kinds.transposed() if by_column else mask.kinds
    batch, heads, lines, count = kinds.shape
    if count < tile_count(length):  # as for a mask of rows: a list would grow with L x S
        return Tiles(broadcast_view(kinds, 1), None, mask.patterns)
    spans = program.scratch(torch.int32, batch, heads, lines, 3)
    entries = program.scratch(torch.int32, batch * heads * lines * count, 2)
    tiles = Tiles(broadcast_view(spans, 3), entries, mask.patterns)
    grid = (batch * heads * lines,)
    program.launch(_list, grid, broadcast_view(kinds, 0), heads, lines, count, tiles)
    return tiles


def list_sparse(problem: Problem, by_column: bool) -> Tiles:
    """A SparseMask holds both lists already."""
    spans: Any = problem.tile_spans
    _check_count(problem.tiles()[1].shape[0])
    rows, columns = (tile_count(operand.shape[2]) for operand in (problem.query, problem.key))
    lines = spans.narrow(2, rows, columns) if by_column else spans.narrow(2, 0, rows)
    return Tiles(broadcast_view(lines, 3), problem.tile_entries, problem.tile_patterns)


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
    visible = is_visible(pointers, inside)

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
    tl.store(tiles.spans.pointer + 3 * line, stop)
    for mixed in tl.static_range(2):
        for start in range(0, count, _LISTED_AT_ONCE):
            indices = start + tl.arange(0, _LISTED_AT_ONCE)
            pointers = source + indices.to(tl.int64) * kinds.column_stride
            kind = tl.load(pointers, indices < count, other=EMPTY_TILE)
            wanted = kind >= 0 if mixed else kind == FULL_TILE
            entries = tiles.entries + 2 * (stop + tl.cumsum(wanted.to(tl.int32), 0) - 1)
            tl.store(entries, indices, wanted)
            tl.store(entries + 1, kind, wanted)
            stop += tl.sum(wanted.to(tl.int32), 0)
        tl.store(tiles.spans.pointer + 3 * line + 1 + mixed, stop)
