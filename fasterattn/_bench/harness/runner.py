"""Checks a case, races its contenders, and makes a record for each."""

from typing import Any

from fasterattn._bench.harness import mkl
from fasterattn._bench.harness.case import OURS, Case
from fasterattn._bench.harness.limits import Limits
from fasterattn._bench.harness.load import Load
from fasterattn._bench.harness.race import Race
from fasterattn._bench.harness.timers import CPU, Timer

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 40
# On a busy machine, a ratio from 3 rounds can be off by more than a baseline allows.
_STEADY_ROUNDS, _MOST_STEADY_SECONDS = 10, 15.0


class Trial:
    """One case being measured."""

    def __init__(self, case: Case, timer: Timer = CPU, steady: bool = False) -> None:
        """If `steady`, it takes longer than it is given where that would be only a few rounds."""
        if case.best_mkl and timer is CPU and mkl.state() == mkl.HELD_BACK:
            raise OSError("this process does not have torch's MKL at its best")
        self.case, self.timer, self._steady = case, timer, steady
        self.contest = contest = case.prepare(timer.device, timer.backend)
        self.errors = contest.check()
        self._limits = None
        if timer is CPU and contest.flops is not None and contest.has_limit:
            self._limits = Limits(case.dtype, contest.flops, contest.bytes)
        self._race = Race(contest, timer, case.replayed)
        self._load = Load()

    def run_round(self) -> None:
        if self._limits is not None:
            self._limits.measure()
        self._race.run_round()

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
        case, race, flops = self.case, self._race, self.contest.flops
        best = {name: min(seconds) for name, seconds in race.seconds.items()}
        floors = case.floors if case.for_gpu or self.timer is CPU else {}
        ours_alone = {
            "best_peer": min(best.keys() - {OURS}, key=best.__getitem__, default=None),
            "ceiling_share": self._limits and self._limits.share(best[OURS]),
            "bytes_per_second": self.contest.bytes / best[OURS] or None,
            "bandwidth": self._limits and self._limits.bytes_per_second,
            "tflops": flops and flops / best[OURS] / 1e12,
            "attention_share": race.attention_share,
            "quality": self.contest.quality,
            "load": self._load.share() if self.timer is CPU else None,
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
                "speedup": seconds / best[OURS],
                "noise": race.noise(name),
                "floor": floors.get(name),
                "peak_bytes": race.peak_bytes[name],
                "error": self.errors.get(name),
                **(ours_alone if name == OURS else dict.fromkeys(ours_alone)),
                "rounds": race.rounds,
            }
            for name, seconds in best.items()
        ]
