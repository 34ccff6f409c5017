"""A copy of a bias whose rows cannot be read by the vector: an odd length, or keys far apart.

Such a bias would be loaded by single elements with no prefetch, in a layout that makes Triton
compute each tile's softmax twice.
"""

from typing import Any

import triton
import triton.language as tl

from fasterattn.kernels.arguments import KNOWN_MULTIPLE, TILE, View, broadcast_view, ceil_div
from fasterattn.kernels.memory import line_pointers
from fasterattn.kernels.program import Program

MOST_BYTES = 2**30  # a larger bias is read in place


def aligned_view(program: Program, given: Any, keys: int) -> View:
    """Its width may pass the last key, where the band hides what it holds."""
    bias = given.unexpanded()
    found, (batch, heads, rows, columns) = broadcast_view(bias, keys), bias.shape
    numbers = found.batch_stride, found.head_stride, found.line_stride, keys
    is_aligned = bias.is_aligned and not any(number % KNOWN_MULTIPLE for number in numbers)
    width = keys + -keys % KNOWN_MULTIPLE
    is_large = batch * heads * rows * width * bias.dtype.itemsize > MOST_BYTES
    if columns <= 1 or (is_aligned and found.column_stride == 1) or is_large:
        return found
    copy = broadcast_view(program.scratch(bias.dtype, batch, heads, rows, width), width)
    tiles = batch * heads * ceil_div(rows, TILE.value) * ceil_div(width, TILE.value)
    program.launch(_copy, (tiles,), found, copy, heads, rows)
    return copy


@triton.jit(do_not_specialize=["heads", "queries"])
def _copy(source: View, target: View, heads: tl.tensor, queries: tl.tensor) -> None:
    """One program for each tile. Heads come first, for a bias that interleaves them."""
    rest, head, lanes = tl.program_id(0) // heads, tl.program_id(0) % heads, tl.arange(0, TILE)
    tile_rows, tile_columns = tl.cdiv(queries, TILE), tl.cdiv(target.width, TILE)
    line, keys = rest // tile_columns, (rest % tile_columns * TILE + lanes)[None, :]
    batch, rows = line // tile_rows, (line % tile_rows * TILE + lanes)[:, None]
    pointers = line_pointers(source, batch, head, rows) + keys.to(tl.int64) * source.column_stride
    tile = tl.load(pointers, (rows < queries) & (keys < source.width), other=0.0)
    inside = (rows < queries) & (keys < target.width)
    tl.store(line_pointers(target, batch, head, rows) + keys, tile, inside)
