import pytest

from fasterattn._bench.harness import limits


@pytest.fixture(autouse=True)
def quickly_measured_limits(monkeypatch):
    monkeypatch.setattr(limits, "_BANDWIDTH_BYTES", 2**20)
    monkeypatch.setattr(limits, "_SATURATE_STEPS", 1000)
