"""The report of `fasterattn check --function`."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from fasterattn.cli import _user_code
from fasterattn.cli._arguments import use_device
from fasterattn.cli._progress import with_progress
from fasterattn.testing._cases import CASES
from fasterattn.testing._function import run_case

_STATUSES = ("ok", "mismatch", "crash", "unsupported")
_MOST_NAMED = 8  # more cases would bury their reason, and the table shows them


def report(target: str, device_name: str, dtypes: Sequence[str]) -> dict[str, Any]:
    device = use_device(device_name)
    with _user_code.printing_to_stderr(), _user_code.imported(target) as function:
        outcomes = [
            outcome
            for dtype in with_progress([*dict.fromkeys(dtypes)], str)
            for name in CASES
            for outcome in run_case(function, name, getattr(torch, dtype), device)
        ]
    has_run = any(outcome.status == "ok" for outcome in outcomes)
    return {
        "function": target,
        "device": str(device),
        "passed": has_run and not any(outcome.has_failed for outcome in outcomes),
        "results": [outcome._asdict() for outcome in outcomes],
    }


def show(report: dict[str, Any]) -> None:
    """A row for each case, then the reasons, then the verdict."""
    results = report["results"]
    console = Console(markup=False, highlight=False, emoji=False)  # reasons are the user's text
    console.print(_table(results))
    for line in (
        *_errors(results, "unsupported"),
        *_errors(results, "crash"),
        *_mismatches(results),
    ):
        console.print(line, soft_wrap=True)
    counts = collections.Counter(result["status"] for result in results)
    tally = ", ".join(f"{counts[status]} {status}" for status in _STATUSES)
    verdict = "matches the reference" if report["passed"] else "refuses every case"
    if counts["crash"]:
        console.print("To refuse a case on purpose, raise NotImplementedError.")
        verdict = "CRASHES"
    if counts["mismatch"]:
        verdict = "has a MISMATCH"
    line = f"{report['function']} {verdict} on {report['device']}: {tally}."
    console.print(line, style=None if report["passed"] else "bold red", soft_wrap=True)


def _table(results: list[dict[str, Any]]) -> Table:
    statuses: dict[str, dict[str, list[str]]] = {}
    for result in results:
        by_dtype = statuses.setdefault(result["case"], {})
        by_dtype.setdefault(result["dtype"], []).append(result["status"])
    dtypes = dict.fromkeys(result["dtype"] for result in results)
    table = Table("case", *dtypes, box=box.SIMPLE_HEAD, collapse_padding=True)
    for case, by_dtype in statuses.items():
        table.add_row(case, *(_cell(*calls) for calls in by_dtype.values()))
    return table


def _cell(forward: str, gradients: str) -> str:
    for failure in ("mismatch", "crash"):
        if failure in (forward, gradients):
            return failure.upper()
    if forward == gradients:
        return forward
    return "no backward" if forward == "ok" else "no inference"


def _errors(results: list[dict[str, Any]], status: str) -> list[str]:
    """Each reason once, as one missing argument or dtype refuses many cases."""
    by_reason: dict[str, list[dict[str, Any]]] = {}
    for result in results:
        if result["status"] == status:
            by_reason.setdefault(result["reasons"][0], []).append(result)
    dtypes, lines = {result["dtype"] for result in results}, []
    for reason, refused in by_reason.items():
        cases = [*dict.fromkeys(result["case"] for result in refused)]
        where = "; ".join(cases) if len(cases) <= _MOST_NAMED else f"{len(cases)} cases"
        if len(some := dict.fromkeys(result["dtype"] for result in refused)) < len(dtypes):
            where += f" in {', '.join(some)}"
        lines.append(f"{status.capitalize()} ({where}): {reason}")
    return lines


def _mismatches(results: list[dict[str, Any]]) -> list[str]:
    """Of each case, only the first call that is wrong: the others mostly repeat it."""
    first: dict[str, dict[str, Any]] = {}
    for result in results:
        if result["status"] == "mismatch":
            first.setdefault(result["case"], result)
    return [
        f"Mismatch ({case}, {result['dtype']}, {result['call']}): {reason}"
        for case, result in first.items()
        for reason in result["reasons"]
    ]
