"""The processor's limits on multiply-adds and on memory, measured beside a case."""

import time

import torch

from fasterattn._bench.harness.timers import CPU
from fasterattn._core.extension import extension

_SATURATE_STEPS = 500_000
_BANDWIDTH_BYTES = 256 * 2**20  # beyond the last-level cache of most machines


class Limits:
    """For a problem that needs `flops` operations in `dtype`, on `size` bytes."""

    def __init__(self, dtype: torch.dtype, flops: float, size: float) -> None:
        self._like, self._flops, self._size = torch.empty(0, dtype=dtype), flops, size
        self._far_memory = torch.ones(_BANDWIDTH_BYTES // 4)
        self._flops_per_second = self._bytes_per_second = 0.0

    def measure(self) -> None:
        """Keeps the best rates so far."""
        # A buffer of the operands' own size is read from whichever cache they would fit in.
        for memory in (self._far_memory, self._far_memory[: int(self._size) // 4]):
            rate = memory.nbytes / min(CPU.seconds(memory.sum) for _ in range(2))
            self._bytes_per_second = max(self._bytes_per_second, rate)
        start = time.perf_counter()  # the sums have woken every thread
        flops = extension.saturate(self._like, torch.get_num_threads(), _SATURATE_STEPS)
        self._flops_per_second = max(self._flops_per_second, flops / (time.perf_counter() - start))

    @property
    def bytes_per_second(self) -> float:
        return self._bytes_per_second

    def share(self, seconds: float) -> float | None:
        """The least time over `seconds`. None if that is shorter, which shows that this was no
        limit: a kernel may skip hidden keys, or read faster than `torch.sum`."""
        least = max(self._flops / self._flops_per_second, self._size / self._bytes_per_second)
        return least / seconds if least <= seconds else None
