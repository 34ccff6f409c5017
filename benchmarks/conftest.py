from pathlib import Path

import pytest
from rich.console import Console

from fasterattn._bench.harness import report

RESULTS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="write the results of every contender here")


@pytest.fixture
def results(request):
    return request.config.stash.setdefault(RESULTS, [])


def pytest_terminal_summary(config):
    if results := config.stash.get(RESULTS, None):
        Console(width=100).print(report.to_table(results))
        if path := config.getoption("--results"):
            path.write_text(report.to_json(results))
