"""Addresses, loads and stores. Offsets are 64 bits wide, but for those within a tile."""

import triton
import triton.language as tl

from fasterattn.kernels.arguments import Region, View


@triton.jit
def line_pointers(view: View, batch: tl.tensor, heads: tl.tensor, lines: tl.tensor) -> tl.tensor:
    """The start of each line. `heads` and `lines` are scalars or vectors."""
    matrix = tl.cast(batch, tl.int64) * view.batch_stride
    matrix += tl.cast(heads, tl.int64) * view.head_stride
    return view.pointer + matrix + tl.cast(lines, tl.int64) * view.line_stride


@triton.jit
def _tile(view: View, block: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    # Only `start` changes along a walk, so the offsets are worked out once, outside the loop.
    lines, columns = block.steps[:, None], tl.arange(0, view.lanes)[None, :]
    inside = block.valid[:, None]
    if view.width != view.lanes:
        inside = inside & (columns < view.width)
    if view.wide:
        lines, columns = lines.to(tl.int64), columns.to(tl.int64)
    starts = line_pointers(view, block.batch, block.heads, block.start)
    if len(starts.shape) == 1:
        starts = starts[:, None]
    return starts + (lines * view.line_stride + columns * view.column_stride), inside


@triton.jit
def load_tile(view: View, block: tl.tuple) -> tl.tensor:
    """[lanes, view.lanes], zero outside the tensor. `block` is `Rows` or `Keys`."""
    pointers, inside = _tile(view, block)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def store_tile(view: View, block: tl.tuple, tile: tl.tensor, add: tl.constexpr) -> None:
    pointers, inside = _tile(view, block)
    store(pointers, tile, inside, add)


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, inside: tl.tensor, add: tl.constexpr) -> None:
    """With `add`, adds to what an earlier launch left. No other program may touch these."""
    if add:
        values += tl.load(pointers, inside, other=0.0)
    tl.store(pointers, values.to(pointers.dtype.element_ty), inside)


@triton.jit
def matrix_number(region: Region, rows: tl.tuple) -> tl.tensor:
    return tl.cast(rows.batch, tl.int64) * region.heads + rows.heads


@triton.jit
def row_slot(table: tl.tensor, region: Region, rows: tl.tuple, slot: tl.constexpr) -> tl.tensor:
    """Pointers to one of the three numbers of each row, in a contiguous [B, H, 3, L] table."""
    line = table + (matrix_number(region, rows) * 3 + slot) * region.queries
    return line + rows.start + rows.steps


@triton.jit
def scratch_row(region: Region, rows: tl.tuple) -> tl.tensor:
    """Each row's number among those of the region, by which scratch is indexed."""
    matrix = (rows.batch - region.first_batch).to(tl.int64) * region.key_heads
    matrix = (matrix - region.first_key_head) * region.group + rows.heads
    return matrix * region.rows + (rows.index - region.first_row)


@triton.jit
def region_size(region: Region) -> tl.tensor:
    return tl.cast(region.batches, tl.int64) * region.key_heads * region.group * region.rows
