"""Lets `fasterattn bench` and `tune` take Triton's interpreter for a GPU, at tiny sizes."""

import dataclasses
import importlib
from unittest import mock

import pytest
import torch

from fasterattn import backends
from fasterattn._bench.cases.flash import PagedCase
from fasterattn._bench.harness import runner
from fasterattn._bench.harness.timers import GpuTimer
from fasterattn.cli import bench, tune

CARD = "Pretend Card 80GB"


def tiny(case):
    """The same path through the kernels, at a size that the interpreter can do."""
    if isinstance(case, PagedCase):
        return dataclasses.replace(case, shape=(2, 2, 1, case.shape[3]), keys=40)
    if case.keys is not None:
        return dataclasses.replace(case, shape=(1, 2, 1, case.shape[3]), keys=40, key_heads=1)
    if not hasattr(case, "key_heads"):  # a packed batch
        return dataclasses.replace(case, shape=(2, 1, 32, case.shape[3]))
    heads = 1 if case.key_heads is None else 2
    length = 72 if case.family.startswith("masked_") else 24  # one row of tiles needs no list
    return dataclasses.replace(case, shape=(1, heads, length, case.shape[3]), key_heads=1)


def spoil_gradient(monkeypatch, name):
    """Makes the Triton backend's gradient of that operand a fifth too large."""
    kernels = backends.kernels("triton")
    backward = kernels.backward

    def wrong(*arguments):
        gradients = backward(*arguments)
        return gradients._replace(**{name: 1.2 * getattr(gradients, name)})

    monkeypatch.setattr(kernels, "backward", wrong)


def pretend_gpu(monkeypatch, cache_folder):
    """Returns the stand-in for Triton's timer. Stand-ins refuse what the real signatures would."""
    from fasterattn.kernels import tuning

    if not tuning.INTERPRETED:
        pytest.skip("there is a GPU, on which benchmarks/run_gpu.sh runs the real thing")
    importlib.import_module("support.interpreter_patches")
    monkeypatch.setenv("FASTERATTN_CACHE_DIR", str(cache_folder))
    monkeypatch.setattr(tuning, "_INTERPRETER", tuning.architecture()._replace(card=CARD))
    monkeypatch.setattr(tuning, "_tuned", {})
    monkeypatch.setattr(runner, "_LEAST_ROUNDS", 1)
    for command in (bench, tune):
        monkeypatch.setattr(command, "use_device", lambda name: torch.device("cpu"))
        monkeypatch.setattr(command, "timer_for", GpuTimer)

    def stand_in(owner, name, result=mock.DEFAULT):
        replacement = mock.create_autospec(getattr(owner, name))
        if result is not mock.DEFAULT:
            replacement.return_value = result
        monkeypatch.setattr(owner, name, replacement)
        return replacement

    for name in ("synchronize", "reset_peak_memory_stats", "CUDAGraph"):
        stand_in(torch.cuda, name)
    for name in ("stream", "graph"):
        stand_in(torch.cuda, name, mock.MagicMock(**{"__exit__.return_value": False}))
    monkeypatch.setattr(torch.cuda, "Stream", type("Stream", (), {}))
    stand_in(torch.cuda, "memory_allocated", 2**20)
    stand_in(torch.cuda, "max_memory_allocated", 3 * 2**20)
    return stand_in(importlib.import_module("triton.testing"), "do_bench", 0.25)
