"""Measures the cases of `fasterattn bench`: here, or in a process whose MKL is at its best."""

import argparse
import contextlib
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor

import torch

from fasterattn._bench.errors import CommandError
from fasterattn._bench.harness import mkl
from fasterattn._bench.harness.baseline import Baseline
from fasterattn._bench.harness.case import Case, WrongResult
from fasterattn._bench.harness.report import Result
from fasterattn._bench.harness.runner import Trial
from fasterattn._bench.harness.timers import CPU, Timer
from fasterattn._core.messages import first_line
from fasterattn.cli import _user_code
from fasterattn.cli.bench import choosing

# Gives None, and the reason on standard error, if the case fails. The other cases go on.
Measure = Callable[[Case], list[Result] | None]

_QUICK_SECONDS, _SECONDS = 0.5, 4.0
# A wrong result, a missing package or model, and a full GPU need no traceback.
_EXPLAINED = WrongResult, ImportError, CommandError, OSError, torch.OutOfMemoryError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seconds", type=float,
        help=f"time to spend on each case (default: {_SECONDS}, or {_QUICK_SECONDS} with --quick "
        "or on a GPU; slow cases get more with --json or --baseline)",
    )  # fmt: skip


@contextlib.contextmanager
def measuring(
    cases: list[Case], timer: Timer, arguments: argparse.Namespace, baseline: Baseline | None
) -> Iterator[Measure]:
    """`cases` are those that `arguments` and `baseline` choose."""
    if not 0 <= (arguments.seconds or 0) < math.inf:
        raise CommandError(f"--seconds must be 0 or more, got {arguments.seconds}")
    held_back = timer is CPU and mkl.state() == mkl.HELD_BACK
    with contextlib.ExitStack() as stack:
        worker = None
        if held_back and any(case.best_mkl for case in cases):
            try:
                worker = stack.enter_context(mkl.process_at_its_best())
            except OSError as error:
                raise CommandError(f"torch's MKL cannot be had at its best: {error}") from None

        def measure(case: Case) -> list[Result] | None:
            if worker is None or not case.best_mkl:
                return _measure(case, timer, arguments)
            try:
                index = cases.index(case)
                return worker.submit(_measure_chosen, arguments, baseline, index).result()
            except BrokenExecutor:
                print(f"{case.name} was not timed: the process for MKL died", file=sys.stderr)
                return None

        yield measure


def _measure_chosen(
    arguments: argparse.Namespace, baseline: Baseline | None, index: int
) -> list[Result] | None:
    """A case holds closures, so another process has to choose it again."""
    return _measure(choosing.chosen(arguments, False, baseline)[index], CPU, arguments)


def _measure(case: Case, timer: Timer, arguments: argparse.Namespace) -> list[Result] | None:
    if timer.backend == "triton" and case.dtype is torch.float64:
        print(f"{case.name} is left out: Triton has no float64 kernel", file=sys.stderr)
        return []
    seconds, steady = arguments.seconds, False
    if seconds is None:
        seconds = _SECONDS if timer is CPU and not arguments.quick else _QUICK_SECONDS
        steady = timer is CPU and bool(arguments.json or arguments.baseline)
    try:
        # Standard output holds the report alone.
        with (
            _user_code.printing_to_stderr(),
            _user_code.searching_here() if arguments.function else contextlib.nullcontext(),
        ):
            return Trial(case, timer, steady).run(seconds)
    except Exception as error:
        if not isinstance(error, _EXPLAINED):
            traceback.print_exc()
        print(f"{case.name} was not timed: {first_line(error)}", file=sys.stderr)
        return None
