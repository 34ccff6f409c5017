"""The tiles that a block visits: those inside the band of diagonals and, given a mask, listed.

They are sorted into two walks, so that no loop has a branch: the interior, whose tiles are wholly
visible, and the edge, where each score is tested. Before Hopper, a branch between two products
makes Triton split its warps along the keys and pass each tile through shared memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fasterattn.kernels.arguments import EMPTY_TILE, FULL_TILE, TILE, Call, Region, Spec
from fasterattn.kernels.blocks import Area, Keys, Rows, keys_at
from fasterattn.kernels.lists import listed_keys, listed_steps
from fasterattn.kernels.memory import line_pointers
from fasterattn.kernels.scores import Tile


class Band(NamedTuple):
    """Some of a block sees `first .. stop`, and all of it sees `inner_first .. inner_stop`."""

    first: tl.tensor
    inner_first: tl.tensor
    inner_stop: tl.tensor
    stop: tl.tensor


class Walk(NamedTuple):
    """A range of steps, each of which `step_at` turns into a tile."""

    first: tl.tensor
    stop: tl.tensor
    gaps: tl.tuple  # pairs: from this step on, skip so many tiles
    origin: tl.tensor
    kind: tl.tensor  # of every tile, unless they are listed


@triton.jit
def key_walks(
    call: Call, region: Region, area: Area, rows: Rows, all_edge: tl.tensor, spec: Spec
) -> tuple[Walk, Walk]:
    """The interior and the edge of the keys that `rows` may see. `all_edge` empties the first."""
    if spec.listed:
        edge = Walk(0, listed_steps(call, region, rows, spec), (), 0, FULL_TILE)
        return Walk(0, 0, (), 0, FULL_TILE), edge
    else:
        return _key_walks(call, region, area, rows, (area.first_key, area.stop_key), all_edge, spec)


@triton.jit
def whole_key_walk(
    call: Call, region: Region, area: Area, rows: Rows, bounds: tl.tuple, spec: Spec
) -> Walk:
    """One walk over the keys within `bounds`, for kernels whose time goes on memory."""
    return _key_walks(call, region, area, rows, bounds, True, spec)[1]


@triton.jit
def _key_walks(
    call: Call,
    region: Region,
    area: Area,
    rows: Rows,
    bounds: tl.tuple,
    all_edge: tl.tensor,
    spec: Spec,
) -> tuple[Walk, Walk]:
    first_row, last_row = rows.first + area.shift, rows.last + area.shift
    band = Band(
        tl.maximum(bounds[0], first_row + region.lowest),
        tl.maximum(bounds[0], last_row + region.lowest),
        tl.where(all_edge, 0, tl.minimum(bounds[1], first_row + region.highest + 1)),
        tl.minimum(bounds[1], last_row + region.highest + 1),
    )
    line = area.batch, rows.head, rows.first
    return _walks(call, line, band, area.first_key, region.keys, spec.keys, spec)


@triton.jit
def row_walks(
    call: Call,
    region: Region,
    area: Area,
    keys: Keys,
    head: tl.tensor,
    all_edge: tl.tensor,
    spec: Spec,
) -> tuple[Walk, Walk]:
    """The same for the rows of `head` that may see `keys`. `call.tiles` must list by column."""
    first_key = keys.start - area.shift
    last_key = first_key + (spec.keys - 1)
    band = Band(
        tl.maximum(area.first_row, first_key - region.highest),
        tl.maximum(area.first_row, last_key - region.highest),
        tl.where(all_edge, 0, tl.minimum(area.stop_row, first_key - region.lowest + 1)),
        tl.minimum(area.stop_row, last_key - region.lowest + 1),
    )
    line = area.batch, head, keys.start
    return _walks(call, line, band, area.row_origin, region.queries, spec.rows, spec)


@triton.jit
def own_share(walk: Walk) -> Walk:
    """This program's piece of a walk that is split along grid axis 1."""
    each = tl.cdiv(walk.stop - walk.first, tl.num_programs(1))
    first = walk.first + tl.program_id(1) * each
    return Walk(first, tl.minimum(first + each, walk.stop), walk.gaps, walk.origin, walk.kind)


@triton.jit
def tile_at(
    call: Call, region: Region, area: Area, rows: Rows, walk: Walk, step: tl.tensor, spec: Spec
) -> Tile:
    """The tile of one step of a walk over keys."""
    if spec.listed:
        return Tile(area, rows, listed_keys(call, region, area, rows, step, spec), FULL_TILE)
    else:
        start, kind = step_at(call, walk, step, spec)
        keys = keys_at(area, region, rows, rows.head // region.group, start, spec)
        return Tile(area, rows, keys, kind)


@triton.jit
def step_at(call: Call, walk: Walk, step: tl.tensor, spec: Spec) -> tuple[tl.tensor, tl.tensor]:
    """The first token of a step, and the kind of its tile. A listed tile may take several."""
    lanes: tl.constexpr = spec.rows if spec.transposed else spec.keys
    step = tl.cast(step, tl.int32)  # the interpreter counts in Python's ints
    place = step
    for gap in tl.static_range(len(walk.gaps)):
        place += tl.where(step >= walk.gaps[gap][0], walk.gaps[gap][1], 0)
    if not spec.has_tiles:
        return walk.origin + place * lanes, walk.kind
    elif call.tiles.entries is None:
        return place * lanes, walk.kind
    else:
        entry = call.tiles.entries + 2 * (place // (TILE // lanes))
        start = tl.load(entry) * TILE + place % (TILE // lanes) * lanes
        return tl.multiple_of(start, lanes), tl.load(entry + 1)


@triton.jit
def _walks(
    call: Call,
    line: tl.tuple,
    band: Band,
    origin: tl.tensor,
    length: tl.tensor,
    lanes: tl.constexpr,
    spec: Spec,
) -> tuple[Walk, Walk]:
    """`line` holds the block's batch, head and first token. `band` counts `length` tokens."""
    if not spec.has_tiles:
        return _around(_in_tiles(band, origin, lanes), origin, tl.full([], FULL_TILE, tl.int32))
    else:
        span = line_pointers(call.tiles.spans, line[0], line[1], line[2] // TILE)
        if call.tiles.entries is None:
            return _uniform_walks(tl.load(span), band, lanes)
        else:
            return _listed_walks(call, span, _in_tiles(band, 0, TILE), length, TILE // lanes)


@triton.jit
def _in_tiles(band: Band, origin: tl.tensor, lanes: tl.constexpr) -> Band:
    """The same band counted in tiles from `origin`, with its four numbers in order."""
    first = (band.first - origin) // lanes
    stop = tl.where(band.first < band.stop, tl.cdiv(band.stop - origin, lanes), first)
    inner_first = tl.minimum(tl.cdiv(band.inner_first - origin, lanes), stop)
    inner_stop = tl.minimum(tl.maximum((band.inner_stop - origin) // lanes, inner_first), stop)
    return Band(first, inner_first, inner_stop, stop)


@triton.jit
def _around(steps: Band, origin: tl.tensor, kind: tl.tensor) -> tuple[Walk, Walk]:
    inner = steps.inner_stop - steps.inner_first
    interior = Walk(steps.inner_first, steps.inner_stop, (), origin, kind)
    edge = Walk(steps.first, steps.stop - inner, ((steps.inner_first, inner),), origin, kind)
    return interior, edge


@triton.jit
def _uniform_walks(kind: tl.tensor, band: Band, lanes: tl.constexpr) -> tuple[Walk, Walk]:
    inner_stop = tl.where(kind == FULL_TILE, band.inner_stop, band.first)
    stop = tl.where(kind == EMPTY_TILE, band.first, band.stop)
    seen = Band(band.first, band.inner_first, inner_stop, stop)
    return _around(_in_tiles(seen, 0, lanes), 0, kind)


@triton.jit
def _listed_walks(
    call: Call, span: tl.tensor, tiles: Band, length: tl.tensor, steps_each: tl.constexpr
) -> tuple[Walk, Walk]:
    """The edge is the full tiles on either side of the interior, and then the mixed ones."""
    begin, middle = tl.load(span).to(tl.int32), tl.load(span + 1).to(tl.int32)
    end = tl.load(span + 2).to(tl.int32)
    full = Band(*[_entry_from(call, begin, middle, tile, length) * steps_each for tile in tiles])
    first_mixed = _entry_from(call, middle, end, tiles.first, length) * steps_each
    stop_mixed = _entry_from(call, middle, end, tiles.stop, length) * steps_each
    interior, sides = _around(full, 0, FULL_TILE)
    gaps = sides.gaps[0], (sides.stop, first_mixed - full.stop)
    return interior, Walk(sides.first, sides.stop + stop_mixed - first_mixed, gaps, 0, FULL_TILE)


@triton.jit
def _entry_from(
    call: Call, low: tl.tensor, high: tl.tensor, tile: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """The first entry of `low .. high` at or past `tile`. The ends of a line need no search."""
    high = tl.where(tile <= 0, low, high)
    low = tl.where(tile * TILE >= length, high, low)
    while low < high:
        middle = low + (high - low) // 2
        before = tl.load(call.tiles.entries + 2 * middle) < tile
        low, high = tl.where(before, middle + 1, low), tl.where(before, high, middle)
    return low
