"""torch's MKL keeps its fastest code for Intel processors, which flatters us on AMD's.

MKL asks who made the processor once, so only a new process can be given another answer.
"""

import contextlib
import ctypes
import multiprocessing
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

import torch

from fasterattn._bench.harness import processor
from fasterattn._core.messages import first_line

HELD_BACK, AT_ITS_BEST = "held back", "at its best"


def state() -> str | None:
    """In this process. None if torch has no MKL."""
    if not torch.backends.mkl.is_available():
        return None
    if not processor.is_amd():
        return AT_ITS_BEST
    takes_it_for_intel = getattr(ctypes.CDLL(None), "mkl_serv_intel_cpu_true", bool)
    return AT_ITS_BEST if takes_it_for_intel() else HELD_BACK


@contextlib.contextmanager
def process_at_its_best() -> Iterator[Executor]:
    """One worker, with this process's thread count. Raises OSError if it cannot be had."""
    with tempfile.TemporaryDirectory() as folder:
        library = _compile(Path(folder))
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(
            1, context, torch.set_num_threads, (torch.get_num_threads(),)
        ) as worker:
            with _preloading(library):
                reached = worker.submit(state)  # which starts the worker
            if reached.exception() or reached.result() != AT_ITS_BEST:
                raise OSError(f"no process could be started with {library.name} preloaded")
            yield worker


def _compile(folder: Path) -> Path:
    compiler, library = os.environ.get("CXX", "c++"), folder / "mkl_vendor.so"
    source = Path(__file__).with_name("mkl_vendor.cpp")
    try:
        command = [*shlex.split(compiler), "-shared", "-fPIC", str(source), "-o", str(library)]
        subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise OSError(
            f"it needs a C++ compiler, and {compiler} failed: {first_line(error)}"
        ) from None
    return library


@contextlib.contextmanager
def _preloading(library: Path) -> Iterator[None]:
    before = os.environ.get("LD_PRELOAD")
    os.environ["LD_PRELOAD"] = f"{library}:{before}" if before else str(library)
    try:
        yield
    finally:
        del os.environ["LD_PRELOAD"]
        if before is not None:
            os.environ["LD_PRELOAD"] = before
