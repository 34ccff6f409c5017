"""Time the CPU kernels against torch SDPA, the unfused textbook code and other peers."""

import argparse
import math
import sys
from pathlib import Path

from rich.console import Console

from fasterattn._bench import report
from fasterattn._bench.case import Case, WrongResult
from fasterattn._bench.registry import SUITES
from fasterattn._bench.runner import Trial
from fasterattn._environment import environment
from fasterattn.cli._progress import with_progress
from fasterattn.cli.errors import CommandError

_QUICK_SECONDS, _SECONDS = 0.5, 4.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    suites = parser.add_mutually_exclusive_group()
    suites.add_argument(
        "--quick", action="store_true", help="a few cases, in under a minute, with no download"
    )
    suites.add_argument(
        "--suite", action="append", choices=[name for name in SUITES if name != "quick"],
        help="may be repeated; models downloads some (default: core)",
    )  # fmt: skip
    parser.add_argument("--only", metavar="TEXT", help="only the cases whose name contains this")
    parser.add_argument(
        "--seconds", type=float, help=f"time to spend on each case (default: {_SECONDS})"
    )
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE",
        help="print JSON in place of the table, or also write it to a new FILE",
    )  # fmt: skip


def run(arguments: argparse.Namespace) -> int:
    cases = _chosen_cases(arguments)
    default_seconds = _QUICK_SECONDS if arguments.quick else _SECONDS
    seconds = default_seconds if arguments.seconds is None else arguments.seconds
    if not 0 <= seconds < math.inf:
        raise CommandError(f"--seconds must be 0 or more, got {seconds}")
    path = None if arguments.json in (None, "-") else _claim(Path(arguments.json))

    results, failures = [], 0
    try:
        for case in with_progress(cases, lambda case: case.name):
            try:
                results += Trial(case).run(seconds)
            except (WrongResult, ImportError, OSError) as error:
                # A wrong result, a missing package or a failed download: keep the other cases.
                reason = str(error).partition("\n")[0]
                print(f"{case.name} was not timed: {reason}", file=sys.stderr)
                failures += 1
    finally:
        if path is not None:
            path.write_text(report.to_json(results))
    if arguments.json == "-":
        print(report.to_json(results), end="")
    else:
        title = "{processor}, {instruction set}, {threads} threads, torch {torch}"
        Console(highlight=False).print(title.format_map(environment()), report.to_table(results))
    return 1 if failures else 0


def _chosen_cases(arguments: argparse.Namespace) -> list[Case]:
    suites = ["quick"] if arguments.quick else dict.fromkeys(arguments.suite or ["core"])
    cases = [case for suite in suites for case in SUITES[suite]]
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
