"""Looks for faster tiles for one slot of the GPU's table.

The search climbs from the entry in force. It moves to a neighbour (one number halved, doubled or
stepped) that is faster and gives right results, until none does.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from triton import TritonError

from fasterattn._bench.cases import gpu, patterns
from fasterattn._bench.cases.calls import AttentionCase
from fasterattn._bench.harness.case import OURS, WrongResult
from fasterattn._bench.harness.timers import Timer
from fasterattn._bench.peers import Options
from fasterattn._core.messages import first_line
from fasterattn.kernels import screen, tuning
from fasterattn.kernels.tuning import Entry, Slot

_LEAST_GAIN = 1.02  # less is within the noise of the timings
_ROUNDS = 5
# More than two of the largest tile, and no whole number of any but the smallest.
_CHECKED_LENGTH = 592
_DTYPES = {"16-bit": torch.bfloat16, "32-bit": torch.float32}
# Triton's compiler raises either of the last two, for tiles that it cannot lay out or fit.
_FAULTS = (WrongResult, TritonError, RuntimeError)


class Outcome(NamedTuple):
    winner: Entry | None  # None if no tiles gave right results
    speedup: float | None  # of the timed call, over the entry that was in force, if that was right
    rejected: dict[Entry, str]  # the wrong or failing ones, with the reasons


def neighbours(entry: Entry) -> Iterator[Entry]:
    rows, keys, warps, stages = entry
    for scale in (2, 0.5):
        yield Entry(int(rows * scale), keys, warps, stages)
        yield Entry(rows, int(keys * scale), warps, stages)
        yield Entry(rows, keys, int(warps * scale), stages)
    yield Entry(rows, keys, warps, stages + 1)
    yield Entry(rows, keys, warps, stages - 1)
    # A warp group takes 64 lanes of a tile, so these often pay only together.
    for scale in (2, 0.5):
        yield Entry(int(rows * scale), keys, int(warps * scale), stages)
        yield Entry(rows, int(keys * scale), int(warps * scale), stages)


def timed_case(slot: Slot) -> AttentionCase:
    """One that runs on `slot`, and whose time is the GPU's and not the host's."""
    dtype, backward = _DTYPES[slot.width], slot.kernel.endswith("_grad")
    fields: dict[str, Any] = {"size": slot.head_size, "dtype": dtype, "peers": ()}
    if slot.kernel == "decode":
        return gpu.decode(slot.kernel, 4, 4096, replayed=True, **fields)
    options: patterns.Pattern
    if slot.kernel == "scores":
        length, options = 4096, _too_many_to_screen
    elif slot.kernel == "screen":
        length, options = 4096, patterns.top_64
    elif slot.kernel.startswith("listed_"):
        length, options = 4096, patterns.listed(64)
    elif slot.kernel.startswith("general_"):
        length, options = 2048, functools.partial(patterns.bias, dtype=dtype)
    elif slot.kernel.startswith("masked_"):
        length, options = 8192, patterns.documents
    else:
        length, options = 4096, patterns.causal
    return gpu.prefill(slot.kernel, length, options=options, backward=backward, **fields)


def checked_cases(slot: Slot) -> list[AttentionCase]:
    """The timed case with ragged edges, and the calls on `slot` that need the most memory."""
    case = timed_case(slot)
    batch, heads, queries, size = case.shape
    case = replace(case, shape=(batch, heads, min(queries, _CHECKED_LENGTH), size))
    if slot.kernel.startswith("masked_"):
        return [case, replace(case, options=patterns.random_mask)]
    choices: list[patterns.Pattern]
    if slot.kernel.startswith("general_") or slot.kernel in ("scores", "decode"):
        choices = [_too_many_to_screen]
    elif slot.kernel == "screen":
        choices = [_most_to_screen]
    elif slot.kernel.startswith("listed_"):
        choices = [patterns.listed(9, lists=1, block_size=5), _top_k_of_listed]
    else:
        return [case, replace(case, options=patterns.key_padding)]
    return [case, *(replace(case, options=functools.partial(_every_option, x)) for x in choices)]


def _too_many_to_screen(_: int, __: int, ___: int, keys: int) -> Options:
    return {"top_k": max(keys // 10, screen.MOST_SCREENED + 1)}


def _most_to_screen(_: int, __: int, ___: int, keys: int) -> Options:
    return {"top_k": min(keys // 4, screen.MOST_SCREENED)}


def _top_k_of_listed(batch: int, heads: int, queries: int, keys: int) -> Options:
    return patterns.listed(64)(batch, heads, queries, keys) | {"top_k": 4}


def _every_option(
    choice: patterns.Pattern, batch: int, heads: int, queries: int, keys: int
) -> Options:
    """`choice` gives the options that choose keys."""
    sizes = batch, heads, queries, keys
    return {
        **patterns.random_mask(*sizes),
        **patterns.bias(*sizes),
        **choice(*sizes),
        "query_offset": keys - queries,
        "softcap": 30.0,
        "alibi_slopes": torch.rand(heads) / keys,
        "sinks": torch.randn(heads),
        "dropout_p": 0.1,
    }


@contextlib.contextmanager
def _trying(slot: Slot, entry: Entry) -> Iterator[None]:
    before = tuning.tuned_entries()
    tuning.use_entries({**before, slot: entry})
    try:
        yield
    finally:
        tuning.use_entries(before)


class Search:
    def __init__(self, slot: Slot, timer: Timer) -> None:
        self.slot, self.timer, self.case = slot, timer, timed_case(slot)
        self.contest = self.case.prepare(timer.device, timer.backend)

    def run(self, most_tries: int, announce: Callable[[Entry], None]) -> Outcome:
        """`announce` hears of each entry before it is tried. The entries in force do not change."""
        start = tuning.tuned_entries().get(self.slot) or tuning.shipped_entry(self.slot)
        best: Entry | None = None
        speedup, rejected = 1.0, {}
        # The shipped entry is among the candidates in case a stored one is no longer right.
        queue, tried = [start, tuning.shipped_entry(self.slot), *neighbours(start)], set[Entry]()
        while queue and len(tried) < most_tries:
            entry = queue.pop(0)
            if entry in tried or not tuning.suits(self.slot.kernel, entry):
                continue
            tried.add(entry)
            announce(entry)
            try:
                gain = None if best is None else self._gain(entry, best)
                if gain is not None and gain < _LEAST_GAIN:
                    continue
                self._check(entry)
            except torch.OutOfMemoryError:
                raise  # no fault of these tiles
            except _FAULTS as error:
                rejected[entry] = first_line(error)
                continue
            best, speedup = entry, speedup * (gain or 1)
            if entry != start:
                queue = list(neighbours(entry))
        return Outcome(best, None if start in rejected else speedup, rejected)

    def _gain(self, entry: Entry, rival: Entry) -> float:
        """The two take turns, as a GPU's clock drifts with its heat."""
        work, samplers = self.contest.contenders[OURS], {}
        for each in (entry, rival):
            with _trying(self.slot, each):
                work()  # compiles
                samplers[each] = self.timer.sampler(work, self.case.replayed)
        least = dict.fromkeys(samplers, math.inf)
        for _ in range(_ROUNDS):
            for each, sample in samplers.items():
                with _trying(self.slot, each):
                    work()  # makes its launch plan again
                    least[each] = min(least[each], sample())
        return least[rival] / least[entry]

    def _check(self, entry: Entry) -> None:
        with _trying(self.slot, entry):
            self.contest.check()
            for case in checked_cases(self.slot):
                case.check_gradients(self.timer.device, self.timer.backend)
