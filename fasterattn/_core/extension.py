"""Loads the C++ extension, and chooses its instruction set."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from fasterattn._core.problem import (
    Problem,  # imports torch first, whose OpenMP runtime is then shared
)

_REMEDY = (
    "Rebuild it for this Python with `pip install --force-reinstall --no-deps .` in fasterattn's "
    "source folder, or `make build` in a development checkout; both need a C++17 compiler."
)


def _refuse(message: str) -> NoReturn:
    """Python imports the package before the command starts, so its `main` cannot catch this."""
    # The script, or the module after -m. An embedded Python may have neither.
    program, *_ = sys.orig_argv[-len(sys.argv) :] or [""]
    if Path(program).name.removeprefix("-m") == "fasterattn":
        print(f"fasterattn: {message}", file=sys.stderr)
        raise SystemExit(2)
    raise ImportError(message)


if TYPE_CHECKING:
    from fasterattn import _C as extension
else:
    try:
        extension = importlib.import_module("fasterattn._C")
    except ImportError as error:
        _refuse(f"fasterattn's C++ extension is missing or cannot be loaded ({error}). {_REMEDY}")

if getattr(extension, "FIELDS", None) != list(Problem._fields):
    _refuse(f"fasterattn's C++ extension was built from other sources. {_REMEDY}")

if _forced := os.environ.get("FASTERATTN_ISA"):
    if _forced not in extension.instruction_sets():
        _refuse(
            f"FASTERATTN_ISA is {_forced!r}, expected one that this machine runs: "
            f"{', '.join(extension.instruction_sets())}"
        )
    extension.set_instruction_set(_forced)


@contextlib.contextmanager
def using_instruction_set(name: str) -> Iterator[None]:
    """Process-wide. A backward pass must run on the instruction set of its forward pass."""
    previous = extension.instruction_set()
    extension.set_instruction_set(name)
    try:
        yield
    finally:
        extension.set_instruction_set(previous)
