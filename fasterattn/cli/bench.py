"""Time the CPU or GPU kernels against torch SDPA, the unfused textbook code and other peers."""

import argparse
import contextlib
import math
import sys
import traceback
from pathlib import Path

import torch
from rich.console import Console

from fasterattn._bench import report
from fasterattn._bench.case import Case, WrongResult
from fasterattn._bench.environment import environment
from fasterattn._bench.registry import SUITES
from fasterattn._bench.runner import Trial
from fasterattn._bench.timers import Timer, timer_for
from fasterattn._core.messages import first_line
from fasterattn.cli._arguments import use_device
from fasterattn.cli._progress import with_progress
from fasterattn.cli.errors import CommandError

_QUICK_SECONDS, _SECONDS = 0.5, 4.0
_CPU_TITLE = "{processor}, {instruction set}, {threads} threads, torch {torch}"
_GPU_TITLE = "{gpu}, torch {torch}, Triton {triton}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    suites = parser.add_mutually_exclusive_group()
    suites.add_argument(
        "--quick", action="store_true", help="a few cases, in under a minute, with no download"
    )
    suites.add_argument(
        "--suite", action="append", choices=[name for name in SUITES if name != "quick"],
        help="may be repeated; models downloads some (default: core, or gpu-core on a GPU)",
    )  # fmt: skip
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    parser.add_argument("--only", metavar="TEXT", help="only the cases whose name contains this")
    parser.add_argument(
        "--seconds", type=float,
        help=f"time to spend on each case (default: {_SECONDS}, or {_QUICK_SECONDS} on a GPU)",
    )  # fmt: skip
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE",
        help="print JSON in place of the table, or also write it to a new FILE",
    )  # fmt: skip


def run(arguments: argparse.Namespace) -> int:
    timer = timer_for(use_device(arguments.device))
    on_gpu = timer.backend == "triton"
    cases = _chosen_cases(arguments, on_gpu)
    default_seconds = _QUICK_SECONDS if arguments.quick or on_gpu else _SECONDS
    seconds = default_seconds if arguments.seconds is None else arguments.seconds
    if not 0 <= seconds < math.inf:
        raise CommandError(f"--seconds must be 0 or more, got {seconds}")
    path = None if arguments.json in (None, "-") else _claim(Path(arguments.json))

    results: list[report.Result] = []
    failures = 0
    try:
        for case in with_progress(cases, lambda case: case.name):
            found = _measure(case, timer, seconds)
            failures += found is None
            results += found or []
            if path is not None:
                path.write_text(report.to_json(results))  # now, in case the run is killed
    finally:
        if path is not None:
            path.write_text(report.to_json(results))
        if arguments.json == "-":
            print(report.to_json(results), end="")
        else:
            title = (_GPU_TITLE if on_gpu else _CPU_TITLE).format_map(environment())
            Console(highlight=False).print(title, report.to_table(results))
    return 1 if failures else 0


def _measure(case: Case, timer: Timer, seconds: float) -> list[report.Result] | None:
    """None, and the reason on standard error, if the case fails. The other cases go on."""
    if timer.backend == "triton" and case.dtype is torch.float64:
        print(f"{case.name} is left out: Triton has no float64 kernel", file=sys.stderr)
        return []
    try:
        with contextlib.redirect_stdout(sys.stderr):  # standard output holds the report alone
            return Trial(case, timer).run(seconds)
    except Exception as error:
        # A wrong result, a missing package, a failed download and a full GPU explain themselves.
        if not isinstance(error, WrongResult | ImportError | OSError | torch.OutOfMemoryError):
            traceback.print_exc()
        print(f"{case.name} was not timed: {first_line(error)}", file=sys.stderr)
        return None


def _chosen_cases(arguments: argparse.Namespace, on_gpu: bool) -> list[Case]:
    default = "quick" if arguments.quick else "gpu-core" if on_gpu else "core"
    suites = arguments.suite or [default]
    for suite in suites:
        if not on_gpu and any(case.for_gpu for case in SUITES[suite]):
            raise CommandError(f"--suite {suite} is sized for a GPU; add --device cuda")
    cases = list({case.name: case for suite in suites for case in SUITES[suite]}.values())
    chosen = [case for case in cases if (arguments.only or "").lower() in case.name]
    if not chosen:
        names = ", ".join(case.name for case in cases)
        raise CommandError(
            f"--only {arguments.only!r} is in the name of no case; there are: {names}"
        )
    return chosen


def _claim(path: Path) -> Path:
    """Creates the file now, so that a bad path costs no run and earlier results are never lost."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise CommandError(f"--json {path} already exists; name a new file, or remove it") from None
    except OSError as error:
        raise CommandError(f"--json {path} cannot be written: {error.strerror}") from None
    return path
