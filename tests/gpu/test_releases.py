"""CI runs the releases of Triton that users get, which are those that their torch pins."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
# From the requirements of torch's CUDA wheels. Its CPU wheels, which CI installs, name no Triton.
PINNED = {"2.11": "3.6.0", "2.12": "3.7.1", "2.13": "3.7.1", "2.14": "3.8.0"}


def found(pattern, path):
    return re.search(pattern, (ROOT / path).read_text())[1]


def test_development_has_the_triton_of_its_torch():
    torch = found(r"torch==(\d+\.\d+)", "requirements-dev.txt")
    assert found(r"triton==([^;]+)", "requirements-dev.txt") == PINNED[torch]


def test_the_triton_of_every_supported_torch_runs():
    assert found(r'"torch>=(\d+\.\d+)"', "pyproject.toml") == min(PINNED)
    others = found(r"releases=\((.*)\)", ".ci/other-tritons").split()
    assert set(PINNED.values()) <= {*others, found(r"triton==([^;]+)", "requirements-dev.txt")}
