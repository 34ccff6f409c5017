"""Checks a case, then times its contenders in turn."""

import functools
import math
import statistics
import time
from typing import Any

from fasterattn._bench import mkl
from fasterattn._bench.case import OURS, Case
from fasterattn._bench.ceilings import Ceilings
from fasterattn._bench.peers import forced_backend
from fasterattn._bench.timers import CPU, Sampler, Timer, Work

_MOST_WARMED_SECONDS = 0.25
_LONG_CALL_SECONDS = 1.0  # beside which what only a first call does is negligible
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 40
# On a busy machine, a ratio from 3 rounds can be off by more than a baseline allows.
_STEADY_ROUNDS, _MOST_STEADY_SECONDS = 10, 15.0


class Trial:
    """One case being measured. Each contender's time is its best: noise only ever adds."""

    def __init__(self, case: Case, timer: Timer = CPU, steady: bool = False) -> None:
        """If `steady`, it takes longer than it is given where that would be only a few rounds."""
        if case.best_mkl and timer is CPU and mkl.state() == mkl.HELD_BACK:
            raise OSError("this process does not have torch's MKL at its best")
        self.case, self.timer, self._steady = case, timer, steady
        self.contest = contest = case.prepare(timer.device, timer.backend)
        self.errors = contest.check()
        self._best = dict.fromkeys(contest.contenders, math.inf)
        self._ceilings = None
        if timer is CPU and contest.flops is not None:
            self._ceilings = Ceilings(case.dtype, contest.flops, contest.bytes)
        self._rounds = 0
        self._peaks: dict[str, int | None] = {}
        self._samplers: dict[str, Sampler] = {}
        for name, call in contest.contenders.items():
            with forced_backend(name):
                self._peaks[name], self._samplers[name] = self._warm_up(call)
        self._shares: list[float] = []

    def _warm_up(self, call: Work) -> tuple[int | None, Sampler]:
        """The call's peak memory, and how to time it."""
        start = time.perf_counter()
        peak = self.timer.peak_bytes(call)  # which also starts thread pools
        if self.timer is CPU and time.perf_counter() - start > _LONG_CALL_SECONDS:
            return peak, functools.partial(CPU.seconds, call)
        return self.timer.peak_bytes(call), self.timer.sampler(call, self.case.replayed)

    def run_round(self) -> None:
        """Times each contender once, on new inputs, and measures any ceilings or share."""
        if self._ceilings is not None:
            self._ceilings.measure()
        self.contest.refresh()
        names = list(self.contest.contenders)
        for n in range(len(names)):
            name = names[(n + self._rounds) % len(names)]
            with forced_backend(name):
                if self._best[name] < _MOST_WARMED_SECONDS:
                    self.contest.contenders[name]()  # so that none starts with colder caches
                self._best[name] = min(self._best[name], self._samplers[name]())
        if self.contest.attention_share is not None:
            self._shares.append(self.contest.attention_share())
        self._rounds += 1

    def rounds_within(self, seconds: float) -> int:
        """Runs one round, and says how many more to run."""
        each = self.timer.seconds(self.run_round)
        wanted = min(_STEADY_ROUNDS, int(_MOST_STEADY_SECONDS / each)) if self._steady else 0
        return min(max(int(seconds / each), wanted, _LEAST_ROUNDS), _MOST_ROUNDS) - 1

    def run(self, seconds: float) -> list[dict[str, Any]]:
        for _ in range(self.rounds_within(seconds)):
            self.run_round()
        return self.results()

    def results(self) -> list[dict[str, Any]]:
        """One record for each contender, ours first."""
        case, flops, own_seconds = self.case, self.contest.flops, self._best[OURS]
        floors = case.floors if case.for_gpu or self.timer is CPU else {}
        peers = {name: seconds for name, seconds in self._best.items() if name != OURS}
        ours_alone = {
            "best_peer": min(peers, key=peers.__getitem__, default=None),
            "ceiling_share": self._ceilings and self._ceilings.least_seconds() / own_seconds,
            "bytes_per_second": self.contest.bytes / own_seconds or None,
            "bandwidth": self._ceilings and self._ceilings.bytes_per_second,
            "tflops": flops and flops / own_seconds / 1e12,
            "attention_share": statistics.median(self._shares) if self._shares else None,
            "unavailable": dict(self.contest.unavailable),
        }
        return [
            {
                "case": case.name,
                "family": case.family,
                "shape": list(case.shape),
                "keys": case.key_count,
                "fixed_tokens": case.fixed_tokens,
                "dtype": str(case.dtype).removeprefix("torch."),
                "device": str(self.timer.device),
                "mkl": mkl.state() if self.timer is CPU else None,
                "contender": name,
                "clock": "replay" if case.replayed else "wall",
                "seconds": seconds,
                "speedup": seconds / own_seconds,
                "floor": floors.get(name),
                "peak_bytes": self._peaks[name],
                "error": self.errors.get(name),
                **(ours_alone if name == OURS else dict.fromkeys(ours_alone)),
                "rounds": self._rounds,
            }
            for name, seconds in self._best.items()
        ]
