"""`fasterattn bench` gives each peer its best form, or says that it has not."""

import importlib.util
import json
import os
import sys

import pytest
from support.processes import run_python

from fasterattn._bench.harness import mkl, processor
from fasterattn.cli import main

TINY = ["bench", "--only=tiny", "--seconds=0"]
SHAPE = ["bench", "--shape=1,2,24,16", "--seconds=0"]


def report(arguments, capsys):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.fixture
def pretend_processor(monkeypatch, tmp_path):
    def pretend(vendor, flags=""):
        (facts := tmp_path / "cpuinfo").write_text(f"vendor_id\t: {vendor}\nflags\t\t: {flags}\n")
        monkeypatch.setattr(processor, "_FACTS", facts)

    return pretend


@pytest.fixture
def held_back(pretend_processor):
    pretend_processor("AuthenticAMD")
    if mkl.state() != mkl.HELD_BACK:
        pytest.skip("torch has no MKL, or it has been told that the processor is Intel's")


def test_the_best_peer_is_the_fastest(capsys):
    ours, *peers = report(TINY, capsys)["results"]
    assert ours["best_peer"] == min(peers, key=lambda peer: peer["seconds"])["contender"]


def test_a_run_says_that_torch_at_its_best_is_missing(held_back, capsys):
    assert main(TINY) == 0
    assert "torch at its best is missing" in capsys.readouterr().out
    assert report(TINY, capsys)["results"][0]["mkl"] == mkl.HELD_BACK


def test_the_mkl_suite_alone_gets_mkl_at_its_best(held_back, capsys):
    preloaded = os.environ.get("LD_PRELOAD")
    results = report([*TINY, "--suite=core", "--suite=mkl"], capsys)["results"]
    assert {(result["family"], result["mkl"]) for result in results} == {
        ("tiny call", mkl.HELD_BACK),
        ("MKL tiny call", mkl.AT_ITS_BEST),
    }
    assert os.environ.get("LD_PRELOAD") == preloaded


def test_a_baseline_brings_back_its_mkl(held_back, tmp_path, capsys):
    assert main([*SHAPE, "--backward", "--best-mkl", f"--json={tmp_path / 'best.json'}"]) == 0
    assert "is missing" not in capsys.readouterr().out
    main([*SHAPE, "--backward", f"--baseline={tmp_path / 'best.json'}", "--json"])
    assert json.loads(capsys.readouterr().out)["results"][0]["mkl"] == mkl.AT_ITS_BEST


def test_no_row_is_called_mkl_if_that_cannot_be_had(held_back, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main([*TINY, "--suite=mkl", f"--json={tmp_path / 'results.json'}"]) == 2
    printed = capsys.readouterr()
    assert not printed.out and "needs a C++ compiler" in printed.err
    assert not (tmp_path / "results.json").exists()


@pytest.mark.parametrize("flags", ["avx512f", "avx512f amx_bf16 amx_tile"])
def test_users_with_amx_are_told(flags, pretend_processor, capsys):
    pretend_processor("GenuineIntel", flags)
    for command in (["info"], TINY):
        assert main(command) == 0
        printed = capsys.readouterr().out
        assert ("torch may win in bfloat16" in printed) == ("amx" in flags)
        assert "MKL" not in printed


def test_a_peer_that_is_not_installed_is_named(monkeypatch, capsys):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "openvino" else find_spec(name)
    )
    found = report(SHAPE, capsys)
    assert "openvino" not in {result["contender"] for result in found["results"]}
    assert any("not installed: openvino" in note for note in found["notes"])


def test_a_peer_that_is_built_for_another_torch_cannot_run(monkeypatch, tmp_path, capsys):
    (tmp_path / "zentorch.py").write_text("raise ImportError('built for another torch')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "zentorch", raising=False)
    ours = report(SHAPE, capsys)["results"][0]
    assert ours["unavailable"] == {"zentorch": "built for another torch"}


@pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="OpenVINO is optional")
def test_openvino_runs_without_its_telemetry(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('it was imported')")
    process = run_python(
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); from fasterattn.cli import main\n"
        f"sys.exit(main({[*SHAPE, '--window=5', '--json']}))"
    )
    assert process.returncode == 0, process.stderr
    errors = {r["contender"]: r["error"] for r in json.loads(process.stdout)["results"]}
    assert errors["openvino"] < 1e-5
