"""Finds, for each row of scores, a threshold that exactly its top k and their ties reach.

The search keeps a bracket around the k-th largest score and counts the scores that reach a
probe. It ends when a probe is reached by exactly k, or when the bracket holds one float.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fasterattn.kernels.scores import HIDDEN

# Interpolation takes about 5 rounds on normal scores, and 10 to 14 beside one far outlier. Ties
# defeat it, so later rounds halve the bracket's bit patterns: 32 more at worst.
_GUESSES = tl.constexpr(16)


class Bracket(NamedTuple):
    """The k-th largest score lies in `low .. high`, which are ordinals."""

    low: tl.tensor
    high: tl.tensor
    reaching: tl.tensor  # how many scores are at least `low`
    beyond: tl.tensor  # how many are above `high`


class Stored(NamedTuple):
    """Rows of scores in memory."""

    lines: tl.tensor  # [rows]: pointers
    lengths: tl.tensor  # [rows]
    longest: tl.tensor


@triton.jit
def load_scores(stored: Stored, start: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    columns, lengths = start + tl.arange(0, lanes)[None, :], stored.lengths[:, None]
    # Lines have room for whole vectors, so the loads can be wide.
    scores = tl.load(
        stored.lines[:, None] + columns, columns < (lengths + 15) // 16 * 16, other=0.0
    )
    return tl.where(columns < lengths, scores, HIDDEN)


@triton.jit
def find_thresholds(held: tl.tuple, rest: Stored, top_k: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's threshold, and how many scores reach it: fewer than k only if that is all.

    `held` is tiles of scores, with no NaN. If `rest` is not None, they are its first columns.
    """
    lanes: tl.constexpr = held[0].shape[1]
    least, greatest, visible = _extent(held[0])
    for part in tl.static_range(1, len(held)):
        least, greatest, visible = _widened(least, greatest, visible, held[part])
    if rest is not None:
        for start in range(lanes * len(held), rest.longest, lanes):
            scores = load_scores(rest, start, lanes)
            least, greatest, visible = _widened(least, greatest, visible, scores)

    bracket = Bracket(to_ordinal(least), to_ordinal(greatest), visible, tl.zeros_like(visible))
    rounds = 0
    while any_of(_is_open(bracket, top_k)):
        probe = _next_probe(bracket, visible, top_k, rounds)
        level = from_ordinal(probe)[:, None]
        reached = count(held[0] >= level)
        for part in tl.static_range(1, len(held)):
            reached += count(held[part] >= level)
        if rest is not None:
            for start in range(lanes * len(held), rest.longest, lanes):
                reached += count(load_scores(rest, start, lanes) >= level)
        bracket = _narrow(bracket, probe, reached, top_k)
        rounds += 1
    return from_ordinal(bracket.low), bracket.reaching


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 0) != 0


@triton.jit
def _widened(
    least: tl.tensor, greatest: tl.tensor, visible: tl.tensor, scores: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    low, high, more = _extent(scores)
    return tl.minimum(least, low), tl.maximum(greatest, high), visible + more


@triton.jit
def count(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32), 1)


@triton.jit
def _extent(scores: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The least, the greatest and the number of each row's scores that are not hidden."""
    ranked = scores > HIDDEN
    least = tl.min(tl.where(ranked, scores, float("inf")), 1)
    return least, tl.max(scores, 1), count(ranked)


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
    low, high = from_ordinal(bracket.low), from_ordinal(bracket.high)
    middle = (bracket.low >> 1) + (bracket.high >> 1) + 1
    probe = tl.where(rounds < _GUESSES, to_ordinal(low + share * (high - low)), middle)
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
def _normal_quantile(reaching: tl.tensor, visible: tl.tensor) -> tl.tensor:
    """Up to a factor, the level reached by so many of `visible` normal samples (Polya's form)."""
    share = tl.minimum(tl.maximum(reaching + 0.5, 1.0), visible.to(tl.float32)) / (visible + 1.0)
    size = tl.sqrt(tl.abs(tl.log2(4 * share * (1 - share))))
    return tl.where(share < 0.5, size, -size)


@triton.jit
def to_ordinal(number: tl.tensor) -> tl.tensor:
    """An int32 that orders as the float does, and is 0 for both zeros."""
    bits = number.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def from_ordinal(ordinal: tl.tensor) -> tl.tensor:
    return (tl.abs(ordinal) | (ordinal >> 31 << 31)).to(tl.float32, bitcast=True)
