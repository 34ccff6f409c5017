"""`fasterattn info`, `check` and `bench`."""

import dataclasses
import importlib.util
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.processes import run_python

from fasterattn._bench import peers
from fasterattn._bench.cases import calls
from fasterattn._bench.cases.suites import SUITES
from fasterattn._bench.harness.case import OURS
from fasterattn._bench.harness.runner import Trial
from fasterattn._core.extension import extension
from fasterattn.backends import cpu
from fasterattn.cli import check, main
from fasterattn.cli._arguments import use_device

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


@pytest.mark.slow
def test_check_covers_every_instruction_set(capsys):
    assert main(["check", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passed"]
    assert {result["kernels"] for result in report["results"]} >= set(extension.instruction_sets())


def test_check_fails_on_a_mismatch(faulty_kernel, monkeypatch, capsys):
    monkeypatch.setenv("FASTERATTN_ISA", extension.instruction_set())
    assert main(["check"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_check_full_gives_a_gpu_every_case_of_the_cpu(monkeypatch, capsys):
    compared = {"cpu": [], "triton": []}

    def record(backend, query, gradients, return_lse, **options):
        compared[backend].append((query.dtype, query.shape, gradients, return_lse, *options))
        return []

    monkeypatch.setenv("FASTERATTN_ISA", extension.instruction_set())
    monkeypatch.setattr(check, "_has_gpu_to_check", lambda: True)
    monkeypatch.setattr(check, "_GPU_DEVICE", "cpu")
    monkeypatch.setattr(check._verify, "compare", record)
    monkeypatch.setattr(check.cases, "step_deviations", lambda *_: [])
    assert main(["check", "--full"]) == 0
    assert compared["triton"] == [x for x in compared["cpu"] if x[0] is not torch.float64] != []
    progress = capsys.readouterr().err
    assert "triton float16 packed, top-k" in progress and "triton float32 step on a" in progress


def test_check_full_is_refused_with_a_function(capsys):
    assert main(["check", "--full", "--function", "math:sin"]) == 2
    assert "--full is for our own kernels" in capsys.readouterr().err


def mismatches_of_check(dtype):
    """The problems and calls that `check` finds wrong."""
    found = check._check(extension.instruction_set(), dtype)["mismatches"]
    return {mismatch.partition(":")[0] for mismatch in found}


def test_check_catches_a_fault_in_the_fast_path(monkeypatch):
    fast = extension.forward_if_simple

    def slightly_wrong(*arguments):
        output = fast(*arguments)
        return output * 1.0001 if isinstance(output, torch.Tensor) else output

    monkeypatch.setattr(cpu, "forward_if_simple", slightly_wrong)
    assert mismatches_of_check("float32") == {
        f"{name}, inference" for name in ("head size 128", "decode", "long")
    }


def test_check_catches_a_broken_promise_of_precision(monkeypatch):
    fast = extension.forward_if_simple
    monkeypatch.setattr(
        cpu, "forward_if_simple", lambda *x: fast(*x) * 1.003 if x[-1] == "high" else fast(*x)
    )
    assert mismatches_of_check("float32") == {
        f"{name}, high precision, inference" for name in ("causal", "bias")
    }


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

    def wrong_with_no_lse(problem, saved, output_grad, lse_grad, with_bias_grad):
        output_grad = output_grad * 1.0001 if lse_grad is None else output_grad
        return backward(problem, saved, output_grad, lse_grad, with_bias_grad)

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


def test_the_json_of_bench_survives_a_peer_that_prints_and_gives_nan(monkeypatch, capsys):
    def peer(query, *_):
        print("compiling")
        return lambda: query * math.nan

    monkeypatch.setitem(peers.PEERS, "sdpa", peer)
    assert main([*TINY, "--json"]) == 0
    results = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["results"]
    assert (results[1]["contender"], results[1]["error"]) == ("sdpa", None)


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
        (["--suite", "gpu-dense"], "add --device cuda"),
    ]:
        assert main(["bench", *arguments]) == 2
        [line] = capsys.readouterr().err.splitlines()
        assert message in line
    assert earlier.read_text() == "kept"


def test_bench_keeps_every_field_of_format_1(capsys):
    released = json.loads((Path(__file__).parents[1] / "data/bench-format-1.json").read_text())
    assert main([*TINY, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["environment"].keys() >= released["environment"].keys()
    for new, old in zip(report["results"], released["results"][:3], strict=True):
        assert all(
            (new[field] is None) == (old[field] is None) for field in old if field != "floor"
        )
    assert [result["floor"] for result in report["results"]] == [None, 1.0, None]


def test_bench_names_a_peer_that_cannot_run(monkeypatch, capsys):
    def refuse(*_):
        raise RuntimeError("no kernel\nand a long explanation")

    monkeypatch.setitem(peers.PEERS, "sdpa", refuse)
    assert main([*TINY, "--json"]) == 0
    ours, textbook = json.loads(capsys.readouterr().out)["results"]
    assert (ours["unavailable"], textbook["contender"]) == ({"sdpa": "no kernel"}, "textbook")
    assert main(TINY) == 0
    assert "cannot run" in capsys.readouterr().out


def test_an_interrupted_bench_keeps_its_results(monkeypatch, tmp_path, capsys):
    path, run = tmp_path / "results.json", Trial.run

    def interrupt_the_second(trial, seconds):
        if path.read_text():
            raise KeyboardInterrupt
        return run(trial, seconds)

    monkeypatch.setattr(Trial, "run", interrupt_the_second)
    assert main(["bench", "--suite=sweep", "--only=length", "--seconds=0", f"--json={path}"]) == 130
    assert {result["case"] for result in json.loads(path.read_text())["results"]} == {
        "length-1x8x1x64"
    }
    assert "1,8,1,64" in capsys.readouterr().out


@pytest.fixture
def gpus(monkeypatch):
    """A function that makes torch report so many GPUs, and returns those made current after."""

    def pretend(count):
        made_current = []
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "set_device", made_current.append)
        return made_current

    return pretend


@pytest.mark.parametrize(
    "command", [["bench"], ["tune"], ["compare", "never-loaded"]], ids=" ".join
)
@pytest.mark.parametrize(
    ("count", "device", "message"),
    [
        (0, "cuda", "--device cuda needs a GPU"),
        (2, "cuda:2", "the last GPU is cuda:1"),
        (2, "cuda:256", "the last GPU is cuda:1"),  # torch.device takes this for cuda:0
        *((2, name, "must be cpu, cuda or cuda:N") for name in ("gpu", "mps", "cuda:-1", "")),
    ],
)
def test_a_bad_device_gets_one_line(command, count, device, message, gpus, capsys):
    gpus(count)
    assert main([*command, "--device", device]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_tune_needs_a_gpu(gpus, capsys):
    gpus(0)
    assert main(["tune"]) == main(["tune", "--device", "cpu"]) == 2
    assert ["GPU" in line for line in capsys.readouterr().err.splitlines()] == [True, True]


def test_the_chosen_gpu_becomes_current(gpus):
    pytest.importorskip("triton")
    made_current = gpus(2)
    chosen = [str(use_device(name)) for name in (None, "cuda:1", "cpu")]
    assert (chosen, made_current) == (["cuda:0", "cuda:1", "cpu"], [0, 1])
    gpus(0)
    assert use_device(None) == torch.device("cpu")


def test_a_gpu_needs_triton(gpus, monkeypatch, capsys):
    gpus(1)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert main(["bench", "--device", "cuda"]) == 2
    assert "needs Triton" in capsys.readouterr().err


def test_python_dash_m():
    process = run_python("import runpy; runpy.run_module('fasterattn', run_name='__main__')")
    assert (process.returncode, "{info,check,bench,compare,tune}" in process.stderr) == (2, True)


@pytest.mark.parametrize("start", [["-m", "fasterattn"], ["./fasterattn"]], ids=" ".join)
def test_a_bad_instruction_set_gets_one_line(start, tmp_path):
    # As pip's script starts.
    (tmp_path / "fasterattn").write_text("from fasterattn.cli import main")
    process = subprocess.run(
        [sys.executable, *start, "info", "--json"], cwd=tmp_path,
        env=os.environ | {"FASTERATTN_ISA": "mmx"}, capture_output=True, text=True,
    )  # fmt: skip
    [line] = process.stderr.splitlines()
    assert (process.returncode, process.stdout) == (2, "")
    assert line.startswith("fasterattn: FASTERATTN_ISA is 'mmx', expected")


def test_case_names_are_distinct():
    selections = {"quick", "gpu-core"}
    names = [case.name for suite in SUITES.keys() - selections for case in SUITES[suite]]
    assert len(set(names)) == len(names)


FAMILIES = {
    case.family: case for suite in ("core", "long", "flash", "modules") for case in SUITES[suite]
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_contender_solves_the_same_problem(family):
    case = FAMILIES[family]
    small = {"shape": (2, case.shape[1], min(case.shape[2], 320), 8), "keys": case.keys and 40}
    if hasattr(case, "peers"):
        small["peers"] = tuple(name for name in case.peers if name != "flex")  # slow to compile
    trial = Trial(dataclasses.replace(case, **small))
    assert next(iter(trial.contest.contenders)) == OURS
    assert not trial.contest.unavailable
    assert trial.errors or "dropout" in family
    assert all(error < 100 * torch.finfo(case.dtype).eps for error in trial.errors.values())


PLACED = {case.family: case for case in (*SUITES["gpu-masks"], *SUITES["gpu-variants"])} | FAMILIES


@pytest.mark.parametrize("family", PLACED)
def test_a_case_is_made_on_the_device_that_is_asked_for(family, monkeypatch):
    """Meta tensors stand for a GPU's: an operation that mixes them with the CPU's raises."""
    case = PLACED[family]
    if isinstance(case, calls.CallCase):
        names = ["sdpa"] if getattr(case, "key_heads", None) else ["sdpa", "textbook"]
        sparse = "SparseMask" in family or "Longformer" in family  # to_dense needs real data
        case = dataclasses.replace(case, peers=() if sparse else tuple(names))
    monkeypatch.setattr(calls, "_MOST_COUNTED_PAIRS", 0)  # counting reads a mask
    case = dataclasses.replace(case, shape=(2, case.shape[1], min(case.shape[2], 64), 8))
    contest = case.prepare(torch.device("meta"), "cpu")
    assert not contest.unavailable
    for call in contest.contenders.values():
        result = call()
        assert (result[0] if isinstance(result, tuple) else result).is_meta
