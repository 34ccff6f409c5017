"""The forward pass: an online softmax over the key tiles of each block of rows.

When there are too few rows to fill the GPU, as in decoding, each block's keys are split among
several programs, and a second kernel merges their partial sums.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fasterattn.kernels import softmax
from fasterattn.kernels.arguments import (
    Call,
    Region,
    Spec,
    View,
    all_lanes,
    decode_region,
    spec_again,
    view,
)
from fasterattn.kernels.blocks import Area, Rows, own_rows, scratch_rows
from fasterattn.kernels.dropout import survives
from fasterattn.kernels.lists import chosen_scores
from fasterattn.kernels.memory import (
    columns_of,
    load_tile,
    locate,
    scaled,
    scratch_row,
    store_tile,
    zero_tile,
)
from fasterattn.kernels.plan import MOST_SPLITS, Plan
from fasterattn.kernels.program import Buffer
from fasterattn.kernels.scores import (
    HIDDEN,
    add_product,
    has_nan,
    is_listed,
    nan_unless_finite,
    only_seen,
    score,
)
from fasterattn.kernels.softmax import LOWEST, Softmax
from fasterattn.kernels.walk import Walk, key_walks, own_share, tile_at

_SPLIT_LANES = tl.constexpr(MOST_SPLITS)


class Output(NamedTuple):
    rounded: View
    residual: View  # what rounding took away; its pointer is None if that is not wanted
    end: None = None


class Partials(NamedTuple):
    """float32, for each row of the region and each split."""

    sums: Any  # [rows, splits, the lanes of all parts of a value]
    states: Any  # [rows, splits, 2]: the row's maximum and its sum


def output_views(output: Buffer, residual: Buffer | None) -> Output:
    rounded = view(output)
    return Output(rounded, rounded._replace(pointer=None) if residual is None else view(residual))


def attend(plan: Plan, output: Buffer, residual: Buffer | None) -> None:
    """Writes the output and the statistics of the plan's region."""
    tiling, results = plan.tiling("forward"), output_views(output, residual)
    programs, all_edge = plan.row_programs(tiling), plan.is_decoding or plan.is_listed
    # Partial sums take scratch for the whole program, so one region of many gets none.
    is_whole = plan.region.size == math.prod(output.shape[:3]) and plan.call.only_rows is None
    splits = plan.splits(programs) if plan.is_short_chunk and is_whole else 1
    if splits == 1:
        again = tiling.spec if plan.is_listed else spec_again(tiling.spec)
        plan.launch(_attend, (programs,), tiling, results, None, all_edge, again)
        return
    rows, widths = plan.region.size, (all_lanes(plan.call.value), 2)
    partials = Partials(*(plan.program.scratch(torch.float32, rows, splits, n) for n in widths))
    # A second pass keeps the tiles and the walks, as those decide which keys are in each piece.
    plan.launch(_attend, (programs, splits), tiling, None, partials, all_edge, tiling.spec)
    plan.launch(_merge, (rows,), tiling._replace(warps=4), results, partials, splits)


@triton.jit
def _attend(
    call: Call,
    encoded: Region,
    spec: tl.constexpr,
    output: Output,
    partials: Partials,
    all_edge: tl.constexpr,
    again: tl.constexpr,
) -> None:
    region = decode_region(encoded)
    area, rows = own_rows(call, region, spec)
    if rows.last < rows.first:
        return
    query = load_tile(call.query, rows)
    state, sums = _all_keys(
        call, region, area, rows, query, partials is not None, all_edge, False, spec
    )
    # Prefill on a cache has no register left to keep `rows.valid` or the query for a second pass.
    is_tight: tl.constexpr = call.cache is not None and not all_edge
    is_wanted = rows.index <= rows.last if is_tight else rows.valid
    is_spoiled = has_nan(tl.where(is_wanted, nan_unless_finite(sums), 0.0))
    _write(call, region, rows, output, partials, state, sums, False, spec)
    # A weight of 0 does not hide NaN or infinity. If either is about, mend what it has spoiled.
    if is_spoiled:
        if is_tight:
            query = load_tile(call.query, rows)
        one_walk: tl.constexpr = all_edge or partials is None
        state, sums = _all_keys(
            call, region, area, rows, query, partials is not None, one_walk, True, again
        )
        tl.debug_barrier()  # another thread may have written the same element
        _write(call, region, rows, output, partials, state, sums, True, spec)


@triton.jit
def _all_keys(
    call: Call,
    region: Region,
    area: Area,
    rows: Rows,
    query: tl.tuple,
    is_split: tl.constexpr,
    all_edge: tl.constexpr,
    careful: tl.constexpr,
    spec: Spec,
) -> tuple[Softmax, tl.tuple]:
    running = softmax.begin(call, area, rows, spec), zero_tile(call.value, spec.rows)
    interior, edge = key_walks(call, region, area, rows, all_edge, spec)
    if not all_edge:
        if is_split:
            interior = own_share(interior)
        running = _add_keys(
            call, region, area, rows, query, running, interior, False, careful, spec
        )
    if is_split:
        edge = own_share(edge)
    return _add_keys(call, region, area, rows, query, running, edge, True, careful, spec)


@triton.jit
def _write(
    call: Call,
    region: Region,
    rows: Rows,
    output: Output,
    partials: Partials,
    state: Softmax,
    sums: tl.tuple,
    only_finite: tl.constexpr,
    spec: Spec,
) -> None:
    if only_finite:  # a row that sees NaN or infinity keeps those, each in its own feature
        batch, heads, start, steps, index, valid, head, first, last = rows
        valid &= nan_unless_finite(sums) == 0
        rows = Rows(batch, heads, start, steps, index, valid, head, first, last)
    if partials is None:
        _finish(call, region, rows, output, state, sums, spec)
    else:
        slot = scratch_row(region, rows) * tl.num_programs(1) + tl.program_id(1)
        pointers = _partial_sums(call, partials, slot)
        for part in tl.static_range(len(sums)):
            tl.store(pointers[part], sums[part], rows.valid[:, None])
        tl.store(partials.states + 2 * slot, state.row_max, rows.valid)
        tl.store(partials.states + 2 * slot + 1, state.row_sum, rows.valid)


@triton.jit
def _add_keys(
    call: Call,
    region: Region,
    area: Area,
    rows: Rows,
    query: tl.tuple,
    running: tl.tuple,
    walk: Walk,
    edge: tl.constexpr,
    careful: tl.constexpr,
    spec: Spec,
) -> tuple[Softmax, tl.tuple]:
    """Takes the `running` softmax and sums of values along a walk."""
    state, sums = running
    if walk.stop > walk.first:  # if the loop might not run, ptxas serialises its wgmma
        for step in tl.range(walk.first, walk.stop, num_stages=1 if careful else None):
            tile = tile_at(call, region, area, rows, walk, step, spec)
            stored = locate(call, tile.keys, edge, spec)
            if spec.scored:
                chosen = chosen_scores(call, region, rows, step, spec)
                scores = tl.where(is_listed(tile, spec), chosen[None, :], HIDDEN)
            else:
                key = load_tile(call.key, stored, edge)
                scores, _ = score(call, region, tile, (query, key), edge, spec)
            state, weights, rescale = softmax.update(call, state, scores, spec)
            if call.dropout is not None:
                weights = tl.where(survives(call, tile, spec), weights, 0.0)
            value = load_tile(call.value, stored, edge)
            if careful:
                weights += nan_unless_finite(value)[None, :]
                weights, value = only_seen(weights, scores, value)
            sums = add_product(scaled(sums, rescale[:, None]), weights, value, spec)
    return state, sums


@triton.jit(do_not_specialize=["splits"])
def _merge(
    call: Call,
    encoded: Region,
    spec: tl.constexpr,
    output: Output,
    partials: Partials,
    splits: tl.tensor,
) -> None:
    """One program for each row."""
    region = decode_region(encoded)
    used = tl.arange(0, _SPLIT_LANES) < splits
    slot = tl.program_id(0).to(tl.int64) * splits + tl.arange(0, _SPLIT_LANES)
    maxima = tl.load(partials.states + 2 * slot, used, other=LOWEST)
    row_sums = tl.load(partials.states + 2 * slot + 1, used, other=0.0)
    pieces = [tl.load(x, used[:, None], other=0.0) for x in _partial_sums(call, partials, slot)]

    row_max = tl.max(maxima, 0, keep_dims=True)
    rescale = softmax.decay(call, maxima, row_max)
    state = Softmax(row_max, tl.sum(row_sums * rescale, 0, keep_dims=True), tl.zeros_like(row_max))
    sums = [tl.sum(part * rescale[:, None], 0, keep_dims=True) for part in pieces]
    row = scratch_rows(region, tl.program_id(0) + tl.arange(0, 1))
    _finish(call, region, row, output, state, sums, spec)


@triton.jit
def _partial_sums(call: Call, partials: Partials, slot: tl.tensor) -> tl.tuple:
    """Pointers to each part."""
    width: tl.constexpr = (call.value.parts - 1) * call.value.lanes + call.value.last_lanes
    pointers: tl.tuple = ()
    for part in tl.static_range(call.value.parts):
        pointers += (partials.sums + slot[:, None] * width + columns_of(call.value, part),)
    return pointers


@triton.jit
def _finish(
    call: Call,
    region: Region,
    rows: Rows,
    output: Output,
    state: Softmax,
    sums: tl.tuple,
    spec: Spec,
) -> None:
    if call.dropout is not None:
        sums = scaled(sums, call.dropout.keep_scale)
    divisor = tl.where(state.row_sum == 0, 1.0, state.row_sum)[:, None]
    exact = [part / divisor for part in sums]
    store_tile(output.rounded, rows, exact)
    if output.residual.pointer is not None:
        dtype: tl.constexpr = output.residual.pointer.dtype.element_ty
        residual = [part - part.to(dtype).to(tl.float32) for part in exact]
        store_tile(output.residual, rows, residual)
    if call.statistics is not None:
        softmax.save(call, region, rows, state, spec)
