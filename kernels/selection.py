"""Exact top-k, as one bit for each score, which the dense kernels then apply like a mask.

For a region of rows, `_score_rows` writes the scores to scratch and `find_thresholds` ranks
them. The same compiled kernel then runs again and compares its scores with the thresholds.
Backward repeats only that last step. So both directions read one selection, although only the
thresholds are saved, and no threshold ever meets a score that another kernel rounded.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fasterattn._core.problem import Problem
from fasterattn.kernels.arguments import TILE, Call, Region, Spec, ceil_div, decode_region
from fasterattn.kernels.blocks import keys_at, own_rows
from fasterattn.kernels.memory import load_tile, row_slot, scratch_row
from fasterattn.kernels.plan import Plan, binding_top_k, longest_row, whole_region
from fasterattn.kernels.scores import Tile, score, selection_words
from fasterattn.kernels.softmax import THRESHOLD
from fasterattn.kernels.threshold import Scratch, find_thresholds, new_scratch, scratch_lines
from fasterattn.kernels.walk import own_share, step_at, whole_key_walk

# Each is large enough that a launch outlasts the Python that starts the next one.
SCORE_BYTES = 128 * 2**20
SELECTION_BYTES = 64 * 2**20


class Buffers(NamedTuple):
    scratch: Scratch
    selection: Any


def regions(problem: Problem) -> list[Region]:
    """Pieces of the problem whose selections fit their budget."""
    if binding_top_k(problem) is None:
        return [whole_region(problem)]
    return _cut(whole_region(problem), SELECTION_BYTES // (8 * _words(problem)))


def selected(plan: Plan, parts: list[Region], rank: bool) -> Iterator[Plan]:
    """A plan for each part, with its selection, which lasts until the next is drawn.

    With `rank`, the thresholds are found and left in the statistics; otherwise they are read.
    """
    if plan.top_k is None:
        yield plan
        return
    program, width = plan.program, _widest_walk(plan)
    pieces = [_cut(part, SCORE_BYTES // (4 * width)) if rank else [] for part in parts]
    rows = max((piece.size for some in pieces for piece in some), default=0)
    scratch = new_scratch(program, rows, width)
    selection = program.scratch(
        torch.int64, _words(plan.problem) * max(part.size for part in parts)
    )
    for part, some in zip(parts, pieces, strict=True):
        for piece in some:
            _launch(plan._replace(region=piece), Buffers(scratch, selection), ranking=True)
            find_thresholds(plan._replace(region=piece), scratch)
        _launch(plan._replace(region=part), Buffers(scratch, selection), ranking=False)
        yield plan._replace(region=part).with_fields(selection=selection)


def _words(problem: Problem) -> int:
    return ceil_div(longest_row(problem), TILE.value)


def _widest_walk(plan: Plan) -> int:
    """A bound on the key lanes that one block of rows visits."""
    band = max(plan.region.highest - plan.region.lowest, 0) + TILE.value
    return min(_words(plan.problem), ceil_div(band, TILE.value) + 1) * TILE.value


def _cut(region: Region, most_rows: int) -> list[Region]:
    """Boxes of at most `most_rows` rows; but a box holds at least one row of one whole group."""
    per_row = region.group
    per_head = per_row * region.rows
    per_batch = per_head * region.key_heads
    rows = max(most_rows // per_row, 1)
    if TILE.value < rows < region.rows:
        rows -= rows % TILE.value

    def pieces(first: int, count: int, step: int) -> list[tuple[int, int]]:
        return [(first + done, min(step, count - done)) for done in range(0, count, step)]

    return [
        Region(*region[:-6], *batches, *heads, *some_rows)
        for batches in pieces(region.first_batch, region.batches, max(most_rows // per_batch, 1))
        for heads in pieces(region.first_key_head, region.key_heads, max(most_rows // per_head, 1))
        for some_rows in pieces(region.first_row, region.rows, rows)
    ]


def _launch(plan: Plan, buffers: Buffers, ranking: bool) -> None:
    tiling = plan.tiling("selection")
    programs = plan.row_programs(tiling)
    plan.launch(_score_rows, (programs, plan.splits(programs)), tiling, buffers, int(ranking))


@triton.jit(do_not_specialize=["ranking"])
def _score_rows(
    call: Call, encoded: Region, spec: tl.constexpr, buffers: Buffers, ranking: tl.tensor
) -> None:
    """Writes each row's scores, in the order of its walk, if `ranking`; or else its selection."""
    region = decode_region(encoded)
    area, rows = own_rows(call, region, spec)
    if rows.last < rows.first:
        return
    query = load_tile(call.query, rows)
    whole = whole_key_walk(call, region, area, rows, (area.first_key, area.stop_key), spec)
    numbers = scratch_row(region, rows)
    lines = scratch_lines(buffers.scratch, numbers)
    thresholds = tl.zeros([spec.rows], tl.float32)
    if ranking == 0:
        thresholds = tl.load(row_slot(call.statistics, region, rows, THRESHOLD), rows.valid, 0.0)
    elif tl.program_id(1) == 0:
        length = (whole.stop - whole.first) * spec.keys
        tl.store(buffers.scratch.lengths + numbers, length, rows.valid)

    walk = own_share(whole)
    for step in range(walk.first, walk.stop):
        start, kind = step_at(call, walk, step, spec)
        tile = Tile(area, rows, keys_at(area, rows.head // region.group, start, spec), kind)
        scores, _ = score(call, region, tile, (query, load_tile(call.key, tile.keys)), True, spec)
        if ranking != 0:
            columns = (step - whole.first) * spec.keys + tl.arange(0, spec.keys)
            tl.store(lines[:, None] + columns[None, :], scores, rows.valid[:, None])
        else:
            # Not "at least": a NaN must stay selected.
            _store_bits(buffers.selection, region, tile, ~(scores < thresholds[:, None]), spec)


@triton.jit
def _store_bits(
    selection: tl.tensor, region: Region, tile: Tile, kept: tl.tensor, spec: Spec
) -> None:
    """Packs and writes 32 keys at a time, as halves of the little-endian words."""
    tl.static_assert(spec.keys == 32 or spec.keys == TILE)
    halves = selection_words(selection, region, tile).to(tl.pointer_type(tl.int32))
    halves += (tile.keys.start - tile.area.first_key) % TILE // 32
    lanes = tl.arange(0, spec.keys)[None, :]
    for half in tl.static_range(spec.keys // 32):
        bits = tl.where(kept & (lanes // 32 == half), 1 << lanes % 32, 0)
        tl.store(halves + half, tl.sum(bits, 1), tile.rows.valid)
