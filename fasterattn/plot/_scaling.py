"""Time and memory against length, from the JSON that the benchmarks write."""

import os
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator, StrMethodFormatter

from fasterattn._core import bench_results
from fasterattn._core.bench_results import Record

_MARKERS = "osD^vP*Xh<>"  # one for each setting; the colour tells the contender


class _Setting(NamedTuple):
    """All that must be equal for two measurements to lie on one line."""

    batch: int | str  # a formula, if the batch shrinks as the length grows
    heads: int
    queries: int | None  # None: as many as there are keys
    features: int
    dtype: str
    threads: int | None
    device: str

    def __str__(self) -> str:
        shape = f"[{self.batch}, {self.heads}, {self.queries or 'S'}, {self.features}]"
        threads = f", {self.threads} threads" if self.threads else ""
        return f"{shape} {self.dtype}{threads}" + (
            "" if self.device == "cpu" else f", {self.device}"
        )


def scaling(results: str | os.PathLike[str] | Mapping[str, Any]) -> Figure:
    """Draws time, and peak memory if it was measured, against the number of keys.

    Each family of cases gets a row, and each contender a colour. Only measurements that differ in
    nothing but their length are joined by a line; in the GPU suites, the batch shrinks to match.

    Args:
        results: What `fasterattn bench --json` wrote: the file's path, or its loaded content.
    """
    records = bench_results.read(results).records
    families = list(dict.fromkeys(record["family"] for record in records))
    contenders = list(dict.fromkeys(record["contender"] for record in records))
    quantities = [("seconds", 1e3, "time (ms)")]
    if any(record.get("peak_bytes") is not None for record in records):
        quantities.append(("peak_bytes", 2**-20, "peak memory (MiB)"))

    size = 4.5 * len(quantities) + 2.5, 3 * len(families)
    figure, grid = pyplot.subplots(
        len(families), len(quantities), figsize=size, squeeze=False, layout="constrained"
    )
    for family, row in zip(families, grid, strict=True):
        lines = _lines([record for record in records if record["family"] == family])
        settings = list(dict.fromkeys(setting for _, setting in lines))
        markers = {setting: _MARKERS[n % len(_MARKERS)] for n, setting in enumerate(settings)}
        colours = {contender: f"C{contenders.index(contender)}" for contender, _ in lines}
        for axes, (field, unit, label) in zip(row, quantities, strict=True):
            for (contender, setting), line in lines.items():
                points = [(r["keys"], r[field] * unit) for r in line if r.get(field) is not None]
                if points:
                    axes.plot(
                        *zip(*sorted(points), strict=True), color=colours[contender],
                        marker=markers[setting], label=f"{contender}, {setting}",
                    )  # fmt: skip
            _finish(axes, family, label)
        key = [Line2D([], [], color=colour, label=name) for name, colour in colours.items()]
        key += [Line2D([], [], c="0.3", ls="", marker=m, label=str(s)) for s, m in markers.items()]
        row[-1].legend(handles=key, loc="upper left", bbox_to_anchor=(1.02, 1), fontsize=8)
    return figure


def _lines(records: list[Record]) -> dict[tuple[str, _Setting], list[Record]]:
    lines = defaultdict(list)
    for record in records:
        batch, heads, queries, features = record["shape"]
        queries = None if queries == record["keys"] else queries
        if tokens := record.get("fixed_tokens"):
            batch = f"{tokens}/S"
        machine = record.get("threads"), record.get("device", "cpu")
        setting = _Setting(batch, heads, queries, features, record["dtype"], *machine)
        lines[record["contender"], setting].append(record)
    return lines


def _finish(axes: Axes, title: str, label: str) -> None:
    axes.set(title=title, xlabel="keys (S)", ylabel=label)
    if not axes.lines:
        axes.set(xticks=[], yticks=[])
        axes.text(0.5, 0.5, "not measured", ha="center", transform=axes.transAxes)
        return
    axes.set_xscale("log", base=2)
    lengths = numpy.unique(numpy.concatenate([line.get_xdata() for line in axes.lines]))
    if len(lengths) < 4:  # too few to be sure of spanning a power of two
        axes.set_xticks(lengths)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.xaxis.set_minor_locator(NullLocator())
    if axes.dataLim.y0 > 0:
        axes.set_yscale("log")
    else:  # a peak of zero has no logarithm
        axes.set_yscale("symlog", linthresh=1)
        axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
