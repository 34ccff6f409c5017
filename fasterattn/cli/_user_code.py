"""Imports a function that the user names, and keeps what it prints out of a report."""

import contextlib
import ctypes
import importlib
import operator
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from fasterattn._bench.errors import CommandError, blaming

_STDOUT, _STDERR = 1, 2


@contextlib.contextmanager
def imported(target: str) -> Iterator[Callable[..., Any]]:
    """The function at `MODULE:NAME`."""
    module_name, _, name = target.partition(":")
    is_path = module_name.endswith(".py") and os.path.isfile(module_name)
    if is_path or os.sep in module_name or not module_name or not name or ":" in name:
        raise CommandError(
            f"--function must be MODULE:NAME, such as kernels.flash:attention for a function in "
            f"kernels/flash.py, got {target!r}"
        )
    with searching_here():
        yield _function(module_name, name)


@contextlib.contextmanager
def searching_here() -> Iterator[None]:
    """The current folder comes first, as under `python -m`. Calls need it too: they may import."""
    folder, search_path = os.getcwd(), sys.path  # noqa: TID251
    search_path.insert(0, folder)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # the user's code may have removed it
            search_path.remove(folder)


def _function(module_name: str, name: str) -> Callable[..., Any]:
    importlib.invalidate_caches()
    try:
        with blaming(f"--function: cannot import {module_name}"):
            module = importlib.import_module(module_name)
    except SystemExit as error:  # whose status would pass for the verdict
        raise CommandError(f"--function: {module_name} exits when it is imported") from error
    with blaming(f"--function: cannot find {name} in {module_name}"):
        function = operator.attrgetter(name)(module)
    if not callable(function):
        kind = type(function).__name__
        raise CommandError(f"--function: {module_name}:{name} is {kind}, expected a function")
    return function


@contextlib.contextmanager
def printing_to_stderr() -> Iterator[None]:
    """For `print`, and for C code and child processes such as a compiler."""
    _flush()
    saved = os.dup(_STDOUT)
    try:
        os.dup2(_STDERR, _STDOUT)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _flush()
        os.dup2(saved, _STDOUT)
        os.close(saved)


def _flush() -> None:
    if sys.__stdout__ is not None:
        sys.__stdout__.flush()
    if os.name == "posix":
        ctypes.CDLL(None).fflush(None)
