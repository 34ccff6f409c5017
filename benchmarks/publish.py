"""Writes the figures of benchmarks/results/ into the docs: tables between markers, and the plot.

The suites in any runs that are named as arguments first replace the stored ones.
"""

import json
import re
import sys
from pathlib import Path

import fasterattn
from fasterattn._bench.harness.case import OURS, OWN_DENSE, OWN_EXACT, OWN_FLOAT32
from fasterattn._bench.harness.report import (
    Result,
    best_peer,
    by_case,
    describe_shape,
    describe_time,
    to_json,
)

Group = list[Result]  # one case, ours first
Row = dict[str, str]

ROOT = Path(__file__).resolve().parents[1]
STORED = ROOT / "benchmarks/results"
PAGES = (
    "README.md",
    "docs/performance.md",
    "docs/choosing-k.md",
    "docs/precision.md",
    "docs/padding.md",
    "docs/kv-cache.md",
    "docs/appendix/benchmarks.md",
)
_RATES = "bytes_per_second", "bandwidth"
HEADLINES = (
    "dense-forward-4x12x512x64",
    "causal-forward-4x12x512x64",
    "padding-mask-4x12x512x64",
    "window-of-256-1x4x4096x64",
    "dense-forward-backward-4x12x512x64",
    "dropout-forward-backward-4x12x512x64",
)
MODEL_HEADLINES = (
    "MiniLM training step",
    "SmolLM2 prefill",
    "SmolLM2 prefill, bfloat16",
    "SmolLM2 prefill, k=32",
    "SmolLM2 generation",
    "SmolLM2 generation, bfloat16",
    "DINOv2 at 518 pixels",
    "Whisper encoder",
    "MiniLM short-text embedding",
)
TOP_K_HEADLINES = (
    "k-32-1x4x4096x64",
    "k-10-1x8x2048x64",
    "k-32-forward-backward-1x4x4096x64",
    "64-indices-1x1x16384x64",
)


def store(run: Path) -> None:
    """A file for each suite, so that each keeps the environment that it was measured in."""
    content = json.loads(run.read_text())
    for suite in {result["suite"] for result in content["results"]}:
        results = [result for result in content["results"] if result["suite"] == suite]
        (STORED / f"cpu-{suite}.json").write_text(to_json(results, content["environment"]))


def load() -> list[Result]:
    files = sorted(STORED.glob("cpu-*.json"))
    return [result for file in files for result in json.loads(file.read_text())["results"]]


def speedup(result: Result | None) -> str:
    if result is None:
        return ""
    return f"{result['speedup']:.{1 if result['speedup'] >= 10 else 2}f}x"


def megabytes(result: Result) -> str:
    return f"{result['peak_bytes'] / 2**20:.0f}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def markdown(rows: list[Row]) -> str:
    """The keys are the headings. A column with nothing in it is left out."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    lines = [headings, ["---"] * len(headings), *([row[h] for h in headings] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def identity(group: Group) -> Row:
    ours = group[0]
    return {
        "Case": ours["family"].removeprefix("AVX2 ").removeprefix("MKL "),
        "B,H,L,E": describe_shape(ours),
        "Time": describe_time(ours["seconds"]),
    }


def against(group: Group, peer: str) -> str:
    return speedup(next((result for result in group if result["contender"] == peer), None))


def against_best(group: Group) -> str:
    best = best_peer(group)
    return f"{speedup(best)} ({best['contender']})" if best else ""


def details(groups: list[Group]) -> list[Row]:
    peers = list(dict.fromkeys(result["contender"] for group in groups for result in group[1:]))
    has_choice = any(len(group) > 2 for group in groups)
    return [
        identity(group)
        | {"Attention": percent(group[0]["attention_share"])}
        | {"Error": f"{group[0]['error']:.0e}" if OWN_EXACT in peers else ""}
        | {f"vs {peer}": against(group, peer) for peer in peers}
        | {
            "vs best peer": speedup(best_peer(group)) if has_choice else "",
            "Peak MB": " / ".join(
                megabytes(result)
                for name in (OURS, *peers)
                for result in group
                if result["contender"] == name
            ),
            "Ceiling": percent(group[0]["ceiling_share"]),
        }
        for group in groups
    ]


def headlines(cases: dict[str, Group]) -> list[Row]:
    return [
        identity(best := cases[f"mkl-{name}"])
        | {
            "vs SDPA as installed": against(cases[name], "sdpa"),
            "vs SDPA at its best": against(best, "sdpa"),
            "vs best peer": against_best(best),
        }
        for name in HEADLINES
    ]


def top_k_headlines(cases: dict[str, Group]) -> list[Row]:
    peers = (OWN_DENSE, "sdpa", "textbook")
    return [
        identity(cases[name]) | {f"vs {peer}": against(cases[name], peer) for peer in peers}
        for name in TOP_K_HEADLINES
    ]


def precision_headlines(cases: dict[str, Group]) -> list[Row]:
    """Each peer's error stands beside the speed-up over it."""

    def cell(result: Result) -> str:
        return f"{speedup(result)} ({result['error']:.0e})"

    return [
        identity(group)
        | {"Error": f"{group[0]['error']:.0e}"}
        | {f"vs {result['contender']}": cell(result) for result in group[1:]}
        for group in cases.values()
        if against(group, "sdpa-bfloat16")
    ]


def model_headlines(cases: dict[str, Group]) -> list[Row]:
    families = {group[0]["family"]: group for group in cases.values()}
    rows = []
    for group in map(families.__getitem__, MODEL_HEADLINES):
        ours, share = group[0], group[0]["attention_share"]
        rows.append({
            "Model and task": ours["family"],
            "Tokens": f"{ours['shape'][0]} x {ours['keys']:,}",
            "Attention's share": percent(share),
            "Best possible": f"{1 / (1 - share):.2f}x",
            "Measured": against(group, "sdpa"),
        })  # fmt: skip
    return rows


def unpadded_headlines(cases: dict[str, Group]) -> list[Row]:
    rows = []
    for group in (group for group in cases.values() if group[0]["suite"] == "unpadded-models"):
        ours = group[0]
        own = next(x for x in group if x["contender"] in ("sdpa", "eager", "torch.nn"))
        rows.append({
            "Model and batch": ours["family"],
            "Tokens": f"{ours['shape'][0]} x {ours['keys']:,}",
            "vs the model itself": speedup(own),
            "vs ONNX Runtime": against(group, "onnxruntime"),
            "Peak MB, ours / its own": " / ".join(map(megabytes, (ours, own))),
        })  # fmt: skip
    return rows


def cache_headlines(cases: dict[str, Group]) -> list[Row]:
    return [
        identity(group)
        | {"GB/s, of the machine's": " of ".join(f"{group[0][x] / 1e9:.0f}" for x in _RATES)}
        | {
            f"vs {peer}": against(group, peer)
            for peer in (OWN_FLOAT32, "sdpa-folded", "onnxruntime")
        }
        for group in cases.values()
        if group[0]["suite"] == "caches"
    ]


def cache_model_headlines(cases: dict[str, Group]) -> list[Row]:
    return [
        {
            "Case": group[0]["family"],
            "vs SDPA with `DynamicCache`": against(group, "sdpa"),
            "KL": f"{group[0]['error']:.0e}",
        }
        for group in cases.values()
        if group[0]["suite"] == "cache-models"
    ]


def losses(cases: dict[str, Group]) -> list[Row]:
    """`core` is left to `mkl`, which has its cases with stronger peers."""
    return [
        identity(group) | {"vs best peer": against_best(group)}
        for group in cases.values()
        if group[0]["suite"] != "core" and any(round(r["speedup"], 2) < 1 for r in group)
    ]


SELECTIONS = {
    "headlines": headlines,
    "top-k-headlines": top_k_headlines,
    "precision-headlines": precision_headlines,
    "model-headlines": model_headlines,
    "unpadded-headlines": unpadded_headlines,
    "cache-headlines": cache_headlines,
    "cache-model-headlines": cache_model_headlines,
    "losses": losses,
}


def with_figures(page: str, results: list[Result]) -> str:
    """A marker names a selection or a suite."""
    cases = {group[0]["case"]: group for group in by_case(results)}

    def block(found: re.Match[str]) -> str:
        if found[2] in SELECTIONS:
            return found[1] + markdown(SELECTIONS[found[2]](cases))
        suite = [group for group in cases.values() if group[0]["suite"] == found[2]]
        return found[1] + markdown(details(suite))

    return re.sub(r"(<!-- results: ([\w-]+) -->\n)(?:\|.*\n)*", block, page)


if __name__ == "__main__":
    for run in sys.argv[1:]:
        store(Path(run))
    results = load()
    for page in PAGES:
        (ROOT / page).write_text(with_figures((ROOT / page).read_text(), results))
    scaling = [result for result in results if result["suite"] == "scaling"]
    figure = fasterattn.plot.scaling({"format_version": 1, "environment": {}, "results": scaling})
    figure.savefig(ROOT / "docs/scaling.png", dpi=100)
