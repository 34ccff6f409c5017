"""A driver for Triton whose launches run the compiled PTX, on CPU tensors."""

import ctypes
import functools
from pathlib import Path

import torch
import triton
from gpu.stand_in_driver import StandInDriver
from simulator import ptx
from simulator._machine import TAG_SHIFT, Code, Fault, MatrixUnit, Shape

MATRIX_UNITS = {
    "sm_80": MatrixUnit(terms_at_once=8, fraction_bits=24),
    "sm_89": MatrixUnit(terms_at_once=8, fraction_bits=24),
    "sm_90": MatrixUnit(terms_at_once=16, fraction_bits=25),
}
_MOST_PROGRAMS_Y = 65535
# Apart from Triton's usual cache, where a kernel's binary must be one that a GPU can load.
_CACHE = Path(__file__).parents[2] / "build/simulator"


class Kernel:
    """What the driver loads. It is read when it first runs."""

    def __init__(self, text):
        self.text = text

    def run(self, arguments, shape, matrix_unit):
        """`arguments` are pairs of Triton's name for a type, and a value."""
        code, listing = _decoded(self.text)
        extents, parameters = [], []
        for kind, argument in arguments:
            if kind.startswith("*"):
                extents.append(_extent(argument))
                parameters.append(len(extents) << TAG_SHIFT | argument.data_ptr())
            elif kind == "fp32":
                parameters.append(int.from_bytes(bytes(ctypes.c_float(argument)), "little"))
            else:
                parameters.append(argument % 2**64)
        parameters += [0, 0]  # Triton's own two kinds of scratch, which no kernel here has
        assert len(parameters) == listing.parameters
        special = [0, 0, 0, *shape[:2]]
        values = [*special, *parameters, *listing.values[len(special) + len(parameters) :]]
        code.run(values, extents, Shape(*shape), matrix_unit)


@functools.lru_cache(maxsize=64)
def _decoded(text):
    listing = ptx.parse(text)
    return Code(listing.statements), listing._replace(statements=None)


def _extent(argument):
    """Of a tensor, or of the `Buffer` that stands for one."""
    strides = argument.stride() if isinstance(argument, torch.Tensor) else argument.strides
    last = sum((size - 1) * stride for size, stride in zip(argument.shape, strides, strict=True))
    elements = last + 1 if all(argument.shape) else 0
    return argument.data_ptr(), argument.data_ptr() + elements * argument.dtype.itemsize


def _passed(kinds, arguments):
    """Those that are no constants, out of their tuples."""
    for kind, argument in zip(kinds, arguments, strict=True):
        if isinstance(kind, tuple):
            yield from _passed(kind, argument)
        elif kind != "constexpr":
            yield kind, argument


def _stop_at_ptx(backend=None, stages=None, *_):
    """Makes the PTX a kernel's binary. Triton also calls this with nothing, for its cache's key."""
    if stages is not None:
        stages["cubin"] = lambda text, metadata: text.encode()
    return "simulated", "0"


class SimulatedDriver(StandInDriver):
    """Each chip is a device of its own: set `name` to change the current one."""

    def __init__(self, name):
        super().__init__(name)
        triton.knobs.cache.dir = str(_CACHE)
        triton.knobs.runtime.add_stages_inspection_hook = _stop_at_ptx

    def load_binary(self, name, binary, *arguments):
        module, _, *resources = super().load_binary()
        return module, Kernel(binary.decode()), *resources

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, kernel, _metadata, _details, _on_enter, _on_exit, *arguments):
            if y > _MOST_PROGRAMS_Y or z != 1:
                raise Fault(f"a grid of {x} x {y} x {z} programs")
            self.launched.append(metadata)
            shape = x, y, metadata.num_warps, metadata.shared
            passed = _passed(source.signature.values(), arguments)
            kernel.run(passed, shape, MATRIX_UNITS[self.name])

        return launch
