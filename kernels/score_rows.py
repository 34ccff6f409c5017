"""Writes whole rows of scores to scratch, for top-k to rank; or compares them with thresholds."""

import triton
import triton.language as tl

from fasterattn.kernels.arguments import TILE, Call, Region, Spec, decode_region
from fasterattn.kernels.blocks import Rows, own_rows
from fasterattn.kernels.lists import own_lanes, places_at
from fasterattn.kernels.memory import load_tile, locate, row_slot, scratch_row
from fasterattn.kernels.plan import Plan
from fasterattn.kernels.program import Buffer
from fasterattn.kernels.ranking import RUN, Scratch, key_lines, score_lines
from fasterattn.kernels.scores import Tile, score, selection_words
from fasterattn.kernels.softmax import THRESHOLD
from fasterattn.kernels.walk import key_walks, own_share, tile_at


def score_rows(plan: Plan, scratch: Scratch, selection: Buffer, compare: bool) -> None:
    """With `compare`, writes the selection and not the scratch. One compiled kernel does both."""
    tiling = plan.tiling("selection")
    programs = plan.row_programs(tiling)
    grid = programs, plan.splits(programs)
    plan.launch(_score_rows, grid, tiling, scratch, selection, int(compare))


@triton.jit(do_not_specialize=["compare"])
def _score_rows(
    call: Call,
    encoded: Region,
    spec: tl.constexpr,
    scratch: Scratch,
    selection: tl.tensor,
    compare: tl.tensor,
) -> None:
    region = decode_region(encoded)
    area, rows = own_rows(call, region, spec)
    if rows.last < rows.first:
        return
    query, numbers = load_tile(call.query, rows), scratch_row(region, rows)
    whole = key_walks(call, region, area, rows, True, spec)[1]
    thresholds = tl.zeros([spec.rows], tl.float32)
    if compare != 0:
        thresholds = saved_thresholds(call, region, rows)
    elif tl.program_id(1) == 0:
        length = (whole.stop - whole.first) * (spec.keys // max(spec.listed, 1))
        tl.store(scratch.lengths + numbers, length, rows.valid)

    walk = own_share(whole)
    for step in range(walk.first, walk.stop):
        tile = tile_at(call, region, area, rows, walk, step, spec)
        scores = scores_to_rank(call, region, tile, query, spec)
        if spec.listed:
            _store_listed(scratch, numbers, tile, scores, step, spec)
        elif compare != 0:
            store_bits(selection, region, tile, scores >= thresholds[:, None], spec)
        else:
            _store_runs(scratch, numbers, tile, scores, step - whole.first, spec)


@triton.jit
def scores_to_rank(
    call: Call, region: Region, tile: Tile, query: tl.tuple, spec: Spec
) -> tl.tensor:
    """With +inf for NaN, so that it is kept and shows."""
    key = load_tile(call.key, locate(call, tile.keys, True, spec))
    scores, _ = score(call, region, tile, (query, key), True, spec)
    return tl.where(scores == scores, scores, float("inf"))


@triton.jit
def saved_thresholds(call: Call, region: Region, rows: Rows) -> tl.tensor:
    return tl.load(row_slot(call.statistics, region, rows, THRESHOLD), rows.valid, other=0.0)


@triton.jit
def store_bits(
    selection: tl.tensor, region: Region, tile: Tile, kept: tl.tensor, spec: Spec
) -> None:
    """Packs and writes a run of keys at a time, as halves of the little-endian words."""
    tl.static_assert(spec.keys == RUN or spec.keys == TILE)
    halves = selection_words(selection, region, tile).to(tl.pointer_type(tl.int32))
    halves += (tile.keys.start - tile.area.first_key) % TILE // RUN
    lanes = tl.arange(0, spec.keys)[None, :]
    for half in tl.static_range(spec.keys // RUN):
        bits = tl.where(kept & (lanes // RUN == half), 1 << lanes % RUN, 0)
        tl.store(halves + half, tl.sum(bits, 1), tile.rows.valid)


@triton.jit
def _store_runs(
    scratch: Scratch, numbers: tl.tensor, tile: Tile, scores: tl.tensor, step: tl.tensor, spec: Spec
) -> None:
    """Keys are counted from the start of their sequence, as the selection's words are."""
    columns = step * spec.keys + tl.arange(0, spec.keys)[None, :]
    tl.store(score_lines(scratch, numbers)[:, None] + columns, scores, tile.rows.valid[:, None])
    runs = key_lines(scratch, numbers) + step * (spec.keys // RUN)
    for run in tl.static_range(spec.keys // RUN):
        tl.store(runs + run, tile.keys.start - tile.area.first_key + run * RUN, tile.rows.valid)


@triton.jit
def _store_listed(
    scratch: Scratch, numbers: tl.tensor, tile: Tile, scores: tl.tensor, step: tl.tensor, spec: Spec
) -> None:
    places, own = places_at(step, spec)[None, :], own_lanes(tile.rows, spec)
    tl.store(score_lines(scratch, numbers)[:, None] + places, scores, own)
    tl.store(key_lines(scratch, numbers)[:, None] + places, tile.keys.index[None, :], own)
