"""Checks a KV cache's ranges and pages on the device, where raising would synchronise.

A sequence that the CPU would refuse gets no keys, and its rows' softmax sums are poisoned. So it
gives NaN, the other sequences are unharmed, and later kernels may trust every page that they meet.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from fasterattn._core.problem import Problem
from fasterattn.kernels.arguments import Cache, encode
from fasterattn.kernels.memory import table_entries
from fasterattn.kernels.program import Program

_CHECKED_AT_ONCE = tl.constexpr(1024)


def is_paged(problem: Problem) -> bool:
    """Whether a sequence's keys may lie in more than one page."""
    return problem.page_table is not None and problem.page_table.shape[1] > 1


def checked_cache(program: Program, problem: Problem, sequences: int, longest: int) -> Cache:
    """Of `sequences`, those past the table's rows get no keys."""
    table: Any = problem.page_table
    ranges: Any = problem.key_ranges
    pages, _, page_size, _ = problem.key.shape
    first_keys, stop_keys, key_batches = (program.scratch(torch.int32, sequences) for _ in range(3))
    poison = program.scratch(torch.float32, sequences)
    cache = Cache(first_keys, stop_keys, key_batches, poison, table, *map(encode, table.strides))
    program.launch(
        _check_cache, (sequences,), cache, ranges, *ranges.strides, table.shape[0], pages,
        max(page_size, 1), table.shape[1] * page_size, longest, is_paged(problem),
    )  # fmt: skip
    return cache


@triton.jit(
    do_not_specialize=["row_stride", "end_stride", "rows", "pages", "page_size", "room", "longest"]
)
def _check_cache(
    cache: Cache,
    ranges: tl.tensor,
    row_stride: tl.tensor,
    end_stride: tl.tensor,
    rows: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    room: tl.tensor,
    longest: tl.tensor,
    paged: tl.constexpr,
) -> None:
    """One program for each sequence."""
    sequence = tl.program_id(0)
    given = ranges + sequence.to(tl.int64) * row_stride
    first = tl.load(given, sequence < rows, other=0)
    stop = tl.load(given + end_stride, sequence < rows, other=0)
    good = (first >= 0) & (first <= stop) & (stop <= room) & (stop - first <= longest)

    has_keys = good & (first < stop)
    first_entry = tl.where(has_keys, first // page_size, 0)
    stop_entry = tl.where(has_keys, tl.cdiv(stop, page_size), 0)
    for start in range(first_entry, stop_entry, _CHECKED_AT_ONCE):
        entries = start + tl.arange(0, _CHECKED_AT_ONCE)
        used = entries < stop_entry
        page = tl.load(table_entries(cache, sequence, entries), used, other=0)
        good &= tl.sum((used & ((page < 0) | (page >= pages))).to(tl.int32), 0) == 0

    tl.store(cache.first_keys + sequence, tl.where(good, first, 0))
    tl.store(cache.stop_keys + sequence, tl.where(good, stop, 0))
    tl.store(cache.poison + sequence, tl.where(good, 0.0, float("nan")))
    key_batch = sequence
    if not paged:
        key_batch = tl.load(table_entries(cache, sequence, 0), good & has_keys, other=0)
    tl.store(cache.key_batches + sequence, key_batch)
