"""`benchmarks/run_gpu.sh` at tiny sizes, so that its first run on a GPU is not spent on typos."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def rehearse(directory, *sections):
    return subprocess.run(
        [ROOT / "benchmarks/run_gpu.sh", directory, *sections],
        env=os.environ | {"REHEARSE": "1", "PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("sections", "peers"),
    [
        (["dense", "masks", "decode"], {"sdpa-flash"}),
        (["top_k", "compiled"], {"textbook", "textbook-compiled", "flex"}),
    ],
    ids=["sdpa", "top-k"],
)
def test_benchmarks(tmp_path, sections, peers):
    process = rehearse(tmp_path, *sections)
    assert process.returncode == 0, process.stdout + process.stderr
    timed = set()
    for section in sections:
        report = json.loads((tmp_path / f"{section}.json").read_text())
        assert report["format_version"] == 1
        assert report["rehearsal"]
        timed |= {result["contender"] for result in report["results"] if result["seconds"]}
    assert timed >= {"fasterattn", *peers}


def test_tuning_and_going_on_past_a_failure(tmp_path):
    process = rehearse(tmp_path, "no-such-section", "check", "tune")
    assert process.returncode == 1
    summary = [line.split()[:2] for line in process.stdout.splitlines()[-3:]]
    assert summary == [["no-such-section", "FAILED"], ["check", "ok"], ["tune", "ok"]]
    tuned, shipped = (
        json.loads((path / "tiles.json").read_text()) for path in (tmp_path, ROOT / "kernels")
    )
    assert tuned.keys() == shipped.keys()
    assert tuned["gfx942"] == shipped["gfx942"]
