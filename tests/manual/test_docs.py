"""The manual's code runs, its links lead somewhere, and its figures are the stored results."""

import json
import re
import runpy
from pathlib import Path

import pytest
from drop_ins import hub, publish_sweep

import fasterattn

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def samples(page):
    text = page.read_text().partition("\n## Recipes\n")[0]  # test_recipes.py gives those a model
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def with_marks(page):
    downloads = any("from_pretrained" in sample for sample in samples(page))
    return pytest.param(page, id=page.name, marks=[pytest.mark.download] * downloads)


@pytest.mark.parametrize("page", [with_marks(page) for page in PAGES if samples(page)])
def test_samples_run_on_our_kernels(page, kernel_calls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in re.findall(r'from_pretrained\(\s*"(.*?)"', page.read_text()):
        hub.require(name)
    namespace = {}
    for sample in samples(page):
        exec(compile(sample, str(page), "exec"), namespace)
    assert kernel_calls


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_tables_show_the_stored_results():
    publish = runpy.run_path(str(ROOT / "benchmarks/publish.py"))
    for page in publish["PAGES"]:
        text = (ROOT / page).read_text()
        assert "<!-- results: " in text
        assert publish["with_figures"](text, publish["load"]()) == text


def test_the_appendix_has_every_suite_that_is_not_plotted():
    publish = runpy.run_path(str(ROOT / "benchmarks/publish.py"))
    shown = re.findall(
        r"<!-- results: ([\w-]+)", (ROOT / "docs/appendix/benchmarks.md").read_text()
    )
    suites = {*shown, "scaling"} - publish["SELECTIONS"].keys()
    assert suites == {result["suite"] for result in publish["load"]()}


def test_architecture_lists_show_the_stored_sweep():
    results, summary = publish_sweep.load(), publish_sweep.SUMMARY.read_text()
    assert "<!-- sweep: counts -->\n|" in summary
    assert publish_sweep.with_counts(summary, results) == summary
    assert publish_sweep.APPENDIX.read_text() == publish_sweep.appendix(results)


def test_only_a_whole_sweep_is_stored():
    names = publish_sweep.tiny_models.MODEL_TYPES
    lines = [json.dumps([name, "matches", "plain", {}, None]) for name in names]
    assert list(publish_sweep.results_of("\n".join(lines))["outcomes"]) == names
    with pytest.raises(SystemExit, match=f"lacks 1 model types, such as {names[0]}"):
        publish_sweep.results_of("\n".join(lines[1:]))


def test_results_of_format_version_1_open():
    path = ROOT / "tests/data/bench-format-1.json"
    drawn = {y for line in fasterattn.plot.scaling(path).axes[0].lines for y in line.get_ydata()}
    assert len(drawn) == len(json.loads(path.read_text())["results"])
