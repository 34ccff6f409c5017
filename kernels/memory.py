"""Addresses, loads and stores. Every offset is 64 bits wide."""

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
def _tile(view: View, starts: tl.tensor, valid: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    columns = tl.arange(0, view.lanes)[None, :]
    inside = valid[:, None]
    if view.width != view.lanes:
        inside = inside & (columns < view.width)
    return starts[:, None] + columns.to(tl.int64) * view.column_stride, inside


@triton.jit
def load_tile(view: View, lanes: tl.tuple) -> tl.tensor:
    """[lanes, view.lanes], zero outside the tensor. `lanes` are `Rows` or `Keys`."""
    starts = line_pointers(view, lanes.batch, lanes.heads, lanes.index)
    pointers, inside = _tile(view, starts, lanes.valid)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def store_tile(view: View, lanes: tl.tuple, tile: tl.tensor, add: tl.constexpr) -> None:
    starts = line_pointers(view, lanes.batch, lanes.heads, lanes.index)
    pointers, inside = _tile(view, starts, lanes.valid)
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
    return table + (matrix_number(region, rows) * 3 + slot) * region.queries + rows.index


@triton.jit
def scratch_row(region: Region, rows: tl.tuple) -> tl.tensor:
    """Each row's number among those of the region, by which scratch is indexed."""
    matrix = (rows.batch - region.first_batch).to(tl.int64) * region.key_heads
    matrix = (matrix - region.first_key_head) * region.group + rows.heads
    return matrix * region.rows + (rows.index - region.first_row)


@triton.jit
def region_size(region: Region) -> tl.tensor:
    return region.batches.to(tl.int64) * region.key_heads * region.group * region.rows
