"""Times contenders in turn, so that any slow spell of the machine falls on them all."""

import functools
import statistics
import time

from fasterattn._bench.harness.case import Contest
from fasterattn._bench.harness.timers import CPU, Sampler, Timer, Work

_LONG_CALL_SECONDS = 0.25  # beside which cold caches are negligible


class Race:
    """For a contest that has been checked. A contender's time is its best: noise only ever adds."""

    def __init__(self, contest: Contest, timer: Timer, replayed: bool = False) -> None:
        self._contest, self._timer, self._replayed = contest, timer, replayed
        self.rounds = 0
        self.seconds: dict[str, list[float]] = {name: [] for name in contest.contenders}
        self.peak_bytes: dict[str, int | None] = {}
        self._samplers: dict[str, Sampler] = {}
        for name, call in contest.contenders.items():
            with contest.around(name):
                self.peak_bytes[name], self._samplers[name] = self._warm_up(call)
        self._shares: list[float] = []

    def _warm_up(self, call: Work) -> tuple[int | None, Sampler]:
        """The call's peak memory, and how to time it."""
        start = time.perf_counter()
        peak = self._timer.peak_bytes(call)  # which also starts thread pools
        if self._timer is CPU and time.perf_counter() - start > _LONG_CALL_SECONDS:
            return peak, functools.partial(CPU.seconds, call)
        return self._timer.peak_bytes(call), self._timer.sampler(call, self._replayed)

    def run_round(self) -> None:
        """Times each contender once, on new inputs."""
        self._contest.refresh()
        names = list(self.seconds)
        for n in range(len(names)):
            name = names[(n + self.rounds) % len(names)]
            with self._contest.around(name):
                if self.rounds and min(self.seconds[name]) < _LONG_CALL_SECONDS:
                    self._contest.contenders[name]()  # so that none starts with colder caches
                self.seconds[name].append(self._samplers[name]())
        if self._contest.attention_share is not None:
            self._shares.append(self._contest.attention_share())
        self.rounds += 1

    @property
    def attention_share(self) -> float | None:
        return statistics.median(self._shares) if self._shares else None

    def noise(self, name: str) -> float | None:
        """By what share its best time stands apart from its next few. A best that a lucky spell
        gave to one contender alone would skew its ratios; slow spells do no harm."""
        ranked = sorted(self.seconds[name])
        return ranked[max(self.rounds // 8, 1)] / ranked[0] - 1 if self.rounds > 1 else None
