"""`fasterattn info`, `check` and `bench`."""

import dataclasses
import json

import pytest
import torch
from processes import run_python

from fasterattn._bench.case import OURS
from fasterattn._bench.registry import SUITES
from fasterattn._bench.runner import Trial
from fasterattn._extension import extension
from fasterattn.backends import cpu
from fasterattn.cli import check, main

TINY = ["bench", "--only", "tiny", "--seconds", "0"]


@pytest.fixture
def faulty_kernel(monkeypatch):
    forward = cpu.forward

    def slightly_wrong(*arguments):
        output, statistics = forward(*arguments)
        return output.mul_(1.0001), statistics

    monkeypatch.setattr(cpu, "forward", slightly_wrong)
    monkeypatch.setattr(cpu, "forward_if_simple", lambda *_: None)


def test_info(capsys):
    assert main(["info"]) == 0
    assert extension.instruction_set() in capsys.readouterr().out
    assert main(["info", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["format_version"] == 1
    assert report["environment"]["torch"] == torch.__version__


def test_check_covers_every_instruction_set(capsys):
    assert main(["check", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"]
    assert {result["kernels"] for result in report["results"]} >= set(extension.instruction_sets())


def test_check_fails_on_a_mismatch(faulty_kernel, monkeypatch, capsys):
    monkeypatch.setenv("FASTERATTN_ISA", extension.instruction_set())
    assert main(["check"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def mismatches_of_check(dtype):
    """The problems and calls that `check` finds wrong."""
    found = check._check(extension.instruction_set(), dtype)["mismatches"]
    return {mismatch.partition(":")[0] for mismatch in found}


def test_check_catches_a_fault_in_the_fast_path(monkeypatch):
    fast = extension.forward_if_simple

    def slightly_wrong(*arguments):
        output = fast(*arguments)
        return None if output is None else output * 1.0001

    monkeypatch.setattr(extension, "forward_if_simple", slightly_wrong)
    assert mismatches_of_check("float32") == {"equal head sizes, inference", "decode, inference"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_check_catches_a_fault_in_the_stores_of_inference(dtype, monkeypatch):
    forward = extension.forward

    def skips_a_feature(problem, output, statistics, threads):
        forward(problem, output, statistics, threads)
        if statistics is None and output.dtype is getattr(torch, dtype):
            output[..., -1] = 0

    monkeypatch.setattr(extension, "forward", skips_a_feature)
    found = mismatches_of_check(dtype)
    assert {"packed, inference", "plain, top-k, inference"} <= found
    assert all(name.endswith("inference") for name in found)


def test_check_catches_a_fault_in_the_usual_training_call(monkeypatch):
    backward = cpu.backward

    def wrong_with_no_lse(problem, output, statistics, output_grad, lse_grad, with_bias_grad):
        output_grad = output_grad * 1.0001 if lse_grad is None else output_grad
        return backward(problem, output, statistics, output_grad, lse_grad, with_bias_grad)

    monkeypatch.setattr(cpu, "backward", wrong_with_no_lse)
    found = mismatches_of_check("float32")
    assert "plain, training" in found and all(name.endswith("training") for name in found)


def test_bench_prints_a_table_and_writes_json(tmp_path, capsys):
    assert main([*TINY, "--json", str(tmp_path / "results.json")]) == 0
    printed = capsys.readouterr()
    assert all(word in printed.out for word in ("speed-up", "sdpa", "textbook"))
    assert "[1/1] tiny-call" in printed.err
    report = json.loads((tmp_path / "results.json").read_text())
    ours, sdpa, _ = report["results"]
    assert report["format_version"] == 1
    assert sdpa["speedup"] == sdpa["seconds"] / ours["seconds"]
    assert 0 < ours["error"] < 1e-5


def test_bench_prints_nothing_but_json_when_asked(capsys):
    assert main([*TINY, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["results"]) == 3


def test_bench_does_not_time_a_wrong_result(faulty_kernel, capsys):
    assert main([*TINY, "--json"]) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out)["results"] == []
    assert "was not timed: fasterattn: error" in printed.err


def test_bench_reports_bad_arguments_in_a_line(tmp_path, capsys):
    (earlier := tmp_path / "earlier.json").write_text("kept")
    for arguments, message in [
        (["--json", str(earlier)], "already exists"),
        (["--json", str(tmp_path / "missing" / "results.json")], "cannot be written"),
        (["--only", "nonesuch"], "name of no case"),
        (["--seconds", "nan"], "--seconds must be"),
    ]:
        assert main(["bench", *arguments]) == 2
        [line] = capsys.readouterr().err.splitlines()
        assert message in line
    assert earlier.read_text() == "kept"


def test_python_dash_m():
    process = run_python("import runpy; runpy.run_module('fasterattn', run_name='__main__')")
    assert (process.returncode, "{info,check,bench,compare}" in process.stderr) == (2, True)


def test_case_names_are_distinct():
    names = [case.name for suite in SUITES if suite != "quick" for case in SUITES[suite]]
    assert len(set(names)) == len(names)


FAMILIES = {case.family: case for suite in ("core", "long", "modules") for case in SUITES[suite]}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_contender_solves_the_same_problem(family):
    case = FAMILIES[family]
    small = {"shape": (2, case.shape[1], min(case.shape[2], 320), 8), "keys": case.keys and 40}
    if hasattr(case, "peers"):
        small["peers"] = tuple(name for name in case.peers if name != "flex")  # slow to compile
    trial = Trial(dataclasses.replace(case, **small))
    assert next(iter(trial.contest.contenders)) == OURS
    assert trial.errors or "dropout" in family
    assert all(error < 100 * torch.finfo(case.dtype).eps for error in trial.errors.values())
