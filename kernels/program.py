"""A pass as a list of launches, planned once for each kind of call and then replayed.

Planning a call costs the host more than a short kernel costs the GPU. A planner therefore never
sees a tensor, only a `Buffer` rebuilt from the key under which its program is kept. So a program
cannot depend on anything that the next call with that key might not share.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import triton
from torch import Tensor

from fasterattn._core.cache_step import Step
from fasterattn._core.problem import Problem
from fasterattn.kernels.tuning import INTERPRETED, after_each_change

_MOST_PROGRAMS = 512  # a growing KV cache needs a new one at each step, which all layers share
_ALIGNMENT = 16  # bytes; Triton compiles a kernel for whether each pointer is a multiple
_SCRATCH_ALIGNMENT = 256  # bytes, so that no two buffers share a cache line
_SCRATCH_SLOT = -1

# Of the running program's tensors, by slot. Each thread has its own.
_addresses: ContextVar[list[int]] = ContextVar("addresses")


@dataclasses.dataclass(slots=True, eq=False)
class Buffer:
    """A tensor without its memory. Triton takes it for a pointer, and reads the address late."""

    slot: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int = 0  # of the slot's address
    offset: int = 0  # bytes from there

    @property
    def is_aligned(self) -> bool:
        return (self.misalignment + self.offset) % _ALIGNMENT == 0

    def data_ptr(self) -> int:
        return _addresses.get()[self.slot] + self.offset

    def span(self) -> int:
        """In elements, from the first to the last."""
        pairs = zip(self.shape, self.strides, strict=True)
        return 1 + sum([(size - 1) * stride for size, stride in pairs]) if all(self.shape) else 0

    def ptr_range(self) -> int:
        """Triton asks on AMD chips, whose fastest loads reach 2 GB."""
        return self.span() * self.dtype.itemsize

    def narrow(self, axis: int, start: int, length: int) -> "Buffer":
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        offset = self.offset + start * self.strides[axis] * self.dtype.itemsize
        return dataclasses.replace(self, shape=shape, offset=offset)

    def transposed(self) -> "Buffer":
        """With its last two axes swapped."""
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.strides))
        return dataclasses.replace(self, shape=shape, strides=strides)

    def unexpanded(self) -> "Buffer":
        """With size 1 along each axis that repeats."""
        sizes = (n if stride else 1 for n, stride in zip(self.shape, self.strides, strict=True))
        return dataclasses.replace(self, shape=tuple(sizes))


class Launch:
    """One kernel, with all its arguments."""

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        arguments: tuple[Any, ...],
        warps: int,
        stages: int,
    ) -> None:
        self.kernel, self.grid, self.arguments = kernel, grid, arguments
        self.warps, self.stages = warps, stages
        self.start: Callable[..., None] | None = None  # takes the stream, once it is compiled

    def start_through_triton(self, arguments: tuple[Any, ...]) -> None:
        """Has Triton find or compile the kernel, which `start` then goes straight to.

        A shallower pipeline, with the same results, is tried if shared memory overflows.
        """
        for stages in range(self.stages, 0, -1):
            try:
                compiled = self.kernel[self.grid](
                    *arguments, num_warps=self.warps, num_stages=stages, enable_fp_fusion=False
                )
                break
            except triton.OutOfResources:
                if stages == 1:
                    raise
        if not INTERPRETED:
            self.compiled = compiled  # Triton unloads a kernel that nothing holds
            run, grid, no_hooks = compiled.run, (*self.grid, 1, 1)[:3], (None, None, None)
            rest = compiled.function, compiled.packed_metadata, *no_hooks, *_bare(arguments)
            self.start = lambda stream: run(*grid, stream, *rest)


class Program:
    """Launches in order, and the layout of one block of scratch memory that they share."""

    def __init__(self, allows_tf32: bool) -> None:
        self.allows_tf32 = allows_tf32
        self.launches: list[Launch] = []
        self.scratch_bytes = self._scratch_in_use = 0

    def scratch(self, dtype: torch.dtype, *shape: int) -> Buffer:
        """A contiguous, uninitialised buffer that lasts for one run."""
        strides = [1]
        for size in reversed(shape):
            strides.insert(0, strides[0] * size)
        buffer = Buffer(_SCRATCH_SLOT, dtype, shape, tuple(strides[1:]), 0, self._scratch_in_use)
        size = max(strides[0] * dtype.itemsize, 1)
        self._scratch_in_use += size + -size % _SCRATCH_ALIGNMENT
        self.scratch_bytes = max(self.scratch_bytes, self._scratch_in_use)
        return buffer

    @contextlib.contextmanager
    def temporary_scratch(self) -> Iterator[None]:
        """Buffers made within last only for the launches made within."""
        before = self._scratch_in_use
        yield
        self._scratch_in_use = before

    def launch(
        self, kernel: Any, grid: tuple[int, ...], *arguments: Any, warps: int = 4, stages: int = 3
    ) -> None:
        self.launches.append(Launch(kernel, grid, arguments, warps, stages))

    def run(self, tensors: list[Tensor], addresses: list[int], stream: int | None) -> None:
        if self.scratch_bytes:
            tensors.append(tensors[0].new_empty(self.scratch_bytes, dtype=torch.uint8))
            addresses.append(tensors[-1].data_ptr())
        if INTERPRETED:
            for launch in self.launches:
                launch.start_through_triton(_with_tensors(launch.arguments, tensors))
            return
        _addresses.set(addresses)
        hooks = triton.knobs.runtime.launch_enter_hook  # a profiler's; a chain, a function or None
        is_watched = getattr(hooks, "calls", hooks)
        for launch in self.launches:
            if launch.start is None or is_watched:
                launch.start_through_triton(launch.arguments)
            else:
                launch.start(stream)


def run(planner: Callable[..., None], problem: Problem | Step, *others: Tensor | None) -> None:
    """Runs what `planner(program, problem, *others)` launches, on the current device and stream."""
    tensors, addresses = [], []
    described: list[Any] = [*problem, *others]
    for place, argument in enumerate(described):
        if argument is not None and isinstance(argument, Tensor):
            address = argument.data_ptr()
            tensors.append(argument)
            addresses.append(address)
            layout = argument.dtype, argument.shape, argument.stride(), address % _ALIGNMENT
            described[place] = layout
    device = stream = None
    if not INTERPRETED:
        driver = triton.runtime.driver.active
        stream = driver.get_current_stream(device := driver.get_current_device())
    allows_tf32 = (
        tensors[0].dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    )
    kind: type = type(problem)
    program = _program(planner, kind, device, allows_tf32, tuple(described))
    program.run(tensors, addresses, stream)


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _program(
    planner: Callable[..., None],
    kind: Any,
    device: Any,
    allows_tf32: bool,
    described: tuple[Any, ...],
) -> Program:
    """`described` has options as they are, and tensors as (dtype, shape, strides, misalignment)."""
    slots = iter(range(len(described)))
    arguments = [Buffer(next(slots), *x) if type(x) is tuple else x for x in described]
    program, fields = Program(allows_tf32), len(kind._fields)
    planner(program, kind._make(arguments[:fields]), *arguments[fields:])
    return program


forget_programs = _program.cache_clear
after_each_change.append(forget_programs)


def _bare(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """With plain tuples for named ones, which Triton 3.6's launcher reads more slowly."""
    return tuple([_bare(item) if isinstance(item, tuple) else item for item in arguments])


def _with_tensors(argument: Any, tensors: list[Tensor]) -> Any:
    """The interpreter takes only real tensors."""
    if isinstance(argument, Buffer):
        whole = tensors[argument.slot].view(argument.dtype)
        start = int(whole.storage_offset()) + argument.offset // whole.element_size()
        return whole.as_strided(argument.shape, argument.strides, start)
    if isinstance(argument, tuple):
        items = [_with_tensors(item, tensors) for item in argument]
        return getattr(argument, "_make", tuple)(items)
    return argument
