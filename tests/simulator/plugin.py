"""A pytest plugin that makes simulated chips the only targets, and runs only tests that take one.

    pytest -p simulator.plugin --chips sm_80,sm_90 tests/numerics

`make simulate` builds what it needs. Nearly all the time is Triton's compiler, whose results stay
in build/simulator. When a kernel or a new Triton needs another instruction, add it to the
`csrc/*_instructions.h` of its kind.
"""

import contextlib
import os
import re
import zlib
from pathlib import Path

import pytest
import torch

KERNELS = Path(__file__).parents[2] / "kernels"
DRIVER = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption("--chips", required=True, type=lambda text: text.split(","))
    parser.addoption("--deal", action="store_true", help="run each test on one of the chips")
    parser.addoption(
        "--least-kernels", type=int,
        help="fail unless so many compiled kernels ran, and each kernel of the package among them",
    )  # fmt: skip


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests():
    os.environ["TRITON_INTERPRET"] = "0"


def pytest_configure(config):
    from simulator.driver import MATRIX_UNITS, SimulatedDriver

    if not set(config.option.chips) <= set(MATRIX_UNITS):
        raise pytest.UsageError(f"--chips takes {', '.join(MATRIX_UNITS)}")
    config.stash[DRIVER] = SimulatedDriver(config.option.chips[0])
    config.pluginmanager.register(Tally(config.option.least_kernels))


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if "target" not in item.fixturenames:
            return False
        chip, chips = item.callspec.params["target"].name, config.option.chips
        draw = zlib.crc32(item.nodeid.replace(chip, "").encode())
        return not config.option.deal or chip == chips[draw % len(chips)]

    items[:] = filter(is_wanted, items)


@pytest.fixture(autouse=True)
def simulated_launches(request, monkeypatch):
    """The metadata of each launch's compiled kernel. CPU tensors count as the chip's own."""
    from fasterattn.backends import triton as backend
    from fasterattn.kernels.program import Program

    driver, run = request.config.stash[DRIVER], Program.run
    driver.name, driver.launched = request.getfixturevalue("target").name, []

    def run_on_random_scratch(program, tensors, addresses, stream):
        """torch would fill it with -1, which the kernels take for padding."""
        noise = torch.Generator().manual_seed(0)
        scratch = torch.randint(256, (program.scratch_bytes,), dtype=torch.uint8, generator=noise)
        with monkeypatch.context() as patch:
            patch.setattr(program, "scratch_bytes", 0)
            run(program, [*tensors, scratch], [*addresses, scratch.data_ptr()], stream)

    monkeypatch.setattr(Program, "run", run_on_random_scratch)
    monkeypatch.setattr(backend, "_on_device", lambda work: contextlib.nullcontext())
    monkeypatch.setattr(backend, "_RUNS_IN_ORDER", True)
    yield driver.launched
    request.node.user_properties += {(kernel.hash, kernel.name) for kernel in driver.launched}


class Tally:
    """Counts the package's kernels that ran, from the reports of all of xdist's workers."""

    def __init__(self, least):
        self.least, self.names = least, {}  # by hash
        sources = "".join(path.read_text() for path in KERNELS.glob("*.py"))
        self.wanted = set(re.findall(r"\.launch\(\s*(\w+),", sources)) - {"kernel"}

    def pytest_runtest_logreport(self, report):
        self.names |= {key: name for key, name in report.user_properties if name in self.wanted}

    def pytest_sessionfinish(self, session):
        if hasattr(session.config, "workerinput"):
            return
        missing = sorted(self.wanted - set(self.names.values()))
        print(f"\n{len(self.names)} compiled kernels ran; never launched: {missing or 'none'}")
        if self.least is not None and (missing or len(self.names) < self.least):
            print(f"expected at least {self.least}, and every kernel among them")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
