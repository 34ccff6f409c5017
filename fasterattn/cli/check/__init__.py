"""Compare our kernels, or your function, with the reference; exit with 1 on a mismatch."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from fasterattn import backends
from fasterattn._bench.errors import CommandError
from fasterattn._bench.harness.environment import environment
from fasterattn._core.extension import extension, using_instruction_set
from fasterattn._core.strict_json import to_json
from fasterattn.cli._progress import with_progress
from fasterattn.cli.check import cases, function
from fasterattn.testing import _rule, _verify

FORMAT_VERSION = 1
_DTYPES = ("float32", "bfloat16", "float16", "float64")
_GPU = "triton"
_GPU_DEVICE = "cuda"


class Job(NamedTuple):
    """One step of the progress."""

    kernels: str
    dtype: str
    problem: str | None = None  # None is all of them, as it is for the next
    call: str | None = None

    def __str__(self) -> str:
        return " ".join(filter(None, self))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--full", action="store_true", help="on a GPU, run every case and not a short set"
    )
    parser.add_argument(
        "--function",
        metavar="MODULE:NAME",
        help="check this function, which has the signature of torch's SDPA, and not our kernels",
    )
    parser.add_argument("--device", help="with --function: cpu (the default), cuda or cuda:N")
    parser.add_argument(
        "--dtype", nargs="+", choices=_DTYPES, help="with --function: only these dtypes"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(arguments: argparse.Namespace) -> int:
    if arguments.function is not None:
        return _run_on_function(arguments)
    if arguments.device is not None or arguments.dtype is not None:
        raise CommandError("--device and --dtype need --function: our kernels are checked on all")
    forced = os.environ.get("FASTERATTN_ISA")
    names = [extension.instruction_set()] if forced else extension.instruction_sets()
    jobs = [Job(name, dtype) for name in names for dtype in _DTYPES]
    if _has_gpu_to_check():
        jobs += _gpu_jobs(arguments.full)
    with contextlib.redirect_stdout(sys.stderr):  # standard output holds the report alone
        results = _by_kernels_and_dtype([_check(*job) for job in with_progress(jobs, str)])
    passed = not any(result["mismatches"] for result in results)
    if arguments.json:
        report = {"environment": environment(), "passed": passed, "results": results}
        print(to_json({"format_version": FORMAT_VERSION, **report}, indent=2))
    else:
        _print(results, passed)
    return 0 if passed else 1


def _has_gpu_to_check() -> bool:
    if _GPU not in str(environment()["backends"]):
        return False
    if obstacle := backends.gpu_obstacle(torch.cuda.current_device()):
        message = f"The GPU is not checked: the default uses no kernel of ours on {obstacle}."
        print(message, file=sys.stderr)
    return not obstacle


def _gpu_jobs(full: bool) -> list[Job]:
    """Small ones, since each waits for the compiler."""
    if not full:
        print("The GPU gets a short set of cases; --full runs them all.", file=sys.stderr)
        return [Job(_GPU, *case) for case in cases.SHORT_SET]
    names = [*cases.problems(torch.float32, "cpu"), cases.STEP]
    return [Job(_GPU, dtype, name) for dtype in _DTYPES if dtype != "float64" for name in names]


def _run_on_function(arguments: argparse.Namespace) -> int:
    if arguments.full:
        raise CommandError("--full is for our own kernels: --function always runs every case")
    device = "cpu" if arguments.device is None else arguments.device
    report = function.report(arguments.function, device, arguments.dtype or _DTYPES)
    if arguments.json:
        header = {"format_version": FORMAT_VERSION, "environment": environment()}
        print(to_json(header | report, indent=2))
    else:
        function.show(report)
    return 0 if report["passed"] else 1


def _check(
    kernels: str, dtype: str, problem: str | None = None, call: str | None = None
) -> dict[str, Any]:
    found = list(_deviations(kernels, getattr(torch, dtype), problem, call))
    mismatches = [
        f"{case}: {each.name} is off by {each.error:.2e}; {each.allowed:.2e} is allowed"
        for case, each in found
        if not each.passes
    ]
    return {"kernels": kernels, "dtype": dtype, "comparisons": len(found), "mismatches": mismatches}


def _deviations(
    kernels: str, dtype: torch.dtype, only_problem: str | None, only_call: str | None
) -> Iterator[tuple[str, _rule.Deviation]]:
    if only_problem == cases.STEP:
        yield from ((only_problem, x) for x in cases.step_deviations(dtype, _GPU_DEVICE))
        return
    on_gpu = kernels == _GPU
    problems = cases.problems(dtype, _GPU_DEVICE if on_gpu else "cpu")
    with contextlib.nullcontext() if on_gpu else using_instruction_set(kernels):
        for name in [only_problem] if only_problem else problems:
            for call in [only_call] if only_call else cases.calls_of(problems[name]):
                given = problems[name] | cases.CALLS[call]
                for found in _verify.compare(**given, backend=_GPU if on_gpu else "cpu"):
                    yield f"{name}, {call}", found
        if not on_gpu:
            yield from cases.rounding_deviations(dtype)


def _by_kernels_and_dtype(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    merged: dict[tuple[str, str], dict[str, Any]] = {}
    for result in results:
        first = merged.setdefault((result["kernels"], result["dtype"]), result)
        if first is not result:
            first["comparisons"] += result["comparisons"]
            first["mismatches"] += result["mismatches"]
    return list(merged.values())


def _print(results: list[dict[str, Any]], passed: bool) -> None:
    table = Table("kernels", "dtype", "comparisons", "result", box=box.SIMPLE_HEAD)
    for result in results:
        outcome = "\n".join(result["mismatches"]) or "ok"
        table.add_row(result["kernels"], result["dtype"], str(result["comparisons"]), outcome)
    console = Console()
    console.print(table)
    console.print("All kernels match the reference." if passed else "[bold red]MISMATCH")
