"""Addresses, loads and stores. Offsets are 64 bits wide, unless a View says that 32 will do.

A tile of queries, keys, values or their gradients is a tuple of parts; see `View.parts`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fasterattn.kernels.arguments import STEP_BYTES, Cache, Call, Region, Spec, View, decode


class Slots(NamedTuple):
    """Where a paged cache holds the keys of a tile, in the fields that `load_tile` reads."""

    batch: tl.tensor  # [lanes]: each key's page
    heads: tl.tensor
    start: tl.tensor
    steps: tl.tensor  # [lanes]: its place in that page
    valid: tl.tensor


@triton.jit
def _stride(view: View, stride: tl.tensor) -> tl.tensor:
    """The same number, in a form from which the compiler can tell its alignment."""
    return stride // view.multiple * view.multiple


@triton.jit
def line_pointers(view: View, batch: tl.tensor, heads: tl.tensor, lines: tl.tensor) -> tl.tensor:
    """The start of each line. `heads` and `lines` are scalars or vectors."""
    matrix = tl.cast(batch, tl.int64) * _stride(view, view.batch_stride)
    matrix += tl.cast(heads, tl.int64) * _stride(view, view.head_stride)
    return view.pointer + matrix + tl.cast(lines, tl.int64) * _stride(view, view.line_stride)


@triton.jit
def columns_of(view: View, part: tl.constexpr) -> tl.tensor:
    """[1, the lanes of that part]."""
    first: tl.constexpr = part * view.lanes
    lanes: tl.constexpr = view.last_lanes if part == view.parts - 1 else view.lanes
    return tl.arange(first, first + lanes)[None, :]


@triton.jit
def _part(
    view: View, block: tl.tuple, part: tl.constexpr, edge: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    columns = columns_of(view, part)
    inside = block.valid[:, None] if edge else tl.full([1, 1], True, tl.int1)
    if view.width < part * view.lanes + columns.shape[1]:
        inside = inside & (columns < view.width)
    return _pointers(view, block, columns), inside


@triton.jit
def _pointers(view: View, block: tl.tuple, columns: tl.tensor) -> tl.tensor:
    lines = block.steps[:, None]
    index: tl.constexpr = tl.int64 if view.wide else tl.int32
    line_stride = _stride(view, view.line_stride)
    starts = tl.cast(block.batch, index) * _stride(view, view.batch_stride)
    starts += tl.cast(block.heads, index) * _stride(view, view.head_stride)
    starts += tl.cast(block.start, index) * line_stride
    if len(starts.shape) == 1:
        starts = starts[:, None]
    # Only `starts` changes along a walk, so these are worked out once, outside the loop.
    offsets = lines.to(index) * line_stride + columns.to(index) * view.column_stride
    if not view.wide:  # with no sign to extend, an offset stays in one register
        starts, offsets = starts.to(tl.uint32), offsets.to(tl.uint32)
    return view.pointer + offsets + starts


@triton.jit
def table_entries(cache: Cache, row: tl.tensor, entries: tl.tensor) -> tl.tensor:
    line = cache.table + tl.cast(row, tl.int64) * decode(cache.row_stride)
    return line + tl.cast(entries, tl.int64) * decode(cache.entry_stride)


@triton.jit
def locate(call: Call, keys: tl.tuple, edge: tl.constexpr, spec: Spec) -> tl.tuple:
    """The block with which `load_tile` finds these `Keys`, or their values."""
    if spec.page_size:
        index = keys.index.to(tl.uint32)  # with no sign, the division is a shift or a product
        entries = table_entries(call.cache, keys.batch, index // spec.page_size)
        pages = tl.load(entries, keys.valid, other=0) if edge else tl.load(entries)
        return Slots(pages, keys.heads, 0, (index % spec.page_size).to(tl.int32), keys.valid)
    else:
        return keys


@triton.jit
def load_tile(view: View, block: tl.tuple, edge: tl.constexpr = True) -> tl.tuple:
    """Zero outside the tensor. `block` is `Rows`, `Keys` or `Slots`, all valid off an `edge`."""
    tile: tl.tuple = ()
    for part in tl.static_range(view.parts):
        pointers, inside = _part(view, block, part, edge)
        tile += (tl.load(pointers, inside, other=0.0),)
    if view.pointer.dtype.element_ty == tl.uint8:
        steps = _steps(view, block, edge)
        tile = [codes.to(tl.int8, bitcast=True).to(tl.float32) * steps for codes in tile]
    if view.widened is not None:
        tile = [stored.to(tl.float32).to(view.widened) for stored in tile]
    return tile


@triton.jit
def _steps(view: View, block: tl.tuple, edge: tl.constexpr) -> tl.tensor:
    """[lanes, 1], of quantised rows. They are read by the byte, as they need not be aligned."""
    inside = block.valid[:, None] if edge else tl.full([1, 1], True, tl.int1)
    places = tl.arange(0, STEP_BYTES)[None, :]
    parts = tl.load(_pointers(view, block, places + view.width), inside, other=0).to(tl.uint32)
    words = tl.sum(parts << (8 * places).to(tl.uint32), 1, keep_dims=True)
    return words.to(tl.float32, bitcast=True)


@triton.jit
def store_tile(view: View, block: tl.tuple, tile: tl.tuple, add: tl.constexpr = False) -> None:
    for part in tl.static_range(view.parts):
        pointers, inside = _part(view, block, part, True)
        store(pointers, tile[part], inside, add)


@triton.jit
def add_atomically(view: View, block: tl.tuple, tile: tl.tuple) -> None:
    """For lines that other lanes and programs add to as well, in no fixed order."""
    for part in tl.static_range(view.parts):
        pointers, inside = _part(view, block, part, True)
        tl.atomic_add(pointers, tile[part], inside, sem="relaxed")


@triton.jit
def zero_tile(view: View, lines: tl.constexpr) -> tl.tuple:
    """float32, in the parts of `view`."""
    tile: tl.tuple = ()
    for part in tl.static_range(view.parts):
        tile += (tl.zeros([lines, columns_of(view, part).shape[1]], tl.float32),)
    return tile


@triton.jit
def scaled(tile: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [part * factor for part in tile]


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, inside: tl.tensor, add: tl.constexpr) -> None:
    """With `add`, adds to what an earlier launch left. No other program may touch these."""
    if add:
        values += tl.load(pointers, inside, other=0.0)
        tl.debug_barrier()  # where a tile is small, several warps read each element
    tl.store(pointers, values.to(pointers.dtype.element_ty), inside)


@triton.jit
def is_visible(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Reads a bool mask, or a float one that hides where it is -inf. False outside."""
    if pointers.dtype.element_ty == tl.uint8:
        return tl.load(pointers, inside, other=0) != 0
    else:
        return inside & (tl.load(pointers, inside).to(tl.float32) != float("-inf"))


@triton.jit
def matrix_number(region: Region, rows: tl.tuple) -> tl.tensor:
    return tl.cast(rows.batch, tl.int64) * region.heads + rows.heads


@triton.jit
def row_number(region: Region, rows: tl.tuple) -> tl.tensor:
    """Each row's number among those of the whole call."""
    return matrix_number(region, rows) * region.queries + rows.index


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
