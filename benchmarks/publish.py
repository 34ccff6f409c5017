"""Writes the figures of benchmarks/results/ into the docs: tables between markers, and the plot.

The suites in any runs that are named as arguments first replace the stored ones.
"""

import json
import re
import sys
from pathlib import Path

import fasterattn
from fasterattn._bench.cases.suites import SUITES
from fasterattn._bench.harness.case import OURS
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
PAGES = "README.md", "docs/performance.md", "docs/appendix/benchmarks.md"
HEADLINES = (
    "dense-forward-4x12x512x64",
    "causal-forward-4x12x512x64",
    "padding-mask-4x12x512x64",
    "window-of-256-1x4x4096x64",
    "dense-forward-backward-4x12x512x64",
    "dropout-forward-backward-4x12x512x64",
)
_CONVERT, _UNPAD = "`convert(model)`", "`convert(model, unpad=True)`"
_CACHE = "`convert(model)`, and a `huggingface.Cache(config{})`"
GAINS = {  # by family: who gains, and from which line
    "MiniLM, 30% real": ("Embed or rerank padded batches: MiniLM, 30% real tokens", _UNPAD),
    "MiniLM training step, 30% real": ("Fine-tune on them", _UNPAD),
    "MiniLM encode, sorted sentences": ("Call sentence-transformers, which sorts them", _UNPAD),
    "MiniLM training step": ("Train with attention dropout: MiniLM, 512 tokens", _CONVERT),
    "SmolLM2 steps, float32 cache": (
        "Generate after 4,096 tokens: SmolLM2",
        _CACHE.format(""),
    ),
    "SmolLM2 steps, 8-bit cache": ("The same", _CACHE.format(", torch.int8")),
    "SmolLM2 prefill": ("Read those 4,096 tokens", _CONVERT),
    "SmolLM2 prefill, high": ("The same", '`convert(model, precision="high")`'),
    "SmolLM2 prefill, k=32": ("The same", "`convert(model, top_k=32)`"),
    "BERT": ("Run one text of 512 tokens: BERT", _CONVERT),
}
QUALITY_MODELS = "SmolLM2 prefill", "BERT", "DINOv2 at 518 pixels", "Whisper"


def store(run: Path) -> None:
    """A file for each suite, so that each keeps the environment that it was measured in."""
    content = json.loads(run.read_text())
    for suite in SUITES.keys() - {"quick"}:
        names = {case.name for case in SUITES[suite]}
        if results := [{"suite": suite, **x} for x in content["results"] if x["case"] in names]:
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
    """Under a precision, the peer's error stands beside the speed-up over it."""
    result = next((result for result in group if result["contender"] == peer), None)
    is_rounded = result is not None and result["suite"] == "precision"
    return speedup(result) + (f" ({result['error']:.0e})" if result and is_rounded else "")


def rates(ours: Result) -> str:
    return " / ".join(f"{ours[rate] / 1e9:.0f}" for rate in ("bytes_per_second", "bandwidth"))


def cost(ours: Result) -> str:
    quality = ours["quality"]
    if not quality or quality["is_exact"]:
        return "none"
    if quality["least_cosine"] is not None:
        return f"least cosine {quality['least_cosine']:.5f}"
    perplexity = quality["perplexity"] / quality["own_perplexity"] - 1
    return (
        f"{1 - quality['agreement']:.1%} of first choices change; perplexity {perplexity:+.1%}; "
        f"KL {quality['kl_divergence']:.0e}"
    ).replace("-0.0%", "+0.0%")


def against_best(group: Group) -> str:
    best = best_peer(group)
    return f"{speedup(best)} ({best['contender']})" if best else ""


def details(groups: list[Group]) -> list[Row]:
    peers = list(dict.fromkeys(result["contender"] for group in groups for result in group[1:]))
    has_choice = any(len(group) > 2 for group in groups)
    return [
        identity(group)
        | {"Attention": percent(group[0]["attention_share"])}
        | {"Error": f"{group[0]['error']:.0e}" if group[0]["suite"] == "precision" else ""}
        | {f"vs {peer}": against(group, peer) for peer in peers}
        | {
            "vs best peer": speedup(best_peer(group)) if has_choice else "",
            "Cost in quality": cost(group[0]) if group[0]["quality"] else "",
            "GB/s, and `torch.sum`'s": rates(group[0]) if group[0]["suite"] == "caches" else "",
            "Peak MB": " / ".join(
                megabytes(result)
                for name in (OURS, *peers)
                for result in group
                if result["contender"] == name
            ),
            "Of limit": percent(group[0]["ceiling_share"]),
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


def gains(cases: dict[str, Group]) -> list[Row]:
    families = {group[0]["family"]: group for group in cases.values()}
    return [
        {
            "If you": work,
            "Add": line,
            "Speed-up": against(families[family], "sdpa"),
            "Cost in quality": cost(families[family][0]),
        }
        for family, (work, line) in GAINS.items()
    ]


def quality(cases: dict[str, Group]) -> list[Row]:
    families = {group[0]["family"]: group for group in cases.values()}
    return [
        {
            "Model": "" if setting else model,
            "Attention": setting.removeprefix(", ") or "exact",
            "vs SDPA": against(group, "sdpa"),
            "Cost in quality": cost(group[0]),
        }
        for model in QUALITY_MODELS
        for setting in ("", ", high", ", low", ", k=256", ", k=32")
        if (group := families.get(model + setting))
    ]


def losses(cases: dict[str, Group]) -> list[Row]:
    """`core` is left to `mkl`, which has its cases with stronger peers."""
    return [
        identity(group) | {"vs best peer": against_best(group)}
        for group in cases.values()
        if group[0]["suite"] != "core" and any(round(r["speedup"], 2) < 1 for r in group)
    ]


SELECTIONS = {"gains": gains, "headlines": headlines, "quality": quality, "losses": losses}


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
