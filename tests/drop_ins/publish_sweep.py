"""Writes the architecture sweep's stored outcomes into the docs.

    PYTHONPATH=tests python -m drop_ins.publish_sweep [LOG]

Given the log of a whole sweep, it stores that log's outcomes first. If the sweep had --learn, it
also writes the package's table, and judges again each architecture that this gives other traits.
"""

import argparse
import json
import re
import textwrap
from pathlib import Path

import transformers
from drop_ins import sweep, sweep_traits, tiny_models

from fasterattn.huggingface import _architectures

ROOT = Path(__file__).resolve().parents[2]
STORED = Path(__file__).with_name("sweep_results.json")
TABLE = ROOT / "fasterattn/huggingface/architectures.json"
UNPADDED = TABLE.with_name("unpadded.json")
_TABLE_LINK = f"../../{UNPADDED.relative_to(ROOT)}"
SUMMARY, APPENDIX = ROOT / "docs/huggingface.md", ROOT / "docs/appendix/architectures.md"
# Each outcome's heading and meaning.
OUTCOMES = {
    sweep.MATCHES: ("Matches", "runs on fasterattn, with eager attention's results"),
    sweep.MATCHES_UNPACKED: (
        "Matches, refuses packing",
        "the same, but some or all [packed batches](#packed-batches) raise a `ValueError`",
    ),
    sweep.MATCHES_SDPA: (
        "Matches SDPA",
        "transformers' SDPA and eager results differ. Ours are SDPA's, or eager attention's for a "
        "model that was converted from that",
    ),
    sweep.OWN_ATTENTION: (
        "Own attention, warns",
        "`convert` refuses. Loaded by name, it warns and runs its own attention",
    ),
    sweep.NO_ATTENTION: (
        "Untouched",
        "has no attention, or never consults the implementation. Loaded by name, it runs its own "
        "code with no warning",
    ),
    sweep.REFUSED: ("Refused", "loading by name raises `KeyError` inside transformers"),
    sweep.WRONG: ("Wrong", "gives other results"),
    sweep.CRASHED: ("Crashes", "fails without saying that it is unsupported"),
    sweep.UNBUILT: (
        "Untested",
        "does not build or run at that size. Most need special inputs or another package",
    ),
}


def results_of(log):
    lines = {name: rest for name, *rest in map(json.loads, log.splitlines())}
    outcomes = {name: outcome for name, (outcome, *_) in lines.items()}
    if missing := sorted(set(tiny_models.MODEL_TYPES) - set(outcomes)):
        raise SystemExit(f"the log lacks {len(missing)} model types, such as {missing[0]}")
    if findings := {name: learned for name, (*_, learned) in lines.items() if learned}:
        table = sweep_traits.table_of(findings.values())
        stored = {"transformers": transformers.__version__, "traits": table}
        TABLE.write_text(json.dumps(stored, indent=0) + "\n")
        _architectures.TABLE.update({trait: set(names) for trait, names in table.items()})
        for name in [x for x in findings if sweep_traits.differs(findings[x], table)]:
            outcomes[name], detail, *_ = sweep.check(name)
            print(name, outcomes[name], detail)
    return {"transformers": transformers.__version__, "outcomes": dict(sorted(outcomes.items()))}


def load():
    return json.loads(STORED.read_text())


def by_outcome(results):
    names = {outcome: [] for outcome in OUTCOMES}
    for name, outcome in results["outcomes"].items():
        names[outcome].append(name)
    return {OUTCOMES[outcome]: found for outcome, found in names.items()}


def with_counts(page, results):
    heading = f"Of {len(results['outcomes'])} in transformers {results['transformers']}"
    rows = [("Outcome", heading, "Meaning"), ("---",) * 3]
    rows += [(title, len(names), text) for (title, text), names in by_outcome(results).items()]
    table = "".join("| {} | {} | {} |\n".format(*row) for row in rows)
    return re.sub(r"(<!-- sweep: counts -->\n)(?:\|.*\n)*", lambda found: found[1] + table, page)


def appendix(results):
    paragraphs = [
        "# Appendix: every Hugging Face architecture",
        "<!-- Written by tests/drop_ins/publish_sweep.py. -->",
        f"The model types of transformers {results['transformers']}, by their outcome in the sweep."
        "\n[Hugging Face models](../huggingface.md#architectures) explains each outcome.",
    ]
    for (title, _), names in by_outcome(results).items():
        if names:
            listed = textwrap.fill(", ".join(names), 100, break_on_hyphens=False)
            paragraphs += [f"## {title}", listed]
    unpadded = ", ".join(json.loads(UNPADDED.read_text())["models"])
    paragraphs += [
        "## Unpadded",
        "These take [`unpad=True`](../huggingface.md#leaving-the-padding-out), with the heads that"
        f"\n[the table]({_TABLE_LINK}) lists.",
        textwrap.fill(unpadded, 100, break_on_hyphens=False),
    ]
    return "\n\n".join(paragraphs) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("log", nargs="?", type=Path, help="what the sweep's --log wrote")
    if log := parser.parse_args().log:
        STORED.write_text(json.dumps(results_of(log.read_text()), indent=0) + "\n")
    SUMMARY.write_text(with_counts(SUMMARY.read_text(), load()))
    APPENDIX.write_text(appendix(load()))


if __name__ == "__main__":
    main()
