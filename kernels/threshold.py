"""Finds, for each row of scores, a threshold that exactly its top k and their ties reach.

The search keeps a bracket around the k-th largest score and counts the scores that reach a
probe. It ends when a probe is reached by exactly k, or when the bracket holds one float.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fasterattn.kernels.arguments import (
    TILE,
    Region,
    decode,
    decode_region,
    encode,
    power_of_two,
)
from fasterattn.kernels.blocks import scratch_rows
from fasterattn.kernels.memory import row_slot
from fasterattn.kernels.plan import Plan
from fasterattn.kernels.program import Program
from fasterattn.kernels.scores import HIDDEN
from fasterattn.kernels.softmax import THRESHOLD
from fasterattn.kernels.tuning import architecture

# A row's first scores stay in registers, and each round reads the rest again. One kernel is
# compiled for each power of two between these.
FEWEST_HELD, MOST_HELD = 512, 16384
_HELD_BY_A_WARP = 2048  # 64 registers a thread: two of the longest rows share a multiprocessor
# Interpolation takes about 5 rounds on normal scores, and 10 to 14 beside one far outlier. Ties
# defeat it, so later rounds halve the bracket's bit patterns: 32 more at worst.
_GUESSES = tl.constexpr(16)


class Scratch(NamedTuple):
    scores: Any  # float32 [rows, tiles * TILE]
    lengths: Any  # int32 [rows]: how many of each row's scores are written
    encoded_tiles: int


class Bracket(NamedTuple):
    """The k-th largest score lies in `low .. high`, which are ordinals."""

    low: tl.tensor
    high: tl.tensor
    reaching: tl.tensor  # how many scores are at least `low`
    beyond: tl.tensor  # how many are above `high`


def new_scratch(program: Program, rows: int, width: int) -> Scratch:
    scores, lengths = (
        program.scratch(torch.float32, rows, width),
        program.scratch(torch.int32, rows),
    )
    return Scratch(scores, lengths, encode(width // TILE.value))


def find_thresholds(plan: Plan, scratch: Scratch) -> None:
    """Leaves the thresholds of the plan's region in the statistics."""
    held = min(max(power_of_two(scratch.scores.shape[1]), FEWEST_HELD), MOST_HELD)
    together = architecture().rows_ranked_together
    plan.program.launch(
        _find_thresholds, (triton.cdiv(plan.region.size, together),),
        plan.call.statistics, plan.encoded_region(), scratch, plan.top_k, together, held,
        warps=max(held // _HELD_BY_A_WARP, 1),
    )  # fmt: skip


@triton.jit
def scratch_lines(scratch: Scratch, numbers: tl.tensor) -> tl.tensor:
    return scratch.scores + numbers.to(tl.int64) * decode(scratch.encoded_tiles) * TILE


@triton.jit(do_not_specialize=["top_k"])
def _find_thresholds(
    statistics: tl.tensor,
    encoded: Region,
    scratch: Scratch,
    top_k: tl.tensor,
    together: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    region = decode_region(encoded)
    numbers = tl.program_id(0) * together + tl.arange(0, together)
    rows = scratch_rows(region, numbers)
    lines = scratch_lines(scratch, numbers)
    lengths = tl.load(scratch.lengths + numbers, rows.valid, other=0)
    longest = tl.max(lengths, 0)
    held = _load_scores(lines, lengths, 0, lanes)

    least, greatest, visible = _extent(held)
    for start in range(lanes, longest, lanes):
        low, high, count = _extent(_load_scores(lines, lengths, start, lanes))
        least, greatest = tl.minimum(least, low), tl.maximum(greatest, high)
        visible += count

    bracket = Bracket(_ordinal(least), _ordinal(greatest), visible, tl.zeros_like(visible))
    rounds = 0
    while tl.max(_is_open(bracket, top_k).to(tl.int32), 0) != 0:
        probe = _next_probe(bracket, visible, top_k, rounds)
        level = _from_ordinal(probe)[:, None]
        reached = _count(held >= level)
        for start in range(lanes, longest, lanes):
            reached += _count(_load_scores(lines, lengths, start, lanes) >= level)
        bracket = _narrow(bracket, probe, reached, top_k)
        rounds += 1

    thresholds = tl.where(visible <= top_k, HIDDEN, _from_ordinal(bracket.low))
    tl.store(row_slot(statistics, region, rows, THRESHOLD), thresholds, rows.valid)


@triton.jit
def _load_scores(
    lines: tl.tensor, lengths: tl.tensor, start: tl.tensor, lanes: tl.constexpr
) -> tl.tensor:
    columns = start + tl.arange(0, lanes)[None, :]
    # Lengths are whole tiles already; saying so lets the loads be wide.
    return tl.load(lines[:, None] + columns, columns < lengths[:, None] // 16 * 16, other=HIDDEN)


@triton.jit
def _count(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32), 1)


@triton.jit
def _extent(scores: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The least, the greatest and the number of each row's scores that are not hidden or NaN."""
    ranked = scores > HIDDEN
    least = tl.min(tl.where(ranked, scores, float("inf")), 1)
    return least, tl.max(tl.where(ranked, scores, HIDDEN), 1), _count(ranked)


@triton.jit
def _is_open(bracket: Bracket, top_k: tl.tensor) -> tl.tensor:
    return (bracket.reaching > top_k) & (bracket.low < bracket.high)


@triton.jit
def _next_probe(
    bracket: Bracket, visible: tl.tensor, top_k: tl.tensor, rounds: tl.tensor
) -> tl.tensor:
    """An ordinal above `low` and at most `high`, so that every round makes progress."""
    at_low = _normal_quantile(bracket.reaching, visible)
    at_high = _normal_quantile(bracket.beyond, visible)
    share = (_normal_quantile(top_k, visible) - at_low) / (at_high - at_low)
    low, high = _from_ordinal(bracket.low), _from_ordinal(bracket.high)
    middle = (bracket.low >> 1) + (bracket.high >> 1) + 1
    probe = tl.where(rounds < _GUESSES, _ordinal(low + share * (high - low)), middle)
    return tl.minimum(tl.maximum(probe, bracket.low + 1), bracket.high)


@triton.jit
def _narrow(bracket: Bracket, probe: tl.tensor, reached: tl.tensor, top_k: tl.tensor) -> Bracket:
    rises = _is_open(bracket, top_k) & (reached >= top_k)
    falls = _is_open(bracket, top_k) & (reached < top_k)
    return Bracket(
        tl.where(rises, probe, bracket.low),
        tl.where(falls, probe - 1, bracket.high),
        tl.where(rises, reached, bracket.reaching),
        tl.where(falls, reached, bracket.beyond),
    )


@triton.jit
def _normal_quantile(count: tl.tensor, visible: tl.tensor) -> tl.tensor:
    """Up to a factor, the level that `count` of `visible` normal samples reach (Polya's form)."""
    share = tl.minimum(tl.maximum(count + 0.5, 1.0), visible.to(tl.float32)) / (visible + 1.0)
    size = tl.sqrt(tl.abs(tl.log2(4 * share * (1 - share))))
    return tl.where(share < 0.5, size, -size)


@triton.jit
def _ordinal(number: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float does, and is 0 for both zeros."""
    bits = number.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _from_ordinal(ordinal: tl.tensor) -> tl.tensor:
    return (tl.abs(ordinal) | (ordinal >> 31 << 31)).to(tl.float32, bitcast=True)
