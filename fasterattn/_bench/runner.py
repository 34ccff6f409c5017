"""Checks a case, then times its contenders in turn beside the machine's ceilings."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch

from fasterattn._bench.case import OURS, Case
from fasterattn._bench.memory import peak_bytes
from fasterattn._extension import extension

_LEAST_SAMPLE_SECONDS = 2e-3  # a shorter call is repeated, so that the clock does not show
_MOST_WARMED_SECONDS = 0.25
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 40
_SATURATE_STEPS = 500_000
_BANDWIDTH_BYTES = 256 * 2**20  # beyond the last-level cache of most machines


class Trial:
    """One case being measured. Each contender's time is its best: noise only ever adds."""

    def __init__(self, case: Case) -> None:
        self.case, self.contest = case, case.prepare()
        self.errors = self.contest.check()
        contenders = self.contest.contenders
        self._repeats = dict.fromkeys(contenders, 1)
        self._best = dict.fromkeys(contenders, math.inf)
        self._flops_per_second = self._bytes_per_second = 0.0
        self._far_memory = torch.ones(_BANDWIDTH_BYTES // 4)
        self._rounds = 0
        self._peaks = {}
        for name, call in contenders.items():
            first = _seconds(call)  # compiles, and starts thread pools
            self._peaks[name] = peak_bytes(call)
            if first < _LEAST_SAMPLE_SECONDS:
                self._repeats[name] = math.ceil(_LEAST_SAMPLE_SECONDS / _seconds(call, 3))

    def run_round(self) -> None:
        """Measures the ceilings, draws new inputs, and times each contender once."""
        if self.contest.flops is not None:
            self._measure_ceilings()
        self.contest.refresh()
        names = list(self.contest.contenders)
        for n in range(len(names)):
            name = names[(n + self._rounds) % len(names)]
            call = self.contest.contenders[name]
            if self._best[name] < _MOST_WARMED_SECONDS:
                call()  # so that none starts with colder caches than another
            self._best[name] = min(self._best[name], _seconds(call, self._repeats[name]))
        self._rounds += 1

    def rounds_within(self, seconds: float) -> int:
        """Runs one round, and says how many more to run."""
        affordable = int(seconds / _seconds(self.run_round))
        return min(max(affordable, _LEAST_ROUNDS), _MOST_ROUNDS) - 1

    def run(self, seconds: float) -> list[dict[str, Any]]:
        for _ in range(self.rounds_within(seconds)):
            self.run_round()
        return self.results()

    def _measure_ceilings(self) -> None:
        like = torch.empty(0, dtype=self.case.dtype)
        # A buffer of the operands' own size is read from whichever cache they would fit in.
        for memory in (self._far_memory, self._far_memory[: int(self.contest.bytes) // 4]):
            rate = memory.nbytes / min(_seconds(memory.sum) for _ in range(2))
            self._bytes_per_second = max(self._bytes_per_second, rate)
        start = time.perf_counter()  # the sums have woken every thread
        flops = extension.saturate(like, torch.get_num_threads(), _SATURATE_STEPS)
        self._flops_per_second = max(self._flops_per_second, flops / (time.perf_counter() - start))

    def results(self) -> list[dict[str, Any]]:
        """One record for each contender, ours first."""
        case, least_seconds = self.case, None
        if self.contest.flops is not None:
            least_seconds = max(
                self.contest.flops / self._flops_per_second,
                self.contest.bytes / self._bytes_per_second,
            )
        return [
            {
                "case": case.name,
                "family": case.family,
                "shape": list(case.shape),
                "keys": case.key_count,
                "dtype": str(case.dtype).removeprefix("torch."),
                "contender": name,
                "seconds": seconds,
                "speedup": seconds / self._best[OURS],
                "floor": case.floors.get(name),
                "peak_bytes": self._peaks[name],
                "error": self.errors.get(name),
                "ceiling_share": least_seconds / seconds
                if least_seconds and name == OURS
                else None,
                "rounds": self._rounds,
            }
            for name, seconds in self._best.items()
        ]


def _seconds(call: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats
