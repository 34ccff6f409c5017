"""For a small k: finds a few candidates that hold each row's top k, in two passes over its keys.

The first pass keeps the best few scores that each key lane has met, in registers. The k-th largest
of those is a lower bound on the row's own. The second pass collects what reaches the bound.

If a row's candidates overflow, its block collects again, and bisects for a bound at which they
fit. There is none if too many scores tie. That search ends on the threshold itself, and the row is
flagged as crowded. Every pass runs the same loop, so each meets the very same scores.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fasterattn.kernels.arguments import Call, Region, ceil_div, decode_region, power_of_two
from fasterattn.kernels.blocks import Rows, flagged_rows, own_rows
from fasterattn.kernels.candidates import append
from fasterattn.kernels.memory import load_tile, row_number, row_slot, scratch_row
from fasterattn.kernels.plan import Plan
from fasterattn.kernels.ranking import FEWEST_HELD, NOT_RANKED, Scratch, scratch_width
from fasterattn.kernels.score_rows import saved_thresholds, scores_to_rank, store_bits
from fasterattn.kernels.scores import HIDDEN
from fasterattn.kernels.softmax import LOWEST, THRESHOLD
from fasterattn.kernels.threshold import any_of, find_thresholds, from_ordinal, to_ordinal
from fasterattn.kernels.walk import key_walks, tile_at

MOST_SCREENED = 128  # the largest k
_HELD_BY_A_WARP = 2048  # best scores: 64 registers a thread, past which the loop spills
_MOST_WARPS = 16
# A pass's task. The last two write the selection from the saved thresholds.
BOUND, _COLLECT, COMPARE, COMPARE_CROWDED, _DONE = (tl.constexpr(task) for task in range(5))
_LEAST_ORDINAL = tl.constexpr(-(2**31))


class Buffers(NamedTuple):
    candidates: Scratch
    crowded: Any  # int8 [B, H, L]; None if ties go to the lower keys, so that no row is crowded
    selection: Any
    end: None = None


class Search(NamedTuple):
    """For each row, int64 levels: a score's ordinal times `span`, plus a key counted from the end.

    With a span of 1, ties stay together.
    """

    low: tl.tensor  # the top k all reach this
    high: tl.tensor  # fewer than k pass this
    probe: tl.tensor  # what the next pass collects by


def capacity(top_k: int) -> int:
    """Room for a row's candidates. Normal scores give about 73 for k = 64, and 157 for 128."""
    return max(power_of_two(2 * top_k), FEWEST_HELD)


def screen(plan: Plan, buffers: Buffers, task: Any) -> None:
    """BOUND goes on to fill the candidates."""
    assert plan.top_k is not None
    tiling = plan.tiling("screen")
    depth = ceil_div(3 * plan.top_k, 2 * tiling.keys)  # with fewer, the bound is loose
    if depth * tiling.rows * tiling.keys > _HELD_BY_A_WARP * tiling.warps:
        tiling = tiling._replace(warps=min(2 * tiling.warps, _MOST_WARPS))
    grid = (plan.row_programs(tiling),)
    plan.launch(_screen, grid, tiling, buffers, task.value, plan.top_k, depth)


@triton.jit(do_not_specialize=["task", "top_k"])
def _screen(
    call: Call,
    encoded: Region,
    spec: tl.constexpr,
    buffers: Buffers,
    task: tl.tensor,
    top_k: tl.tensor,
    depth: tl.constexpr,
) -> None:
    region = decode_region(encoded)
    area, rows = own_rows(call, region, spec)
    if rows.last < rows.first:
        return
    # Compiled, an `and` evaluates both sides, and the other tasks may have no flags to read.
    if buffers.crowded is not None:  # noqa: SIM102
        if task == COMPARE_CROWDED:  # noqa: SIM102
            if not any_of(flagged_rows(buffers.crowded, region, rows).valid):
                return
    query = load_tile(call.query, rows)
    walk = key_walks(call, region, area, rows, True, spec)[1]
    span = region.keys if buffers.crowded is None else 1
    best: tl.tuple = ()
    for _ in tl.static_range(depth):
        best += (tl.full([spec.rows, spec.keys], HIDDEN, tl.float32),)
    levels = _level(saved_thresholds(call, region, rows), span)
    search, passes = Search(levels, levels, levels), 0

    while task != _DONE:
        bounds, last_tie = (
            _score_at(search.probe, span),
            (span - 1 - search.probe % span).to(tl.int32),
        )
        found = tl.zeros([spec.rows], tl.int32)
        for step in range(walk.first, walk.stop):
            tile = tile_at(call, region, area, rows, walk, step, spec)
            scores = scores_to_rank(call, region, tile, query, spec)
            if task == BOUND:
                best = _with_scores(best, scores)
            elif task == _COLLECT:
                reaches = scores >= bounds[:, None]
                if buffers.crowded is None:
                    is_early = tile.keys.index[None, :] <= last_tie[:, None]
                    reaches &= is_early | (scores > bounds[:, None])
                found = append(buffers.candidates, region, tile, scores, reaches, found, spec)
            elif buffers.crowded is not None:
                store_bits(buffers.selection, region, tile, scores >= bounds[:, None], spec)
        passes += 1
        if task == BOUND:
            search, task = _first_search(best, top_k, span), _COLLECT
        elif task == _COLLECT:
            search, fits = _narrow(search, buffers.candidates, found, top_k, span, passes == 2)
            if not any_of(rows.valid & ~fits & (search.low < search.high)):
                _finish(call, region, rows, buffers, found, fits, _score_at(search.low, span))
                task = _DONE
            tl.debug_barrier()  # another thread may write a place again in the next pass
        else:
            task = _DONE


@triton.jit
def _with_scores(best: tl.tuple, scores: tl.tensor) -> tl.tuple:
    """Inserts a tile into each lane's falling list."""
    merged: tl.tuple = ()
    for place in tl.static_range(len(best)):
        merged += (tl.maximum(best[place], scores),)
        scores = tl.minimum(best[place], scores)
    return merged


@triton.jit
def _first_search(best: tl.tuple, top_k: tl.tensor, span: tl.tensor) -> Search:
    thresholds, reaching = find_thresholds(best, None, top_k)
    # The k-th score itself, so that `_narrow` tells at once if too many tie with it.
    kth = tl.full(best[0].shape, float("inf"), tl.float32)
    for place in tl.static_range(len(best)):
        kth = tl.where(best[place] >= thresholds[:, None], best[place], kth)
    low = _level(tl.where(reaching < top_k, LOWEST, tl.min(kth, 1)), span)
    return Search(low, _level(tl.max(best[0], 1), span) + span - 1, low)


@triton.jit
def _narrow(
    search: Search,
    candidates: Scratch,
    found: tl.tensor,
    top_k: tl.tensor,
    span: tl.tensor,
    is_first: tl.tensor,
) -> tuple[Search, tl.tensor]:
    """Also returns whether each row's candidates fit and hold its top k. Its probe then stays."""
    too_many, too_few = (
        found > scratch_width(candidates),
        (found < top_k) & (search.probe > search.low),
    )
    low = tl.where(too_many, search.probe, search.low)
    high = tl.where(too_few, search.probe - 1, search.high)
    # Ties with the bound are the likeliest cause, so the next score up is tried first.
    probe = tl.where(is_first, tl.minimum(low + span, high), (low + high + 1) >> 1)
    fits = ~(too_many | too_few)
    return Search(low, high, tl.where(fits, search.probe, probe)), fits


@triton.jit
def _finish(
    call: Call,
    region: Region,
    rows: Rows,
    buffers: Buffers,
    found: tl.tensor,
    fits: tl.tensor,
    thresholds: tl.tensor,
) -> None:
    lengths = buffers.candidates.lengths + scratch_row(region, rows)
    tl.store(lengths, tl.where(fits, found, NOT_RANKED), rows.valid)
    if buffers.crowded is not None:
        tl.store(buffers.crowded + row_number(region, rows), (~fits).to(tl.int8), rows.valid)
        tl.store(row_slot(call.statistics, region, rows, THRESHOLD), thresholds, rows.valid & ~fits)


@triton.jit
def _level(scores: tl.tensor, span: tl.tensor) -> tl.tensor:
    """The lowest level of each score. None is negative."""
    return (to_ordinal(scores).to(tl.int64) - _LEAST_ORDINAL) * span


@triton.jit
def _score_at(levels: tl.tensor, span: tl.tensor) -> tl.tensor:
    return from_ordinal((levels // span + _LEAST_ORDINAL).to(tl.int32))
