"""Writes the figures of benchmarks/results/ into the docs: tables between markers, and the plot."""

import json
import re
from pathlib import Path

import fasterattn
from fasterattn._bench.peers import OWN_DENSE
from fasterattn._bench.report import Result, by_case, describe_shape, describe_time

ROOT = Path(__file__).resolve().parents[1]
PAGES = ("README.md", "docs/performance.md", "docs/choosing-k.md", "docs/appendix/benchmarks.md")
HEADLINES = (
    "dense-forward-4x12x512x64",
    "causal-forward-4x12x512x64",
    "padding-mask-4x12x512x64",
    "window-of-256-1x4x4096x64",
    "dense-forward-backward-4x12x512x64",
    "dropout-forward-backward-4x12x512x64",
    "top-10-forward-1x8x2048x64",
    "top-32-forward-1x4x4096x64",
)


def load() -> list[Result]:
    files = sorted((ROOT / "benchmarks/results").glob("cpu*.json"))
    return [result for file in files for result in json.loads(file.read_text())["results"]]


def speedup(result: Result | None) -> str:
    if result is None:
        return ""
    return f"{result['speedup']:.{1 if result['speedup'] >= 10 else 2}f}x"


def table(results: list[Result], peers: list[str] | None = None) -> str:
    """With every detail, unless only some `peers` are named."""
    detailed = peers is None
    if peers is None:
        peers = list(dict.fromkeys(result["contender"] for result in results))[1:]
    headings = ["Case", "B,H,L,E", "Time", *(f"vs {peer}" for peer in peers)]
    with_ceiling = detailed and any(result["ceiling_share"] for result in results)
    rows = [headings + ["Peak MB"] * detailed + ["Ceiling"] * with_ceiling]
    rows.append(["---"] * len(rows[0]))
    for ours, *others in by_case(results):
        named = {result["contender"]: result for result in others}
        row = [ours["family"].removeprefix("AVX2 "), describe_shape(ours)]
        row += [describe_time(ours["seconds"]), *(speedup(named.get(p)) for p in peers)]
        if detailed:
            row.append(" / ".join(f"{r['peak_bytes'] / 2**20:.0f}" for r in (ours, *others)))
        if with_ceiling:
            row.append(f"{ours['ceiling_share']:.0%}" if ours["ceiling_share"] else "")
        rows.append(row)
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def headlines(results: list[Result]) -> str:
    chosen = [result for case in HEADLINES for result in results if result["case"] == case]
    return table(chosen, ["sdpa", "textbook", OWN_DENSE])


def losses(results: list[Result]) -> str:
    lost = [result for result in results if result["speedup"] < 1]
    cases = {(result["suite"], result["case"]) for result in lost}
    chosen = [result for result in results if (result["suite"], result["case"]) in cases]
    return table(chosen, list(dict.fromkeys(result["contender"] for result in lost)))


def with_figures(page: str, results: list[Result]) -> str:
    def block(found: re.Match[str]) -> str:
        if found[2] == "headlines":
            return found[1] + headlines(results)
        if found[2] == "losses":
            return found[1] + losses(results)
        return found[1] + table([result for result in results if result["suite"] == found[2]])

    return re.sub(r"(<!-- results: ([\w-]+) -->\n)(?:\|.*\n)*", block, page)


if __name__ == "__main__":
    results = load()
    for page in PAGES:
        (ROOT / page).write_text(with_figures((ROOT / page).read_text(), results))
    scaling = [result for result in results if result["suite"] == "scaling"]
    figure = fasterattn.plot.scaling({"format_version": 1, "environment": {}, "results": scaling})
    figure.savefig(ROOT / "docs/scaling.png", dpi=100)
