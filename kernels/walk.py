"""The tiles that a block visits: those inside the band of diagonals and, given a mask, listed."""

from typing import NamedTuple

import triton
import triton.language as tl

from fasterattn.kernels.arguments import EMPTY_TILE, FULL_TILE, TILE, Call, Region, Spec
from fasterattn.kernels.blocks import Area, Keys, Rows
from fasterattn.kernels.memory import line_pointers


class Walk(NamedTuple):
    """A range of steps, each of which `step_at` turns into a tile."""

    first: tl.tensor
    stop: tl.tensor
    origin: tl.tensor
    kind: tl.tensor  # of every tile, unless they are listed


@triton.jit
def key_walk(call: Call, region: Region, area: Area, rows: Rows, spec: Spec) -> Walk:
    """Over the keys that `rows` may see."""
    return key_walk_within(call, region, area, rows, (area.first_key, area.stop_key), spec)


@triton.jit
def key_walk_within(
    call: Call, region: Region, area: Area, rows: Rows, bounds: tl.tuple, spec: Spec
) -> Walk:
    first = tl.maximum(bounds[0], rows.first + area.shift + region.lowest)
    stop = tl.minimum(bounds[1], rows.last + area.shift + region.highest + 1)
    if not spec.has_tiles:
        return _even_walk(first, stop, area.first_key, spec.keys)
    else:
        span = line_pointers(call.tiles.spans, area.batch, rows.head, rows.first // TILE)
        if call.tiles.indices is None:
            return _uniform_walk(tl.load(span), first, stop, spec.keys)
        else:
            return _listed_walk(call, span, first, stop, region.keys, spec.keys)


@triton.jit
def row_walk(
    call: Call, region: Region, area: Area, keys: Keys, head: tl.tensor, spec: Spec
) -> Walk:
    """Over the rows of `head` that may see `keys`. `call.tiles` must list by column."""
    first = tl.maximum(area.first_row, keys.start - area.shift - region.highest)
    stop = tl.minimum(area.stop_row, keys.start + spec.keys - area.shift - region.lowest)
    if not spec.has_tiles:
        return _even_walk(first, stop, area.row_origin, spec.rows)
    else:
        span = line_pointers(call.tiles.spans, area.batch, head, keys.start // TILE)
        if call.tiles.indices is None:
            return _uniform_walk(tl.load(span), first, stop, spec.rows)
        else:
            return _listed_walk(call, span, first, stop, region.queries, spec.rows)


@triton.jit
def own_share(walk: Walk) -> Walk:
    """This program's piece of a walk that is split along grid axis 1."""
    each = tl.cdiv(walk.stop - walk.first, tl.num_programs(1))
    first = walk.first + tl.program_id(1) * each
    return Walk(first, tl.minimum(first + each, walk.stop), walk.origin, walk.kind)


@triton.jit
def step_at(call: Call, walk: Walk, step: tl.tensor, spec: Spec) -> tuple[tl.tensor, tl.tensor]:
    """The first token of a step, and the kind of its tile. A listed tile may take several."""
    lanes: tl.constexpr = spec.rows if spec.transposed else spec.keys
    step = tl.cast(step, tl.int32)  # the interpreter counts in Python's ints
    if not spec.has_tiles:
        return walk.origin + step * lanes, tl.full([], FULL_TILE, tl.int32)
    elif call.tiles.indices is None:
        return step * lanes, walk.kind
    else:
        entry, within = step // (TILE // lanes), step % (TILE // lanes)
        start = tl.load(call.tiles.indices + entry) * TILE + within * lanes
        return tl.multiple_of(start, lanes), tl.load(call.tiles.kinds + entry)


@triton.jit
def _even_walk(first: tl.tensor, stop: tl.tensor, origin: tl.tensor, lanes: tl.constexpr) -> Walk:
    begin = (first - origin) // lanes
    end = tl.where(first < stop, tl.cdiv(stop - origin, lanes), begin)
    return Walk(begin, end, origin, FULL_TILE)


@triton.jit
def _uniform_walk(kind: tl.tensor, first: tl.tensor, stop: tl.tensor, lanes: tl.constexpr) -> Walk:
    even = _even_walk(first, tl.where(kind == EMPTY_TILE, first, stop), 0, lanes)
    return Walk(even.first, even.stop, 0, kind)


@triton.jit
def _listed_walk(
    call: Call,
    span: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    length: tl.tensor,
    lanes: tl.constexpr,
) -> Walk:
    """Over the listed tiles that hold any of the tokens `first .. stop`, out of `length`."""
    begin = tl.load(span).to(tl.int32)
    end = tl.load(span + call.tiles.spans.column_stride).to(tl.int32)
    if first > 0:
        begin = _first_entry_from(call.tiles.indices, begin, end, first // TILE)
    if stop < length:
        end = _first_entry_from(call.tiles.indices, begin, end, tl.cdiv(stop, TILE))
    end = tl.where(first < stop, end, begin)
    return Walk(begin * (TILE // lanes), end * (TILE // lanes), 0, FULL_TILE)


@triton.jit
def _first_entry_from(
    indices: tl.tensor, low: tl.tensor, high: tl.tensor, index: tl.tensor
) -> tl.tensor:
    while low < high:
        middle = low + (high - low) // 2
        before = tl.load(indices + middle) < index
        low, high = tl.where(before, middle + 1, low), tl.where(before, high, middle)
    return low
