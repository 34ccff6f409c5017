"""Which cases `fasterattn bench` runs: suites, the user's own shape, or those of a baseline."""

import argparse
import dataclasses
import re

from fasterattn._bench.cases.calls import CallCase
from fasterattn._bench.cases.suites import SUITES
from fasterattn._bench.errors import CommandError
from fasterattn._bench.harness.baseline import Baseline
from fasterattn._bench.harness.case import Case
from fasterattn.cli.bench import users_shape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--quick", action="store_true", help="a few cases, in under a minute, with no download"
    )
    source.add_argument(
        "--suite", action="append", choices=[name for name in SUITES if name != "quick"],
        help="may be repeated; models downloads some (default: core, or gpu-core on a GPU)",
    )  # fmt: skip
    source.add_argument(
        "--shape", type=users_shape.shape, metavar="B,H,L,E",
        help="your own problem: batch, heads, queries and head size",
    )  # fmt: skip
    parser.add_argument(
        "--only", metavar="TEXT", help="only the cases with this name, or with this in their name"
    )
    parser.add_argument(
        "--best-mkl", action="store_true",
        help="on AMD, give torch's MKL the code that it keeps for Intel; needs a C++ compiler",
    )  # fmt: skip
    users_shape.add_arguments(parser)


def chosen(arguments: argparse.Namespace, on_gpu: bool, baseline: Baseline | None) -> list[Case]:
    if on_gpu and arguments.best_mkl:
        raise CommandError("--best-mkl is for the CPU, and the device is a GPU")
    cases = _narrowed(_candidates(arguments, on_gpu, baseline), arguments.only or "")
    if baseline and not any(baseline.contenders(case) for case in cases):
        raise CommandError(
            f"--baseline {baseline.name} has no case of this run, which starts with "
            f"{cases[0].title}; give the flags that made the file"
        )
    return [
        dataclasses.replace(case, best_mkl=True)
        if arguments.best_mkl or (baseline and baseline.had_best_mkl(case))
        else case
        for case in cases
    ]


def _candidates(
    arguments: argparse.Namespace, on_gpu: bool, baseline: Baseline | None
) -> list[Case]:
    if arguments.shape:
        return [users_shape.to_case(arguments, on_gpu)]
    if given := [name for name in users_shape.FLAGS if getattr(arguments, name) is not None]:
        raise CommandError(f"--{given[0].replace('_', '-')} needs --shape B,H,L,E")
    if baseline is None or arguments.quick or arguments.suite:
        return _of_suites(arguments, on_gpu)
    return _of_baseline(baseline, on_gpu)


def _narrowed(cases: list[Case], text: str) -> list[Case]:
    if found := _named(text, cases):
        return found
    elsewhere = [suite for suite in SUITES if suite != "quick" and _named(text, SUITES[suite])]
    advice = (
        f"it is in --suite {' and '.join(elsewhere)}"
        if elsewhere
        else f"there are: {'; '.join(case.title for case in cases)}"
    )
    raise CommandError(f"--only {text!r} is in the name of no case of this run; {advice}")


def _of_suites(arguments: argparse.Namespace, on_gpu: bool) -> list[Case]:
    default = "quick" if arguments.quick else "gpu-core" if on_gpu else "core"
    suites = arguments.suite or [default]
    for suite in suites:
        if not on_gpu and any(case.for_gpu for case in SUITES[suite]):
            raise CommandError(f"--suite {suite} is sized for a GPU; add --device cuda")
    return list({case.name: case for suite in suites for case in SUITES[suite]}.values())


def _of_baseline(baseline: Baseline, on_gpu: bool) -> list[Case]:
    """Each with the peers that it had there."""
    # The quick cases are those of core, with fewer peers.
    every = {case.name: case for name, suite in SUITES.items() if name != "quick" for case in suite}
    cases = []
    for case in every.values():
        if (on_gpu or not case.for_gpu) and (contenders := baseline.contenders(case)):
            if isinstance(case, CallCase):
                case = dataclasses.replace(
                    case, peers=tuple(p for p in case.peers if p in contenders)
                )
            cases.append(case)
    if not cases:
        raise CommandError(
            f"--baseline {baseline.name} has no case of any suite; for a run with --shape, give "
            "the same flags again"
        )
    return cases


def _named(text: str, cases: list[Case]) -> list[Case]:
    """By the name in JSON, or else by the one in the table: the whole of it, or else a part."""
    words = _words(text)
    return (
        [case for case in cases if text.lower() in case.name]
        or [case for case in cases if words in (_words(case.family), _words(case.title))]
        or [case for case in cases if words and words in _words(case.title)]
    )


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.lower()))
