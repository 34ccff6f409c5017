"""Ranks rows of scores in scratch, and writes the keys that they keep: as bits, or as lists."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fasterattn._core import indices
from fasterattn.kernels.arguments import (
    TILE,
    Region,
    ceil_div,
    constant,
    decode,
    decode_region,
    encode,
    power_of_two,
)
from fasterattn.kernels.blocks import Rows, scratch_rows
from fasterattn.kernels.memory import region_size, row_number, row_slot, scratch_row
from fasterattn.kernels.plan import Plan
from fasterattn.kernels.program import Buffer, Program
from fasterattn.kernels.softmax import THRESHOLD
from fasterattn.kernels.threshold import Stored, any_of, count, find_thresholds, load_scores
from fasterattn.kernels.tuning import architecture

# A row's first scores stay in registers, and each round reads the rest again. One kernel is
# compiled for each power of two between these.
FEWEST_HELD, MOST_HELD = 128, 16384
_HELD_BY_A_WARP = 2048  # 64 registers a thread: two of the longest rows share a multiprocessor
_WRITTEN_BY_A_WARP = 512  # each takes several registers on its way out
RUN = tl.constexpr(32)  # adjacent keys in the narrowest tile: half a word of bits
NOT_RANKED = tl.constexpr(-1)  # as a row's length: its threshold is known, and it lists nothing
_PADDING = tl.constexpr(indices.PADDING)


class Scratch(NamedTuple):
    """Scores to rank, in any order. NaN is written as +inf."""

    scores: Any  # float32 [rows, tiles * TILE]
    keys: Any  # int32 [rows, tiles * TILE / run]: the key of the first score of each run
    lengths: Any  # int32 [rows]: how many of each row's scores are written
    encoded_tiles: int
    run: Any  # a constexpr: 1 or RUN


class Bits(NamedTuple):
    """Where to write a bit for each score. The scratch must hold runs."""

    selection: Any  # see `Call`
    encoded: Region  # the one that it covers


class Listing(NamedTuple):
    """Where to write each row's keys, and then padding."""

    entries: Any  # int32 [rows, width]
    encoded_width: int
    # Without these two, the rows are all the call's, and ties go to the lower keys.
    lengths: Any  # int32 [the region's rows]
    scores: Any  # float32, laid out as the entries are
    end: None = None


class Ranked(NamedTuple):
    stored: Stored
    key_lines: tl.tensor
    thresholds: tl.tensor  # [rows, 1]


def new_scratch(program: Program, rows: int, width: int, run: int) -> Scratch:
    """`width` is a multiple of TILE."""
    scores = program.scratch(torch.float32, rows, width)
    keys, lengths = (
        program.scratch(torch.int32, rows, width // run),
        program.scratch(torch.int32, rows),
    )
    return Scratch(scores, keys, lengths, encode(width // TILE.value), constant(run))


def listing(
    entries: Buffer, lengths: Buffer | None = None, scores: Buffer | None = None
) -> Listing:
    return Listing(entries, encode(entries.shape[-1]), lengths, scores)


def rank(plan: Plan, scratch: Scratch, result: Bits | Listing) -> None:
    """Also leaves the thresholds of the plan's region in the statistics."""
    held = min(max(power_of_two(scratch.scores.shape[1]), FEWEST_HELD), MOST_HELD)
    together, warps = architecture().rows_ranked_together, max(held // _HELD_BY_A_WARP, 1)
    plan.program.launch(
        _rank, (ceil_div(plan.region.size, together),),
        plan.call.statistics, plan.encoded_region(), scratch, result, plan.top_k,
        isinstance(result, Bits), together, held, min(held, warps * _WRITTEN_BY_A_WARP),
        warps=warps,
    )  # fmt: skip


@triton.jit
def scratch_width(scratch: Scratch) -> tl.tensor:
    return decode(scratch.encoded_tiles) * TILE


@triton.jit
def score_lines(scratch: Scratch, numbers: tl.tensor) -> tl.tensor:
    return scratch.scores + numbers.to(tl.int64) * scratch_width(scratch)


@triton.jit
def key_lines(scratch: Scratch, numbers: tl.tensor) -> tl.tensor:
    return scratch.keys + numbers.to(tl.int64) * (scratch_width(scratch) // scratch.run)


@triton.jit(do_not_specialize=["top_k"])
def _rank(
    statistics: tl.tensor,
    encoded: Region,
    scratch: Scratch,
    result: tl.tuple,
    top_k: tl.tensor,
    as_bits: tl.constexpr,
    together: tl.constexpr,
    held: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    region = decode_region(encoded)
    numbers = tl.program_id(0) * together + tl.arange(0, together)
    rows = scratch_rows(region, numbers)
    lengths = tl.load(scratch.lengths + numbers, rows.valid, other=NOT_RANKED)
    stored = Stored(score_lines(scratch, numbers), lengths, tl.max(lengths, 0))
    thresholds, reaching = find_thresholds((load_scores(stored, 0, held),), stored, top_k)
    tl.store(row_slot(statistics, region, rows, THRESHOLD), thresholds, lengths != NOT_RANKED)

    ranked = Ranked(stored, key_lines(scratch, numbers), thresholds[:, None])
    if as_bits:
        _write_bits(result, rows, ranked, lanes)
    else:
        last_tie = region.keys + tl.zeros_like(numbers)
        if result.lengths is None:
            last_tie = _find_last_tie(scratch, ranked, last_tie, reaching, top_k, lanes)
            numbers = row_number(region, rows)
        else:
            tl.store(result.lengths + numbers, reaching, rows.valid)
        _write_lists(result, numbers, rows.valid, scratch, ranked, last_tie, lanes)


@triton.jit
def _write_bits(bits: Bits, rows: Rows, ranked: Ranked, lanes: tl.constexpr) -> None:
    region = decode_region(bits.encoded)
    # Runs are halves of the little-endian words.
    lines = (bits.selection + scratch_row(region, rows)).to(tl.pointer_type(tl.int32))[:, None]
    for start in range(0, ranked.stored.longest, lanes):
        kept = load_scores(ranked.stored, start, lanes) >= ranked.thresholds
        flags = tl.where(kept, 1 << tl.arange(0, lanes)[None, :] % RUN, 0)
        halves = tl.sum(tl.reshape(flags, [flags.shape[0], lanes // RUN, RUN]), 2)
        runs = start // RUN + tl.arange(0, lanes // RUN)[None, :]
        inside = runs * RUN < ranked.stored.lengths[:, None]
        keys = tl.load(ranked.key_lines[:, None] + runs, inside, other=0)
        tl.store(
            lines + keys // TILE * 2 * region_size(region) + keys % TILE // RUN, halves, inside
        )


@triton.jit
def _kept(
    scratch: Scratch, ranked: Ranked, last_tie: tl.tensor, start: tl.tensor, lanes: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which of some columns are kept, their keys, and their scores."""
    scores = load_scores(ranked.stored, start, lanes)
    columns, reaches = start + tl.arange(0, lanes)[None, :], scores >= ranked.thresholds
    keys = tl.load(ranked.key_lines[:, None] + columns // scratch.run, reaches, other=0)
    keys += columns % scratch.run
    return reaches & ((scores > ranked.thresholds) | (keys <= last_tie[:, None])), keys, scores


@triton.jit
def _find_last_tie(
    scratch: Scratch,
    ranked: Ranked,
    high: tl.tensor,
    reaching: tl.tensor,
    top_k: tl.tensor,
    lanes: tl.constexpr,
) -> tl.tensor:
    """The key up to which ties fill each row's k places, by bisection below `high`."""
    low = tl.where(reaching > top_k, 0, high)
    while any_of(low < high):
        middle, kept = (low + high) // 2, tl.zeros_like(low)
        for start in range(0, ranked.stored.longest, lanes):
            kept += count(_kept(scratch, ranked, middle, start, lanes)[0])
        high = tl.where(kept >= top_k, middle, high)
        low = tl.where(kept > top_k, low, tl.where(kept == top_k, high, middle + 1))
    return high


@triton.jit
def _write_lists(
    result: Listing,
    numbers: tl.tensor,
    valid: tl.tensor,
    scratch: Scratch,
    ranked: Ranked,
    last_tie: tl.tensor,
    lanes: tl.constexpr,
) -> None:
    width = decode(result.encoded_width)
    lines, written = numbers.to(tl.int64)[:, None] * width, tl.zeros_like(last_tie)
    for start in range(0, ranked.stored.longest, lanes):
        kept, keys, scores = _kept(scratch, ranked, last_tie, start, lanes)
        places = written[:, None] + tl.cumsum(kept.to(tl.int32), 1) - 1
        fits = kept & (places < width)  # a repeated entry may pass it
        tl.store(result.entries + lines + places, keys, fits)
        if result.scores is not None:
            tl.store(result.scores + lines + places, scores, fits)
        written += count(kept)
    for start in range(0, width, lanes):
        places = start + tl.arange(0, lanes)[None, :]
        is_spare = valid[:, None] & (places >= written[:, None]) & (places < width)
        tl.store(result.entries + lines + places, _PADDING, is_spare)
