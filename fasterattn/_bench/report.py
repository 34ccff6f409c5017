"""Benchmark results as a table and as JSON."""

import itertools
from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Table

from fasterattn._bench.environment import environment
from fasterattn._core import strict_json

FORMAT_VERSION = 1
Result = dict[str, Any]
_CEILING_NOTE = "Ceiling: share of the multiply-add or memory limit. "


def to_json(results: list[Result], measured_in: Mapping[str, object] | None = None) -> str:
    """With a result to a line, which keeps files short and their diffs readable."""
    facts = environment() if measured_in is None else measured_in
    head = strict_json.to_json({"format_version": FORMAT_VERSION, "environment": facts})
    lines = ",\n".join(strict_json.to_json(result) for result in results)
    return f'{head[:-1]}, "results": [\n{lines}\n]}}\n'


def by_case(results: list[Result]) -> list[list[Result]]:
    return [list(group) for _, group in itertools.groupby(results, lambda result: result["case"])]


def describe_shape(result: Result) -> str:
    shape = ",".join(map(str, result["shape"]))
    return shape if result["keys"] == result["shape"][2] else f"{shape} on {result['keys']}"


def describe_time(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def to_table(results: list[Result]) -> Table:
    on_gpu = any(result["device"] != "cpu" for result in results)
    rate = "TFLOP/s: over the visible pairs. " if on_gpu else _CEILING_NOTE
    table = Table(
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
        caption="Speed-up: the peer's time over fasterattn's. "
        f"Error: largest, against float64. {rate}In top-k cases, sdpa is dense.",
        caption_justify="left",
    )
    table.add_column("case [B,H,L,E]", overflow="fold")
    table.add_column("contender", no_wrap=True)
    for heading in ("time", "speed-up", "error", "peak MB", "TFLOP/s" if on_gpu else "ceiling"):
        table.add_column(heading, justify="right", no_wrap=True)
    for group in by_case(results):
        lines = [_cells(result, n > 0, on_gpu) for n, result in enumerate(group)]
        lines += [[name, "cannot run", "", "", "", ""] for name in group[0]["unavailable"]]
        columns = zip(*lines, strict=True)
        title = f"{group[0]['family']}\n{describe_shape(group[0])}"
        table.add_row(title, *("\n".join(column) for column in columns), end_section=True)
    return table


def _cells(result: Result, peer: bool, on_gpu: bool) -> list[str]:
    def optional(name: str, form: str, unit: float = 1) -> str:
        return "" if result[name] is None else format(result[name] / unit, form)

    return [
        result["contender"],
        describe_time(result["seconds"]),
        f"{result['speedup']:.2f}x" if peer else "",
        optional("error", ".0e"),
        optional("peak_bytes", ".0f", 2**20),
        optional("tflops", ".3g") if on_gpu else optional("ceiling_share", ".0%"),
    ]
