"""Compare our kernels, or your function, with the reference; exit with 1 on a mismatch."""

import argparse
import contextlib
import itertools
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from fasterattn import backends
from fasterattn._bench.environment import environment
from fasterattn._core.extension import extension, using_instruction_set
from fasterattn._core.sparse_mask import SparseMask
from fasterattn._core.strict_json import to_json
from fasterattn.cli import _function_check
from fasterattn.cli._progress import with_progress
from fasterattn.cli.errors import CommandError
from fasterattn.testing import _verify

FORMAT_VERSION = 1
_DTYPES = ("float32", "bfloat16", "float16", "float64")
_GPU = "triton"
# Each takes its own route. Only inference has the kernels round and store a 16-bit output, and
# with no lse a call may take the C++ fast route.
_CALLS: dict[str, dict[str, Any]] = {
    "inference": {"gradients": False, "return_lse": False},
    "training": {"gradients": True, "return_lse": False},
    "training with lse": {"gradients": True, "return_lse": True},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    jobs = [(name, dtype) for name in names for dtype in _DTYPES]
    if _GPU in str(environment()["backends"]):
        if obstacle := backends.gpu_obstacle(torch.cuda.current_device()):
            print(
                f"The GPU is not checked: the default uses no kernel of ours on {obstacle}.",
                file=sys.stderr,
            )
        else:
            jobs += [(_GPU, dtype) for dtype in _DTYPES if dtype != "float64"]
    with contextlib.redirect_stdout(sys.stderr):  # standard output holds the report alone
        results = [_check(*job) for job in with_progress(jobs, " ".join)]
    passed = not any(result["mismatches"] for result in results)
    if arguments.json:
        report = {"environment": environment(), "passed": passed, "results": results}
        print(to_json({"format_version": FORMAT_VERSION, **report}, indent=2))
    else:
        _print(results, passed)
    return 0 if passed else 1


def _run_on_function(arguments: argparse.Namespace) -> int:
    device = "cpu" if arguments.device is None else arguments.device
    report = _function_check.report(arguments.function, device, arguments.dtype or _DTYPES)
    if arguments.json:
        header = {"format_version": FORMAT_VERSION, "environment": environment()}
        print(to_json(header | report, indent=2))
    else:
        _function_check.show(report)
    return 0 if report["passed"] else 1


def _check(kernels: str, dtype: str) -> dict[str, Any]:
    on_gpu = kernels == _GPU
    mismatches, count = [], 0
    torch.manual_seed(0)
    with contextlib.nullcontext() if on_gpu else using_instruction_set(kernels):
        problems = _problems(getattr(torch, dtype), "cuda" if on_gpu else "cpu")
        for (name, given), call in itertools.product(problems, _CALLS):
            for found in _verify.compare(
                **given, **_CALLS[call], backend=_GPU if on_gpu else "cpu"
            ):
                count += 1
                if not found.passes:
                    mismatches.append(
                        f"{name}, {call}: {found.name} is off by {found.error:.2e}; "
                        f"{found.allowed:.2e} is allowed"
                    )
    return {"kernels": kernels, "dtype": dtype, "comparisons": count, "mismatches": mismatches}


def _problems(dtype: torch.dtype, device: str) -> Iterator[tuple[str, dict[str, Any]]]:
    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape).to(device, dtype)

    square = {
        "query": draw(1, 4, 150, 40),
        "key": draw(1, 2, 150, 40),
        "value": draw(1, 2, 150, 24),
    }
    decode = {"query": draw(1, 4, 1, 64), "key": draw(1, 2, 700, 64), "value": draw(1, 2, 700, 64)}
    starts = torch.tensor([0, 3, 3, 150], device=device)
    variants: dict[str, dict[str, Any]] = {
        "plain": square,
        "causal with dropout": square | {"causal": True, "dropout_p": 0.1},
        "mask and sinks": square | {"mask": draw(150, 150) > 0, "sinks": draw(4)},
        "bias and softcap": square
        | {"bias": draw(4, 150, 150).masked_fill(draw(150) > 1, -math.inf), "softcap": 5.0},
        "window and ALiBi": square | {"window": (70, 5), "alibi_slopes": draw(4).abs() / 8},
        "sparse mask": square | {"mask": SparseMask.longformer(150, 9, [0]).to(device)},
        "packed": square | {"cu_seqlens": (starts, starts), "causal": True},
        "indices": square | {"indices": draw(2, 150, 50).argsort()[..., :9], "index_block_size": 3},
        "mask of -1e4": square | {"bias": draw(150, 1).fill_(-1e4).expand(-1, 150).triu(1)},
        "decode": decode,
        "long": decode | {"query": draw(1, 4, 20, 64)},  # as the top-k screen needs
        "equal head sizes": square | {"value": draw(1, 2, 150, 40)},  # as the fast path needs
    }
    for name, given in variants.items():
        yield name, given
        yield f"{name}, top-k", given | {"top_k": 12}


def _print(results: list[dict[str, Any]], passed: bool) -> None:
    table = Table("kernels", "dtype", "comparisons", "result", box=box.SIMPLE_HEAD)
    for result in results:
        outcome = "\n".join(result["mismatches"]) or "ok"
        table.add_row(result["kernels"], result["dtype"], str(result["comparisons"]), outcome)
    console = Console()
    console.print(table)
    console.print("All kernels match the reference." if passed else "[bold red]MISMATCH")
