"""How much of our cores other processes took. Linux only."""

import os
import time
from pathlib import Path

import torch

_COUNTS = Path("/proc/stat")
_BUSY_COLUMNS = 1, 2, 3, 6, 7, 8  # user, nice, system, two kinds of interrupt, and other guests
# Past this, ratios move by more than a baseline allows: a kernel that deals its work out
# beforehand waits for its slowest thread, and one with a queue does not.
MOST_LOAD = 0.1


class Load:
    """From when it is made."""

    def __init__(self) -> None:
        self._start, self._before = time.perf_counter(), _seconds_of_others()

    def share(self) -> float | None:
        """From 0 to 1, beyond the cores that torch's threads leave free. None if unknown."""
        wall, after = time.perf_counter() - self._start, _seconds_of_others()
        if after is None or self._before is None:
            return None
        cores = len(os.sched_getaffinity(0))
        ours = min(torch.get_num_threads(), cores)
        resolution = 2 * cores / os.sysconf("SC_CLK_TCK")
        taken = after - self._before - (cores - ours) * wall - resolution
        return min(max(taken / (ours * wall), 0), 1)


def _seconds_of_others() -> float | None:
    if not _COUNTS.exists():
        return None
    cores = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    rows = [line.split() for line in _COUNTS.read_text().splitlines()]
    ticks = sum(int(row[n]) for row in rows if row[0] in cores for n in _BUSY_COLUMNS)
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()
