"""Rewrites this GPU's table of tile sizes, saving after every entry.

Each entry climbs from its present value: it moves to a neighbour (one number halved, doubled or
stepped) that is faster and still gives right results, until none is.
"""

import argparse
import dataclasses
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from contenders import ours
from rehearsal import device_for
from workloads import Workload, shape, timed_pass

from fasterattn import _verify

_LENGTH, _CHECKED_LENGTH = 4096, 320
_LEAST_GAIN = 1.02  # less is within the noise of one timing
_DTYPES = {"16-bit": torch.bfloat16, "32-bit": torch.float32}
# The workload on which each row of the table is timed.
_FAMILIES = {
    "forward": "causal",
    "query_grad": "causal",
    "key_grad": "causal",
    "general_forward": "documents",
    "general_query_grad": "documents",
    "general_key_grad": "documents",
    "scores": "top 64",
    "decode": "decode",
}
Entry = list[int]


def neighbours(entry: Entry) -> Iterator[Entry]:
    rows, keys, warps, stages = entry
    for scale in (2, 0.5):
        yield [int(rows * scale), keys, warps, stages]
        yield [rows, int(keys * scale), warps, stages]
        yield [rows, keys, int(warps * scale), stages]
        # A warp group takes 64 lanes of a tile, so these often pay only together.
        yield [int(rows * scale), keys, int(warps * scale), stages]
        yield [rows, int(keys * scale), int(warps * scale), stages]
    yield [rows, keys, warps, stages + 1]
    yield [rows, keys, warps, stages - 1]


def workload(kernel: str, dtype: torch.dtype, size: int) -> Workload:
    if kernel == "decode":
        return Workload("decode", (8, 32, 1, size), cache=(8, _LENGTH), dtype=dtype)
    return Workload(_FAMILIES[kernel], shape(_LENGTH, size), dtype=dtype)


def is_right(case: Workload, device: str) -> bool:
    """On a small copy of the case. With a mask it gets a bias too, which takes shared memory."""
    length = min(case.shape[2], _CHECKED_LENGTH)
    heads = case.shape[1] if case.cache else min(case.shape[1], 8)  # the group picks the kernel
    case = dataclasses.replace(case, shape=(1, heads, length, case.shape[3]))
    options: dict[str, Any] = case.options(device)
    if "mask" in options:
        options["bias"] = torch.randn(length, length, device=device)
    found = _verify.compare(*case.operands(device), backend="triton", **options)
    return all(deviation.passes for deviation in found)


def climb(kernel: str, entry: Entry, case: Workload, device: str, most_tries: int) -> None:
    """Changes `entry`, which is the live table's own list."""
    from triton import TritonError

    from fasterattn.kernels import tuning

    operands = case.operands(device)
    call = ours(case, operands, case.options(device))
    best, least, queue, tried = list(entry), math.inf, [list(entry)], []
    while queue and len(tried) < most_tries:
        entry[:] = queue.pop(0)
        if entry in tried or not tuning.suits(kernel, tuning.Entry(*entry)):
            continue
        tried.append(list(entry))
        try:
            seconds = timed_pass(call, operands, backward=kernel.endswith("grad"))
            wins = seconds * _LEAST_GAIN < least and (len(tried) == 1 or is_right(case, device))
        except (TritonError, RuntimeError) as error:
            print(f"  {entry}: {type(error).__name__}")
            continue
        print(f"  {entry}: {seconds * 1e3:.3f} ms{' *' if wins else ''}")
        if wins:
            best, least, queue = list(entry), seconds, list(neighbours(entry))
    entry[:] = best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=_FAMILIES, default=list(_FAMILIES))
    parser.add_argument("--widths", nargs="+", choices=_DTYPES, default=["16-bit"])
    parser.add_argument(
        "--head-sizes", nargs="+", type=int, choices=(64, 128, 256), default=[128, 64]
    )
    parser.add_argument("--tries", type=int, default=10, help="the most timings for one entry")
    parser.add_argument(
        "--output", type=Path, help="where to write; the package's table by default"
    )
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, on the CPU")
    arguments = parser.parse_args()
    device = device_for(arguments.rehearse)
    if arguments.rehearse:
        if arguments.output is None:
            parser.error("--rehearse needs --output, since its timings mean nothing")
        arguments.head_sizes, arguments.tries = [64], 2

    from fasterattn.kernels import tuning

    table = tuning.tables()[tuning.architecture().name]
    jobs = itertools.product(arguments.kernels, arguments.widths, arguments.head_sizes)
    for kernel, width, size in jobs:
        print(f"{tuning.architecture().name} {kernel} {width} head size {size}")
        case = workload(kernel, _DTYPES[width], size)
        entry = table[kernel][width][tuning.HEAD_SIZES.index(size)]
        climb(kernel, entry, case.tiny() if arguments.rehearse else case, device, arguments.tries)
        tuning.write_tables(arguments.output or tuning.TABLE_PATH)


if __name__ == "__main__":
    main()
