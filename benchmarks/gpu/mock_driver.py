"""Triton's own driver, compiler and launcher, over a libcuda that runs nothing.

CPU tensors stand for those of an H100. Make one `MockDriver` in a process that does not have
TRITON_INTERPRET set, before any kernel runs. It needs a C compiler, as Triton does.
"""

import contextlib
import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.nvidia.driver import CudaDriver

from fasterattn.backends import triton as backend

_CAPABILITY, _SHARED_BYTES, _PROCESSORS = (9, 0), 232448, 132
_LAUNCH_HOOK = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p)
)


class Launched(NamedTuple):
    """What reached `cuLaunchKernelEx`."""

    name: str
    function: int
    grid: tuple[int, ...]
    parameters: tuple[int, ...]  # the bits of each


class MockDriver:
    def __init__(self) -> None:
        self.device = 0
        self._folder = tempfile.TemporaryDirectory()
        self._library = ctypes.CDLL(_build(Path(self._folder.name)), ctypes.RTLD_GLOBAL)
        os.environ["TRITON_LIBCUDA_PATH"] = self._folder.name
        ctypes.c_int.in_dll(self._library, "shared_bytes").value = _SHARED_BYTES
        ctypes.c_int.in_dll(self._library, "processors").value = _PROCESSORS

        driver = CudaDriver()
        driver.get_current_device = lambda: self.device
        driver.get_current_stream = lambda device: 0
        driver.get_device_capability = lambda device: _CAPABILITY
        triton.runtime.driver.set_active(driver)
        anywhere = contextlib.nullcontext()
        backend._on_device = lambda problem: anywhere

        self._kernels: dict[int, tuple[str, list[int]]] = {}  # by handle: name, parameters' bytes
        triton.knobs.runtime.kernel_load_end_hook.add(self._note_kernel)

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Launched]]:
        launches = []

        @_LAUNCH_HOOK
        def record(function: int, grid: Any, parameters: Any) -> None:
            name, sizes = self._kernels[function]
            read = (ctypes.string_at(parameters[n], size) for n, size in enumerate(sizes))
            bits = tuple(int.from_bytes(value, "little") for value in read)
            launches.append(Launched(name, function, tuple(grid[:3]), bits))

        hook = ctypes.c_void_p.in_dll(self._library, "on_launch")
        hook.value = ctypes.cast(record, ctypes.c_void_p).value
        try:
            yield launches
        finally:
            hook.value = None

    def _note_kernel(self, _: int, function: int, name: str, files: Any, *__: Any) -> None:
        header = Path(files[f"{name}.ptx"]).read_text().partition(".entry")[2].partition(")")[0]
        sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", header)]
        self._kernels[function] = name, sizes


def _build(folder: Path) -> str:
    """Every function of Triton's cuda.h succeeds, and those of mock_driver.c also answer."""
    include = Path(triton.__file__).parent / "backends/nvidia/include"
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", (include / "cuda.h").read_text())))
    stubs, library = folder / "stubs.c", folder / "libcuda.so.1"
    stubs.write_text("".join(f"__attribute__((weak)) int {n}() {{ return 0; }}\n" for n in names))
    sources = Path(__file__).with_suffix(".c"), stubs
    flags = "-shared", "-fPIC", f"-I{include}", f"-Wl,-soname,{library.name}"
    subprocess.run([os.environ.get("CC", "cc"), *flags, *sources, "-o", library], check=True)
    return str(library)
