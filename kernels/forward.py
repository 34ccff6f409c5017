"""The forward pass: an online softmax over the key tiles of each block of rows.

When there are too few rows to fill the GPU, as in decoding, each block's keys are split among
several programs, and a second kernel merges their partial sums.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasterattn.kernels import softmax
from fasterattn.kernels.arguments import Call, Region, Spec, View, open_region, view
from fasterattn.kernels.blocks import Rows, keys_at, own_rows, scratch_rows
from fasterattn.kernels.dropout import survives
from fasterattn.kernels.memory import load_tile, scratch_row, store_tile
from fasterattn.kernels.plan import MOST_SPLITS, Plan
from fasterattn.kernels.scores import Tile, add_product, score
from fasterattn.kernels.softmax import LOWEST, Softmax
from fasterattn.kernels.walk import key_walk, own_share, step_at

_SPLIT_LANES = tl.constexpr(MOST_SPLITS)


class Partials(NamedTuple):
    """float32, for each row of the region and each split."""

    sums: Any  # [rows, splits, value lanes]
    states: Any  # [rows, splits, 2]: the peak and the total


def attend(plan: Plan, output: Tensor) -> None:
    """Writes the output and the statistics of the plan's region."""
    tiling = plan.tiling("forward")
    programs = plan.row_programs(tiling)
    splits = plan.splits(programs) if plan.is_decoding else 1
    if splits == 1:
        plan.launch(_attend, (programs,), tiling, view(output), None)
        return
    rows, lanes = plan.region.size, plan.call.value.lanes.value
    sums, states = (output.new_empty(rows, splits, n, dtype=torch.float32) for n in (lanes, 2))
    plan.launch(_attend, (programs, splits), tiling, None, Partials(sums, states))
    plan.launch(_merge, (rows,), tiling, view(output), Partials(sums, states), splits)


@triton.jit
def _attend(
    call: Call, sealed: Region, spec: tl.constexpr, output: View, partials: Partials
) -> None:
    region = open_region(sealed)
    area, rows = own_rows(call, region, spec)
    if rows.last < rows.first:
        return
    query = load_tile(call.query, rows)
    state = softmax.begin(call, rows, spec)
    sums = tl.zeros([spec.rows, call.value.lanes], tl.float32)

    walk = key_walk(call, region, area, rows, spec)
    if partials is not None:
        walk = own_share(walk)
    key_head = rows.head // region.group
    if walk.stop > walk.first:  # if the loop might not run, ptxas serialises its wgmma
        for step in range(walk.first, walk.stop):
            start, kind = step_at(call, walk, step, spec)
            tile = Tile(area, rows, keys_at(area, key_head, start, spec), kind)
            scores, _ = score(call, region, tile, query, load_tile(call.key, tile.keys), spec)
            state, weights, rescale = softmax.update(call, state, scores)
            if call.dropout is not None:
                weights = tl.where(survives(call, tile, spec), weights, 0.0)
            sums = add_product(
                sums * rescale[:, None], weights, load_tile(call.value, tile.keys), spec
            )

    if partials is None:
        _finish(call, region, rows, output, state, sums, spec)
    else:
        slot = scratch_row(region, rows) * tl.num_programs(1) + tl.program_id(1)
        tl.store(_partial_sums(call, partials, slot), sums, rows.valid[:, None])
        tl.store(partials.states + 2 * slot, state.peak, rows.valid)
        tl.store(partials.states + 2 * slot + 1, state.total, rows.valid)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    call: Call,
    sealed: Region,
    spec: tl.constexpr,
    output: View,
    partials: Partials,
    splits: tl.tensor,
) -> None:
    """One program for each row."""
    region = open_region(sealed)
    used = tl.arange(0, _SPLIT_LANES) < splits
    slot = tl.program_id(0).to(tl.int64) * splits + tl.arange(0, _SPLIT_LANES)
    peaks = tl.load(partials.states + 2 * slot, used, other=LOWEST)
    totals = tl.load(partials.states + 2 * slot + 1, used, other=0.0)
    sums = tl.load(_partial_sums(call, partials, slot), used[:, None], other=0.0)

    peak = tl.max(peaks, 0, keep_dims=True)
    rescale = softmax.decay(call, peaks, peak)
    state = Softmax(peak, tl.sum(totals * rescale, 0, keep_dims=True), tl.zeros_like(peak))
    sums = tl.sum(sums * rescale[:, None], 0, keep_dims=True)
    row = scratch_rows(region, tl.program_id(0) + tl.arange(0, 1))
    _finish(call, region, row, output, state, sums, spec)


@triton.jit
def _partial_sums(call: Call, partials: Partials, slot: tl.tensor) -> tl.tensor:
    return partials.sums + slot[:, None] * call.value.lanes + tl.arange(0, call.value.lanes)


@triton.jit
def _finish(
    call: Call,
    region: Region,
    rows: Rows,
    output: View,
    state: Softmax,
    sums: tl.tensor,
    spec: Spec,
) -> None:
    if call.dropout is not None:
        sums *= call.dropout.keep_scale
    store_tile(output, rows, sums / tl.where(state.total == 0, 1.0, state.total)[:, None], False)
    softmax.save(call, region, rows, state, spec)
