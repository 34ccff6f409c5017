"""`fasterattn check`, with a simulated chip for its GPU."""

import json

import pytest
import torch
from gpu.rehearsal import spoil_gradient

from fasterattn.backends import triton as backend
from fasterattn.cli import check, main
from fasterattn.cli.check import cases


@pytest.fixture(autouse=True)
def gpu_alone(target, monkeypatch):
    monkeypatch.setattr(check, "_has_gpu_to_check", lambda: True)
    monkeypatch.setattr(check, "_GPU_DEVICE", "cpu")
    monkeypatch.setattr(check.extension, "instruction_sets", list)
    monkeypatch.delenv("FASTERATTN_ISA", raising=False)


def test_the_short_set(simulated_launches, monkeypatch, capsys):
    assert main(["check", "--json"]) == 0
    printed, steps = capsys.readouterr(), len(cases.SHORT_SET)
    results = json.loads(printed.out)["results"]
    assert [(x["kernels"], getattr(torch, x["dtype"]).itemsize) for x in results] == [
        ("triton", 2), ("triton", 2), ("triton", 4),
    ]  # fmt: skip
    assert all(f"[{step + 1}/{steps}] triton" in printed.err for step in range(steps))
    assert "--full" in printed.err
    assert 35 <= len({kernel.hash for kernel in simulated_launches}) <= 45

    spoil_gradient(monkeypatch, "key")
    prepare = backend.prepare_step
    monkeypatch.setattr(
        backend, "prepare_step", lambda x, *rest: prepare(x._replace(sin=-x.sin), *rest)
    )
    assert main(["check"]) == 1
    table = " ".join(capsys.readouterr().out.split())
    assert "key gradient is off" in table and "key cache is off" in table
