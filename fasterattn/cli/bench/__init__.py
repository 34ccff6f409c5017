"""Time the CPU or GPU kernels against torch SDPA, the unfused textbook code and other peers."""

import argparse
import functools
import sys
from pathlib import Path

from rich.console import Console

from fasterattn._bench.errors import CommandError
from fasterattn._bench.harness import report
from fasterattn._bench.harness.baseline import JUDGED, SLOWER, Baseline, Change, to_table
from fasterattn._bench.harness.environment import environment
from fasterattn._bench.harness.timers import timer_for
from fasterattn.cli._arguments import use_device
from fasterattn.cli._progress import with_progress
from fasterattn.cli.bench import choosing, measuring, notes

_CPU_TITLE = "{processor}, {instruction set}, {threads} threads, torch {torch}"
_GPU_TITLE = "{gpu}, torch {torch}, Triton {triton}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choosing.add_arguments(parser)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    measuring.add_arguments(parser)
    parser.add_argument(
        "--baseline", metavar="FILE",
        help="compare with an earlier --json FILE, by default on its cases; exit 1 on a regression",
    )  # fmt: skip
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE",
        help="print JSON in place of the table, or also write it to a new FILE",
    )  # fmt: skip


def run(arguments: argparse.Namespace) -> int:
    timer = timer_for(use_device(arguments.device))
    on_gpu = timer.backend == "triton"
    baseline = None if arguments.baseline is None else _read_baseline(arguments.baseline)
    cases = choosing.chosen(arguments, on_gpu, baseline)
    results: list[report.Result] = []
    changes: list[Change] = []
    failures = 0

    def as_json() -> str:
        compared = {"changes": [change._asdict() for change in changes]} if baseline else {}
        return report.to_json(
            results, None, notes=notes.on_run(cases, results, baseline), **compared
        )

    with measuring.measuring(cases, timer, arguments, baseline) as measure:
        path = None if arguments.json in (None, "-") else _claim(Path(arguments.json))
        try:
            for case in with_progress(cases, lambda case: case.name):
                once = functools.partial(measure, case)
                found, change = baseline.settle(once) if baseline else (once(), None)
                changes += [change] if change else []
                failures += found is None
                results += found or []
                if path is not None:
                    path.write_text(as_json())  # now, in case the run is killed
        finally:
            if path is not None:
                path.write_text(as_json())
            if arguments.json == "-":
                print(as_json(), end="")
            else:
                _print(results, changes, notes.on_run(cases, results, baseline), on_gpu)
    is_judged = any(change.verdict in JUDGED for change in changes)
    regressed = bool(changes) and (is_judged or not failures) and _regressed(changes)
    return 1 if failures or regressed else 0


def _read_baseline(name: str) -> Baseline:
    try:
        return Baseline(name)
    except OSError as error:
        raise CommandError(f"--baseline {name} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise CommandError(f"--baseline {error}") from None


def _print(
    results: list[report.Result], changes: list[Change], remarks: list[str], on_gpu: bool
) -> None:
    console = Console(highlight=False, markup=False)
    title = (_GPU_TITLE if on_gpu else _CPU_TITLE).format_map(environment())
    console.print(title, report.to_table(results))
    if changes:
        console.print(to_table(changes))
    for remark in remarks:
        console.print(remark, soft_wrap=True)


def _regressed(changes: list[Change]) -> bool:
    """Says so on standard error. A run that could not have failed does not pass."""
    judged = [change for change in changes if change.verdict in JUDGED]
    unjudged = [change for change in changes if change.verdict not in JUDGED]
    reasons = "; ".join(
        dict.fromkeys(x.verdict + (f" ({x.reason})" if x.reason else "") for x in unjudged)
    )
    if not judged:
        raise CommandError(f"--baseline: no case could be judged: {reasons}")
    slower = [change.case for change in judged if change.verdict == SLOWER]
    outcome = f"Regression in {'; '.join(slower)}" if slower else "No regression"
    print(f"{outcome}. Cases judged: {len(judged)} of {len(changes)}.", file=sys.stderr)
    if unjudged:
        print(f"The others: {reasons}.", file=sys.stderr)
    return bool(slower)


def _claim(path: Path) -> Path:
    """Creates the file now, so that a bad path costs no run and earlier results are never lost."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise CommandError(f"--json {path} already exists; name a new file, or remove it") from None
    except OSError as error:
        raise CommandError(f"--json {path} cannot be written: {error.strerror}") from None
    return path
