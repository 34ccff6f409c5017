"""Benchmark results as a table and as JSON."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table

from fasterattn._bench.harness.case import OURS, OWN_EXACT, describe_size, is_users
from fasterattn._bench.harness.environment import environment
from fasterattn._core import strict_json
from fasterattn._core.bench_results import FORMAT_VERSION, Record

Result = dict[str, Any]
_LIMIT_NOTE = "Of limit: share of the multiply-add or memory limit, where one applies. "


def to_json(
    results: list[Result], measured_in: Mapping[str, object] | None = None, **more: object
) -> str:
    """With a result to a line, which keeps files short and their diffs readable."""
    facts = environment() if measured_in is None else measured_in
    head = strict_json.to_json({"format_version": FORMAT_VERSION, "environment": facts, **more})
    lines = ",\n".join(strict_json.to_json(result) for result in results)
    return f'{head[:-1]}, "results": [\n{lines}\n]}}\n'


def by_case(results: list[Result]) -> list[list[Result]]:
    return [list(group) for _, group in itertools.groupby(results, lambda result: result["case"])]


def describe_shape(result: Result) -> str:
    return describe_size(result["shape"], result["keys"])


def best_peer(group: list[Result]) -> Result | None:
    return min(group[1:], key=lambda result: result["seconds"], default=None)


def control_among(group: Sequence[Record]) -> Record | None:
    """The yardstick of one case. Our own kernels would slow down along with it. SDPA shares our
    threads and allocates little, so it is the steadiest."""

    def unfitness(peer: Record) -> tuple[bool, bool, bool, float]:
        name = peer["contender"]
        return name.startswith(OURS), not name.startswith("sdpa"), name != "sdpa", peer["seconds"]

    return min((x for x in group[1:] if not is_users(x["contender"])), key=unfitness, default=None)


def describe_time(seconds: float) -> str:
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def to_table(results: list[Result]) -> Table:
    on_gpu = any(result["device"] != "cpu" for result in results)
    rate = "TFLOP/s: over the visible pairs. " if on_gpu else _LIMIT_NOTE
    error = "largest, against float64"
    if any(result["contender"] == OWN_EXACT for result in results):
        error += "; under a precision, the worst head's relative one, or a model's KL divergence"
    table = Table(
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
        caption="Speed-up: each row's speed over that of the control, *. Best peer: fasterattn's "
        f"speed over the fastest other row's. Error: {error}. {rate}In top-k cases, sdpa is dense.",
        caption_justify="left",
    )
    table.add_column("case [B,H,L,E]", overflow="fold")
    table.add_column("contender", no_wrap=True)
    rate_heading = "TFLOP/s" if on_gpu else "of\nlimit"
    for heading in ("time", "speed-up", "best\npeer", "error", "peak\nMB", rate_heading):
        table.add_column(heading, justify="right", no_wrap=True)
    for group in by_case(results):
        lines = [_cells(result, group, on_gpu) for result in group]
        lines += [[name, "cannot run", *[""] * 5] for name in group[0]["unavailable"]]
        columns = zip(*lines, strict=True)
        family = group[0]["family"].replace("+", " + ")  # where a narrow terminal may break it
        title = f"{family}\n{describe_shape(group[0])}"
        if (share := group[0]["attention_share"]) is not None:
            title += f"\nattention {share:.0%}"
        table.add_row(title, *("\n".join(column) for column in columns), end_section=True)
    return table


def _cells(result: Result, group: list[Result], on_gpu: bool) -> list[str]:
    def optional(name: str, form: str, unit: float = 1) -> str:
        return "" if result[name] is None else format(result[name] / unit, form)

    best, control = best_peer(group), control_among(group)
    mark = "*" * (result is control)
    return [
        result["contender"],
        describe_time(result["seconds"]),
        f"{mark}{control['seconds'] / result['seconds']:.2f}x" if control else "",
        f"{best['speedup']:.2f}x" if result is group[0] and best else "",
        optional("error", ".0e"),
        optional("peak_bytes", ".0f", 2**20),
        optional("tflops", ".3g") if on_gpu else optional("ceiling_share", ".0%"),
    ]
