"""Checks and times one section of the GPU benchmark. The JSON is rewritten after every case."""

import argparse
import json
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from contenders import CONTENDERS, OURS, Call, forced_backend
from rehearsal import device_for
from torch import Tensor
from workloads import SECTIONS, Workload, timed_pass

from fasterattn import _verify
from fasterattn._bench.case import require_right
from fasterattn._environment import environment

FORMAT_VERSION = 1
_CHECKED_ROWS = 16
Result = dict[str, Any]


def measure(case: Workload, device: str) -> list[Result]:
    """A record for each pass and contender. One that cannot run has a `failure` and no time."""
    operands, options, flops = case.operands(device), case.options(device), case.flops(device)
    results = []
    for backward in (False, True)[: 1 + case.backward]:
        records = {}
        for name in (OURS, *case.peers):
            record = {"seconds": None, "peak_bytes": None, "failure": None}
            try:
                call = CONTENDERS[name](case, operands, options)
                if name == OURS and not backward:
                    _check(call, operands, options)
                with forced_backend(name):
                    record["seconds"] = timed_pass(call, operands, backward)
                    if not backward and device != "cpu":
                        record["peak_bytes"] = _peak_bytes(call)
            except Exception as error:  # a peer refuses some cases, and runs out of memory in some
                record["failure"] = f"{type(error).__name__}: {error}"[:300]
            records[name] = record
        for name, record in records.items():
            seconds, own = record["seconds"], records[OURS]["seconds"]
            results.append(
                {
                    "family": case.family,
                    "shape": case.shape,
                    "keys": operands[1].shape[2],
                    "pass": "backward" if backward else "forward",
                    "contender": name,
                    "tflops": seconds and flops * (2.5 if backward else 1) / seconds / 1e12,
                    "speedup": seconds and own and seconds / own,
                    "target": case.targets.get(name),
                    **record,
                }
            )
    return results


def _check(call: Call, operands: list[Tensor], options: dict[str, Any]) -> None:
    query, key, value = operands
    rows = torch.linspace(0, query.shape[2] - 1, _CHECKED_ROWS).long().unique()
    given = {"query": query, "key": key, "value": value, **options}
    require_right(_verify.check_rows({OURS: call()}, rows.to(query.device), **given))


def _peak_bytes(call: Call) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def describe(result: Result) -> str:
    if result["failure"] is not None:
        ours = result["contender"] == OURS
        return f"FAILED {result['failure']}" if ours else f"{result['contender']} -"
    memory = f" {result['peak_bytes'] / 2**20:.0f} MB" if result["peak_bytes"] else ""
    if result["contender"] == OURS:
        return f"{result['seconds'] * 1e3:.3f} ms {result['tflops']:.0f} TFLOP/s{memory}"
    speedup = result["speedup"] or 0
    missed = "!" if speedup < (result["target"] or 0) else ""
    return f"{result['contender']} {speedup:.2f}x{missed}{memory}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, on the CPU")
    arguments = parser.parse_args()
    device, cases = device_for(arguments.rehearse), SECTIONS[arguments.section]
    if arguments.rehearse:
        cases = list({case.family: case.tiny() for case in reversed(cases)}.values())
    warnings.simplefilter("ignore", UserWarning)  # SDPA explains at length each case it refuses

    results: list[Result] = []
    report = {"format_version": FORMAT_VERSION, "environment": environment()}
    report |= {"rehearsal": arguments.rehearse, "results": results}
    print("Speed-ups are the peer's time over ours; ! misses its target; - could not run.")
    for case in cases:
        found = measure(case, device)
        results += found
        arguments.output.write_text(json.dumps(report, indent=1) + "\n")
        for name in dict.fromkeys(result["pass"] for result in found):
            cells = " | ".join(describe(result) for result in found if result["pass"] == name)
            print(f"{case.family} {list(case.shape)} {name}: {cells}")
    return int(any(result["failure"] for result in results if result["contender"] == OURS))


if __name__ == "__main__":
    sys.exit(main())
