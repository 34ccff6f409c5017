"""Checks the offsets of a packed batch on the device, where raising would synchronise.

Offsets that the CPU would refuse are replaced by ones under which no query sees a key, and every
row's softmax sum is poisoned. So they give NaN throughout, and never a stray access.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fasterattn.kernels.arguments import ADDED_SEQUENCES, Sequences
from fasterattn.kernels.program import Program

_CHECKED_AT_ONCE = tl.constexpr(1024)


class Offsets(NamedTuple):
    starts: Any  # the caller's
    tokens: int
    longest: int


def checked_sequences(program: Program, of_queries: Offsets, of_keys: Offsets) -> Sequences:
    starts, tokens, longest = zip(of_queries, of_keys, strict=True)
    count = of_queries.starts.shape[0]
    with_added = count + ADDED_SEQUENCES.value
    query_starts, key_starts = (program.scratch(torch.int32, with_added) for _ in "qk")
    result = Sequences(query_starts, key_starts, program.scratch(torch.float32))
    program.launch(_check, (1,), starts, result, count, *tokens, *longest)
    return result


@triton.jit(do_not_specialize=["count", "queries", "keys", "most_queries", "most_keys"])
def _check(
    given: tl.tuple,
    result: Sequences,
    count: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    most_queries: tl.tensor,
    most_keys: tl.tensor,
) -> None:
    good = _are_good(given[0], count, queries, most_queries)
    good &= _are_good(given[1], count, keys, most_keys)
    _copy(given[0], result.query_starts, count, good)
    _copy(given[1], result.key_starts, count, good)
    tl.store(result.query_starts + count + tl.arange(0, 2), queries)
    tl.store(result.key_starts + count, tl.where(good, tl.load(given[1] + count - 1), 0))
    tl.store(result.key_starts + count + 1, keys)
    tl.store(result.poison, tl.where(good, 0.0, float("nan")))


@triton.jit
def _are_good(
    starts: tl.tensor, count: tl.tensor, tokens: tl.tensor, longest: tl.tensor
) -> tl.tensor:
    good = tl.load(starts) == 0
    for first in range(1, count, _CHECKED_AT_ONCE):
        at = first + tl.arange(0, _CHECKED_AT_ONCE)
        start = tl.load(starts + at - 1, at < count, other=0)
        stop = tl.load(starts + at, at < count, other=0)
        bad = (stop < start) | (stop > tokens) | (stop - start > longest)
        good &= tl.sum(bad.to(tl.int32), 0) == 0
    return good


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, count: tl.tensor, good: tl.tensor) -> None:
    for first in range(0, count, _CHECKED_AT_ONCE):
        at = first + tl.arange(0, _CHECKED_AT_ONCE)
        tl.store(target + at, tl.where(good, tl.load(source + at, at < count), 0), at < count)
