"""Which cases `fasterattn bench` runs: suites, the user's own shape, or those of a baseline."""

import argparse
import dataclasses
import os
import re

import torch

from fasterattn._bench.baseline import Baseline
from fasterattn._bench.calls import CallCase
from fasterattn._bench.case import Case
from fasterattn._bench.registry import SUITES
from fasterattn._bench.user_case import UserProblem
from fasterattn.cli._arguments import positive_count
from fasterattn.cli.errors import CommandError

_DTYPES = ("float32", "bfloat16", "float16", "float64")
_SHAPE_FLAGS = ("keys", "key_heads", "dtype", "causal", "window", "top_k", "backward")
# The check makes float64 copies of the operands, and each contender has an output and gradients.
_MEMORY_OVER_OPERANDS = 16
_BYTES_PER_MASKED_PAIR = 8  # SDPA's mask, as bools and as numbers, and the optional peers'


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
        "--shape", type=_shape, metavar="B,H,L,E",
        help="your own problem: batch, heads, queries and head size",
    )  # fmt: skip
    parser.add_argument(
        "--only", metavar="TEXT", help="only the cases with this name, or with this in their name"
    )
    parser.add_argument(
        "--best-mkl", action="store_true",
        help="on AMD, give torch's MKL the code that it keeps for Intel; needs a C++ compiler",
    )  # fmt: skip
    shape = parser.add_argument_group("with --shape")
    shape.add_argument("--keys", type=positive_count, metavar="S", help="(default: L)")
    shape.add_argument("--key-heads", type=positive_count, metavar="N", help="(default: H)")
    shape.add_argument("--dtype", choices=_DTYPES, help="(default: float32, or bfloat16 on a GPU)")
    shape.add_argument(
        "--causal", action="store_true", help="with --keys, the queries are the last L tokens"
    )
    shape.add_argument(
        "--window", type=_window, metavar="N|LEFT,RIGHT",
        help="each query sees its latest N keys, its own included; or so many on each side",
    )  # fmt: skip
    shape.add_argument("--top-k", type=positive_count, metavar="K")
    shape.add_argument("--backward", action="store_true", help="time forward and backward together")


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
        return [_user_problem(arguments, on_gpu).to_case(on_gpu)]
    if given := [name for name in _SHAPE_FLAGS if getattr(arguments, name)]:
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


def _user_problem(arguments: argparse.Namespace, on_gpu: bool) -> UserProblem:
    _, heads, queries, _ = arguments.shape
    dtype = getattr(torch, arguments.dtype or ("bfloat16" if on_gpu else "float32"))
    keys, window = arguments.keys or queries, arguments.window
    window = window and (min(window[0], keys), min(window[1], keys))
    problem = UserProblem(
        arguments.shape, keys, arguments.key_heads or heads, dtype, arguments.causal,
        window, arguments.top_k, arguments.backward,
    )  # fmt: skip
    if heads % problem.key_heads:
        raise CommandError(f"--key-heads {problem.key_heads} does not divide the {heads} heads")
    if problem.is_positional and keys < queries:
        raise CommandError(
            f"--keys {keys} is fewer than the {queries} queries, and with --causal or --window "
            "each query has a key of its own"
        )
    if on_gpu and dtype is torch.float64:
        raise CommandError("--dtype float64 has no kernel on a GPU")
    masked_pairs = queries * keys if window or (problem.causal and keys != queries) else 0
    needed = _MEMORY_OVER_OPERANDS * problem.operand_bytes + _BYTES_PER_MASKED_PAIR * masked_pairs
    if needed > (memory := _memory_bytes(on_gpu)):
        raise CommandError(
            f"--shape is too large: checking it and its peers needs about {needed >> 30:,} GiB, "
            f"and the device has {memory >> 30:,}"
        )
    return problem


def _memory_bytes(on_gpu: bool) -> int:
    if on_gpu:
        return torch.cuda.mem_get_info()[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _shape(text: str) -> tuple[int, ...]:
    """Also as Python prints a shape, and as a case's name has it."""
    sizes = re.split(r"[,x]", text.strip().strip("[]()"))
    if len(sizes) != 4:
        raise argparse.ArgumentTypeError(f"expected four sizes B,H,L,E, got {text!r}")
    return tuple(map(positive_count, sizes))


def _window(text: str) -> tuple[int, int]:
    if found := re.fullmatch(r"\s*([0-9]+)\s*,\s*([0-9]+)\s*", text):
        return int(found[1]), int(found[2])
    if "," in text:
        raise argparse.ArgumentTypeError(f"expected N, or LEFT,RIGHT of 0 or more, got {text!r}")
    return positive_count(text) - 1, 0
