"""The GPU benchmarks at tiny sizes, so that their first run on a GPU is not spent on typos."""

import argparse
import dataclasses
import functools
import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
from gpu.rehearsal import pretend_gpu, spoil_gradient, tiny

import fasterattn
from fasterattn import backends
from fasterattn._bench.cases import gpu
from fasterattn._bench.cases.suites import SUITES
from fasterattn._bench.harness import report
from fasterattn.cli import bench, main

ROOT = Path(__file__).parents[2]
GPU_SUITES = {suite for suite in SUITES if suite.startswith("gpu-")} - {"gpu-core"}


@pytest.fixture
def run_tiny(monkeypatch, tmp_path, capsys):
    """A function that benchmarks some cases, and gives the exit status, records and messages."""
    pretend_gpu(monkeypatch, tmp_path)
    # Peers are traced, but do not wait for a C++ compiler.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))

    def run(cases):
        monkeypatch.setitem(SUITES, "gpu-core", [tiny(case) for case in cases])
        status = main(["bench", "--device=cuda", "--seconds=0", "--json"])
        printed = capsys.readouterr()
        return status, json.loads(printed.out)["results"], printed.err

    return run


def first(family):
    return next(
        case for suite in sorted(GPU_SUITES) for case in SUITES[suite] if case.family == family
    )


@pytest.mark.parametrize("suite", sorted(GPU_SUITES))
@pytest.mark.slow
def test_every_family_is_checked_and_timed(suite, run_tiny):
    families = {case.family: case for case in SUITES[suite] if case not in gpu.PAGED}
    # Forward and backward together also check the forward pass alone.
    cases = [case for family, case in families.items() if f"{family}+backward" not in families]
    status, results, messages = run_tiny(cases)
    assert status == 0, messages
    for case, (ours, *others) in zip(cases, report.by_case(results), strict=True):
        assert ours["contender"] == "fasterattn" and ours["tflops"] > 0
        assert ours["peak_bytes"] == 2 * 2**20
        assert {peer["contender"] for peer in others} | ours["unavailable"].keys() == {*case.peers}
        # On a CPU, SDPA has only its flash backend, and FlexAttention has no backward pass.
        assert ours["unavailable"].keys() <= {
            "sdpa-cudnn",
            "sdpa-efficient",
            *["flex"] * case.backward,
        }
        for result in (ours, *others):
            assert result["floor"] == case.floors.get(result["contender"])
            # Of these cases' peers, one is dense, and the others rank scores rounded to bfloat16.
            if result is ours or not case.family.startswith(("top", "indices")):
                assert result["error"] < 100 * torch.finfo(case.dtype).eps


def test_paged_decoding_is_checked_and_timed(run_tiny, monkeypatch, kernel_calls):
    monkeypatch.setattr(backends, "choose", lambda *_: "triton")
    cases = first("paged decode, even, wall clock"), first("paged decode, uneven, graph replay")
    status, results, messages = run_tiny(cases)
    assert status == 0, messages
    assert [problem for _, problem in kernel_calls if problem.page_table is not None] == []
    even, uneven = report.by_case(results)
    assert {"contiguous", "sdpa-gathered"} < {result["contender"] for result in even}
    assert [result["clock"] for result in uneven] == ["replay"] * 2


def test_decoding_is_timed_on_both_clocks_and_plots(run_tiny):
    _, results, _ = run_tiny([first("decode, wall clock"), first("decode, graph replay")])
    wall, replay = (group[0] for group in report.by_case(results))
    assert (wall["clock"], replay["clock"], replay["seconds"]) == ("wall", "replay", 0.25e-3)
    figure = fasterattn.plot.scaling({"format_version": 1, "results": results})
    assert figure.axes[2].lines[0].get_xydata().tolist() == [[40, 0.25]]
    table = report.to_table([result | {"device": "cuda:0"} for result in results])
    assert table.columns[-1].header == "TFLOP/s"


@pytest.mark.parametrize(
    "family", ["dense forward+backward", "dense training forward", "packed batch forward+backward"]
)
def test_a_wrong_gradient_is_not_timed(family, run_tiny, monkeypatch):
    spoil_gradient(monkeypatch, "key")
    status, results, messages = run_tiny([first(family)])
    assert (status, results) == (1, [])
    assert "was not timed: key gradient" in messages


def test_a_cpu_case_runs_on_triton_without_its_floors(run_tiny, kernel_calls):
    case = next(case for case in SUITES["core"] if case.family == "tiny call")
    wide = dataclasses.replace(case, family="wide", dtype=torch.float64)
    status, results, messages = run_tiny([case, wide])
    assert (status, kernel_calls) == (0, [])
    assert [(result["floor"], result["ceiling_share"]) for result in results] == [(None, None)] * 3
    assert "Triton has no float64 kernel" in messages


def run_script(folder, *sections, python_does=":", **environment):
    """The process, and each command that it gave to a stand-in for Python."""
    python, log = folder / "python", folder / "commands"
    python.write_text(f'#!/bin/sh\necho "$*" >> {log}\n{python_does}\n')
    python.chmod(0o755)
    log.touch()
    process = subprocess.run(
        [ROOT / "benchmarks/run_gpu.sh", folder / "out", *sections],
        env=os.environ | {"PYTHON": str(python), **environment},
        capture_output=True,
        text=True,
    )
    return process, [line.split() for line in log.read_text().splitlines()]


def outcomes(process):
    return [line.split()[:2] for line in process.stdout.partition("== summary\n")[2].splitlines()]


def test_the_script_runs_every_gpu_suite(tmp_path):
    process, (build, check, *benchmarks, tests) = run_script(tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    assert build[0] == "setup.py"
    for command in (check, tests):
        paths = [ROOT / word for word in command if word.startswith("tests/")]
        assert paths and all(path.exists() for path in paths)
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    parsed = [parser.parse_args(command[3:]) for command in benchmarks]
    assert {(*each.suite, each.device) for each in parsed} == {(s, "cuda") for s in GPU_SUITES}


def test_the_script_goes_on_past_a_failure_and_an_overrun(tmp_path):
    process, _ = run_script(
        tmp_path, "dense", "decode", "tune", TOTAL_SECONDS="40",
        python_does='case "$*" in *gpu-dense*) exit 1 ;; *gpu-decode*) exec sleep 60 ;; esac',
    )  # fmt: skip
    assert process.returncode == 1
    assert outcomes(process) == [["dense", "FAILED"], ["decode", "OUT-OF-TIME"], ["tune", "ok"]]


def test_the_script_refuses_an_unknown_section_before_it_starts(tmp_path):
    process, commands = run_script(tmp_path, "build", "nonesuch")
    assert (process.returncode, commands) == (2, [])
    assert "no section is called 'nonesuch'" in process.stderr
