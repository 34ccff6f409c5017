"""Exact top-k as a step of its own: it hands on plans whose rows attend to the chosen keys.

Scores reach scratch through `screen`, which keeps a few candidates, or `score_rows`, which keeps
them all. `rank` then writes the chosen keys: as lists, whose values are gathered, or as a bit for
each score, which the dense kernels apply like a mask.

Only thresholds are saved. To recall the selection, the compiled kernel that gave the scores runs
again and compares, so no threshold ever meets a score that another kernel rounded.
"""

from collections.abc import Iterator

import torch

from fasterattn._core.problem import TILE, Problem, most_keys
from fasterattn.kernels import screen
from fasterattn.kernels.arguments import Region, ceil_div
from fasterattn.kernels.lists import chosen_lists
from fasterattn.kernels.plan import Plan
from fasterattn.kernels.planner import whole_region
from fasterattn.kernels.program import Buffer
from fasterattn.kernels.ranking import RUN, Bits, Scratch, listing, new_scratch, rank
from fasterattn.kernels.score_rows import score_rows

# Each is large enough that a launch outlasts the Python that starts the next one.
RANKING_BYTES = 128 * 2**20
SELECTION_BYTES = 64 * 2**20
_LISTED_BYTES = 16  # for each place: a score and its key, and both again if they are chosen


def regions(problem: Problem) -> list[Region]:
    """Pieces of the problem whose bits fit their budget."""
    if problem.top_k is None:
        return [whole_region(problem)]
    return _cut(whole_region(problem), SELECTION_BYTES // (8 * _words(problem)))


def chosen(plan: Plan) -> Iterator[Plan]:
    """Plans that cover the rows, each with a selection that lasts until the next is drawn.

    Where two have a row, the later one's result stands. The thresholds are left in the statistics.
    """
    if plan.top_k is not None and plan.is_listed:
        yield from _chosen_as_lists(plan, None)
    elif _is_screened(plan):
        crowded = plan.program.scratch(torch.int8, plan.region.size)
        with plan.program.temporary_scratch():
            yield from _chosen_as_lists(plan, crowded)
        yield from recalled(plan, crowded)
    else:
        yield from chosen_as_bits(plan)


def chosen_as_bits(plan: Plan) -> Iterator[Plan]:
    """The same from whole rows of scores, whatever k is."""
    if plan.top_k is None:
        yield plan
        return
    parts, width = regions(plan.problem), _widest_walk(plan)
    pieces = [_cut(part, RANKING_BYTES // (4 * width)) for part in parts]
    rows = max(piece.size for some in pieces for piece in some)
    scratch, selection = new_scratch(plan.program, rows, width, RUN.value), _new_bits(plan, parts)
    for part, some in zip(parts, pieces, strict=True):
        bits = Bits(selection, plan.within(part).encoded_region())
        for piece in map(plan.within, some):
            score_rows(piece, scratch, selection, compare=False)
            rank(piece, scratch, bits)
        yield plan.within(part).with_fields(selection=selection)


def recalled(plan: Plan, only_rows: Buffer | None = None) -> Iterator[Plan]:
    """A plan for each of `regions`, with the bits of what `chosen` chose."""
    if plan.top_k is None:
        yield plan
        return
    parts, program = regions(plan.problem), plan.program
    selection = _new_bits(plan, parts)
    # Comparing reads neither of these, but the same kernel needs the same types of argument.
    scratch = new_scratch(program, 0, 0, 1 if _is_screened(plan) else RUN.value)
    crowded = only_rows or program.scratch(torch.int8, 0)
    for part in map(plan.within, parts):
        if _is_screened(plan):
            task = screen.COMPARE if only_rows is None else screen.COMPARE_CROWDED
            screen.screen(part, screen.Buffers(scratch, crowded, selection), task)
        else:
            score_rows(part, scratch, selection, compare=True)
        yield part.with_fields(selection=selection, only_rows=only_rows)


def list_exactly(plan: Plan, result: Buffer) -> None:
    """Writes each row's k keys in any order, and then padding. Ties go to the lower keys."""
    pieces, scratch = _room_to_list(plan)
    for piece in pieces:
        _fill(piece, scratch, None)
        rank(piece, scratch, listing(result))


def _chosen_as_lists(plan: Plan, crowded: Buffer | None) -> Iterator[Plan]:
    pieces, scratch = _room_to_list(plan)
    entries = plan.program.scratch(torch.int32, *scratch.scores.shape)
    scores = plan.program.scratch(torch.float32, *scratch.scores.shape)
    lengths = plan.program.scratch(torch.int32, *scratch.lengths.shape)
    for piece in pieces:
        _fill(piece, scratch, crowded)
        rank(piece, scratch, listing(entries, lengths, scores))
        yield piece.with_fields(lists=chosen_lists(entries, lengths, scores), tiles=None)


def _is_screened(plan: Plan) -> bool:
    """Decoding has too few rows to fill a GPU, and its scores are small beside its keys."""
    is_small = plan.top_k is not None and plan.top_k <= screen.MOST_SCREENED
    return is_small and not plan.is_listed and not plan.is_decoding


def _room_to_list(plan: Plan) -> tuple[list[Plan], Scratch]:
    assert plan.top_k is not None
    if _is_screened(plan):
        width, run = screen.capacity(plan.top_k), 1
    elif plan.is_listed:
        tiling = plan.tiling("selection")
        step = max(tiling.keys // tiling.spec.listed.value, TILE)
        width, run = max(ceil_div(plan.reach, step), 1) * step, 1
    else:
        width, run = _widest_walk(plan), RUN.value
    pieces = _cut(plan.region, RANKING_BYTES // (width * (_LISTED_BYTES if run == 1 else 4)))
    scratch = new_scratch(plan.program, max(piece.size for piece in pieces), width, run)
    return [plan.within(piece) for piece in pieces], scratch


def _fill(plan: Plan, scratch: Scratch, crowded: Buffer | None) -> None:
    unused = plan.program.scratch(torch.int64, 0)  # in place of the selection; see `recalled`
    if _is_screened(plan):
        screen.screen(plan, screen.Buffers(scratch, crowded, unused), screen.BOUND)
    else:
        score_rows(plan, scratch, unused, compare=False)


def _new_bits(plan: Plan, parts: list[Region]) -> Buffer:
    return plan.program.scratch(torch.int64, _words(plan.problem) * max(x.size for x in parts))


def _words(problem: Problem) -> int:
    return ceil_div(most_keys(problem), TILE)


def _widest_walk(plan: Plan) -> int:
    """A bound on the key lanes that one block of rows visits."""
    band = max(plan.region.highest - plan.region.lowest, 0) + TILE
    return min(_words(plan.problem), ceil_div(band, TILE) + 1) * TILE


def _cut(region: Region, most_rows: int) -> list[Region]:
    """Boxes of at most `most_rows` rows; but a box holds at least one row of one whole group."""
    per_row = region.group
    per_head = per_row * region.rows
    per_batch = per_head * region.key_heads
    rows = max(most_rows // per_row, 1)
    if TILE < rows < region.rows:
        rows -= rows % TILE

    def pieces(first: int, count: int, step: int) -> list[tuple[int, int]]:
        return [(first + done, min(step, count - done)) for done in range(0, count, step)]

    return [
        Region(*region[:-6], *batches, *heads, *some_rows)
        for batches in pieces(region.first_batch, region.batches, max(most_rows // per_batch, 1))
        for heads in pieces(region.first_key_head, region.key_heads, max(most_rows // per_head, 1))
        for some_rows in pieces(region.first_row, region.rows, rows)
    ]
