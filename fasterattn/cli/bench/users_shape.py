"""The case that `fasterattn bench --shape` and its flags describe."""

import argparse
import contextlib
import os
import re

import torch

from fasterattn._bench.cases.user import UserProblem
from fasterattn._bench.errors import CommandError
from fasterattn._bench.harness.case import Case
from fasterattn._core.settings import PRECISIONS
from fasterattn.cli import _user_code
from fasterattn.cli._arguments import positive_count

FLAGS = (
    "keys", "key_heads", "dtype", "causal", "window", "padding", "bias", "top_k", "precision",
    "backward", "function",
)  # fmt: skip
_DTYPES = ("float32", "bfloat16", "float16", "float64")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # fmt: off
    add = parser.add_argument_group("with --shape").add_argument
    add("--keys", type=positive_count, metavar="S", help="(default: L)")
    add("--key-heads", type=positive_count, metavar="N", help="(default: H)")
    add("--dtype", choices=_DTYPES, help="(default: float32, or bfloat16 on a GPU)")
    add("--causal", action="store_true", default=None,
        help="with --keys, the queries are the last L tokens")
    add("--window", type=_window, metavar="N|LEFT,RIGHT",
        help="each query sees its latest N keys, its own included; or so many on each side")
    add("--padding", type=_fraction, metavar="FRACTION",
        help="hide this share of the keys, at the ends of sequences of unequal length")
    add("--bias", action="store_true", default=None, help="add a fixed bias [H, L, S]")
    add("--top-k", type=positive_count, metavar="K")
    add("--precision", choices=PRECISIONS, help="(default: highest)")
    add("--backward", action="store_true", default=None, help="time forward and backward together")
    add("--function", metavar="MODULE:NAME",
        help="also check and time this function, which has the signature of torch's SDPA")
    # fmt: on


def to_case(arguments: argparse.Namespace, on_gpu: bool) -> Case:
    problem = _problem(arguments, on_gpu)
    if arguments.function is None:
        return problem.to_case(on_gpu, None, None)
    if problem.top_k:
        raise CommandError("--function cannot be given --top-k: SDPA's signature has no k")
    with _user_code.printing_to_stderr(), _user_code.imported(arguments.function) as function:
        return problem.to_case(on_gpu, arguments.function, function)


def _problem(arguments: argparse.Namespace, on_gpu: bool) -> UserProblem:
    _, heads, queries, _ = arguments.shape
    dtype = getattr(torch, arguments.dtype or ("bfloat16" if on_gpu else "float32"))
    keys, window = arguments.keys or queries, arguments.window
    window = window and (min(window[0], keys), min(window[1], keys))
    problem = UserProblem(
        arguments.shape, keys, arguments.key_heads or heads, dtype, bool(arguments.causal),
        window, arguments.padding or 0, bool(arguments.bias), arguments.top_k,
        arguments.precision or "highest", bool(arguments.backward),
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
    exact_flags = {"--backward": problem.backward, "--top-k": problem.top_k}
    for flag, is_given in (exact_flags | {"--dtype float64": dtype is torch.float64}).items():
        if is_given and problem.precision != "highest":
            raise CommandError(f"--precision does nothing with {flag}, which is never rounded")
    if (needed := problem.needed_bytes) > (memory := _memory_bytes(on_gpu)):
        raise CommandError(
            f"--shape is too large: checking it and its peers needs about {needed >> 30:,} GiB, "
            f"and the device has {memory >> 30:,}"
        )
    return problem


def _memory_bytes(on_gpu: bool) -> int:
    if on_gpu:
        return torch.cuda.mem_get_info()[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def shape(text: str) -> tuple[int, ...]:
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


def _fraction(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a share from 0 to under 1, as in 0.3, got {text!r}")
