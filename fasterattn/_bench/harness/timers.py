"""How each kind of device is timed, and how its memory is counted."""

import functools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from fasterattn._bench.harness import memory

Work = Callable[[], object]
Sampler = Callable[[], float]  # each call measures the seconds of one piece of work afresh

_CALLS_BEFORE_CAPTURE = 3  # a library may compile or allocate on its first calls on a stream
_REPLAY_MILLISECONDS = 10


class Timer(ABC):
    backend: str  # fasterattn's kernels for this device
    least_sample_seconds: float  # a shorter call is repeated, so that the clock does not show

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def wait(self) -> None:
        """Returns when the device has done all that it was given."""

    @abstractmethod
    def peak_bytes(self, work: Work) -> int | None:
        """How far `work` raises the memory in use, its results included; None if unknown."""

    def seconds(self, work: Work, repeats: int = 1) -> float:
        """The mean wall-clock time. On a GPU, that is the host's time if it cannot keep ahead."""
        self.wait()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        self.wait()
        return (time.perf_counter() - start) / repeats

    def sampler(self, work: Work, replayed: bool = False) -> Sampler:
        """For `work` that has run before. If `replayed`, it is timed as a captured graph."""
        if replayed:
            raise ValueError(f"only a GPU replays graphs, and the device is {self.device}")
        repeats = 1
        if self.seconds(work) < self.least_sample_seconds:
            repeats = math.ceil(self.least_sample_seconds / self.seconds(work, 3))
        return functools.partial(self.seconds, work, repeats)


class CpuTimer(Timer):
    backend = "cpu"
    least_sample_seconds = 2e-3

    def wait(self) -> None:
        """A call has ended when it returns."""

    def peak_bytes(self, work: Work) -> int | None:
        return memory.peak_bytes(work)


class GpuTimer(Timer):
    """For the current device, on which Triton's timer and a graph's stream work."""

    backend = "triton"
    least_sample_seconds = 1e-2  # the GPU idles until a sample's first launch reaches it

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def peak_bytes(self, work: Work) -> int:
        before = torch.cuda.memory_allocated(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        work()
        return torch.cuda.max_memory_allocated(self.device) - before

    def sampler(self, work: Work, replayed: bool = False) -> Sampler:
        if not replayed:
            return super().sampler(work)
        from triton.testing import do_bench

        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        self.wait()
        with torch.cuda.stream(stream):
            self.seconds(work, _CALLS_BEFORE_CAPTURE)
        with torch.cuda.graph(graph, stream=stream):
            work()

        def sample() -> float:
            """Events around each replay, which starts with a cleared L2 cache."""
            return do_bench(graph.replay, 1, _REPLAY_MILLISECONDS, return_mode="median") / 1e3

        return sample


CPU = CpuTimer(torch.device("cpu"))


def timer_for(device: torch.device) -> Timer:
    return CPU if device.type == "cpu" else GpuTimer(device)
