"""Tests of the Triton backend alone. With a GPU they run on it; without, they are emulated."""

from pathlib import Path

import pytest

from fasterattn import backends

HERE = Path(__file__).parent


def pytest_collection_modifyitems(items):
    def is_for_another_backend(item):
        target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
        return item.path.parent == HERE and target is not None and target.backend != "triton"

    items[:] = [item for item in items if not is_for_another_backend(item)]


@pytest.fixture(autouse=True)
def planned_afresh():
    """A test may change what planning reads, and watch it."""
    pytest.importorskip("triton")
    from fasterattn.kernels.program import forget_programs

    forget_programs()
    yield
    forget_programs()


@pytest.fixture
def launches(monkeypatch):
    """The (kernel name, grid, plan) of each launch that a plan adds during the test."""
    from fasterattn.kernels.plan import Plan

    made, launch = [], Plan.launch

    def spy(plan, kernel, grid, *arguments):
        made.append((kernel.fn.__name__, grid, plan))
        launch(plan, kernel, grid, *arguments)

    monkeypatch.setattr(Plan, "launch", spy)
    return made


@pytest.fixture
def triton_by_default(target, monkeypatch):
    """Calls that name no backend take CPU tensors for a GPU's, if the target has no other."""
    if target.emulated:
        choose = backends.choose
        monkeypatch.setattr(backends, "choose", lambda name, *rest: choose(name or "triton", *rest))
        monkeypatch.setattr(backends.cpu, "forward_if_simple", lambda *_: None)
