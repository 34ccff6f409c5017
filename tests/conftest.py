import gc
import importlib.util
import os
import zlib
from typing import NamedTuple

import pytest
import torch

# Triton reads this when kernels are defined, so it must be set before they are imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from fasterattn import backends
from fasterattn._core.extension import extension, using_instruction_set
from fasterattn._functional.normalise import describe
from fasterattn.testing import _verify

INTERPRETED_ONE_IN = 10


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Or each full collection would walk all of torch and transformers again."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


class Target(NamedTuple):
    """One implementation under test: an instruction set of the CPU, Triton, or a simulated chip."""

    name: str
    backend: str
    device: str

    @property
    def emulated(self):
        """Whether Triton's kernels run with no GPU, and so slowly."""
        return self.backend == "triton" and self.device == "cpu"

    @property
    def interpreted(self):
        return self.emulated and self.name == "triton"

    def require(self, *, dtype=None, head_size=0, large=False):
        """Skips what the target has no kernel for, or would take minutes to interpret."""
        if self.backend == "triton" and (dtype is torch.float64 or head_size > 256):
            pytest.skip("Triton has no kernel for this")
        if large and self.interpreted:
            pytest.skip("too large for Triton's interpreter")

    def place(self, x):
        """`x` on the target's device, with its strides."""
        if isinstance(x, tuple):
            return getattr(x, "_make", tuple)(self.place(item) for item in x)
        if self.device == "cpu" or not hasattr(x, "to") or getattr(x, "is_cuda", False):
            return x
        if not isinstance(x, torch.Tensor):
            return x.to(self.device)
        storage = x.new_empty(0).set_(x.untyped_storage()).to(self.device)
        return storage.as_strided(x.shape, x.stride(), x.storage_offset())

    def check(self, query, key, value, **options):
        """Asserts that results and gradients obey the tolerance rule."""
        self.require(dtype=query.dtype, head_size=max(query.shape[-1], value.shape[-1]))
        options = {name: self.place(option) for name, option in options.items()}
        found = _verify.compare(*self.place((query, key, value)), backend=self.backend, **options)
        assert [deviation for deviation in found if not deviation.passes] == []


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        targets = _targets(metafunc.config.getoption("chips", None))
        metafunc.parametrize("target", targets, indirect=True, ids=lambda target: target.name)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Triton's interpreter takes twenty times as long as an instruction set. Of each test's cases
    on it, all but the first and a fixed sample are slow."""
    sampled = set()
    for item in items:
        is_slow = item.get_closest_marker("download") is not None
        target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
        if isinstance(target, Target) and target.interpreted:
            is_drawn = zlib.crc32(item.nodeid.encode()) % INTERPRETED_ONE_IN == 0
            is_slow |= item.function in sampled and not is_drawn
            sampled.add(item.function)
        if is_slow:
            item.add_marker("slow")


def _targets(simulated_chips):
    if simulated_chips:
        return [Target(chip, "triton", "cpu") for chip in simulated_chips]
    targets = [Target(name, "cpu", "cpu") for name in extension.instruction_sets()]
    if importlib.util.find_spec("triton"):
        targets.append(Target("triton", "triton", "cuda" if torch.cuda.is_available() else "cpu"))
    return targets


@pytest.fixture
def target(request):
    """Runs a test on each instruction set of this machine, and on Triton; or on --chips."""
    if request.param.backend == "cpu":
        with using_instruction_set(request.param.name):
            yield request.param
    else:
        if request.param.interpreted:
            importlib.import_module("support.interpreter_patches")
        yield request.param


@pytest.fixture(autouse=True, scope="session")
def empty_cache_folder(tmp_path_factory):
    """Tiles that the user has tuned stay out of the tests, and of the processes that they start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTERATTN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """Fresh tensors and the kernels' scratch start as NaN, so that reading them shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)  # makes torch.empty fill with NaN
    extension.poison_scratch(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def kernel_calls(monkeypatch):
    """The (function name, Problem) of each call that reaches the CPU backend during the test."""
    calls, cpu = [], backends.kernels("cpu")

    def spy_on(name):
        function = getattr(cpu, name)

        def spy(problem, *arguments):
            calls.append((name, problem))
            return function(problem, *arguments)

        monkeypatch.setattr(cpu, name, spy)

    for name in ("forward", "backward", "weights", "top_k_indices"):
        spy_on(name)

    def spy_on_short_cut(name):
        function = getattr(cpu, f"{name}_if_simple")

        def spy(*given):
            if (result := function(*given)) is not None:
                names = "mask", "bias", "causal", "query_offset", "scale"
                names += ("precision",) if name == "forward" else ()
                options = dict(zip(names, given[3:], strict=False))
                calls.append((name, describe(*given[:3], **options)))
            return result

        monkeypatch.setattr(cpu, f"{name}_if_simple", spy)

    spy_on_short_cut("forward")
    spy_on_short_cut("backward")
    return calls
