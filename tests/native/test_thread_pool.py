"""The threads of a build without OpenMP: the pool alone, and an extension that is linked to it."""

import importlib.util
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.inputs import operands
from support.processes import output_of

from fasterattn import _C, attention, attention_weights
from fasterattn.backends import cpu

ROOT = Path(__file__).resolve().parents[2]
SCENARIOS = Path(__file__).with_name("pool_scenarios.cpp")

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or forks")


@pytest.fixture(scope="module")
def scenario_program(tmp_path_factory):
    program = tmp_path_factory.mktemp("pool") / "scenarios"
    compiler, flags = os.environ.get("CXX", "c++"), os.environ.get("CXXFLAGS", "")
    command = shlex.split(f"{compiler} -std=c++17 -pthread -Wall -Wextra {flags}")
    sources = [SCENARIOS, "runtime/parallel.cpp", "runtime/threads_pool.cpp"]
    subprocess.run([*command, "-I.", *sources, "-o", program], cwd=ROOT / "csrc", check=True)
    return program


@pytest.mark.parametrize("scenario", re.findall(r'\{"(\w+)", \1\}', SCENARIOS.read_text()))
def test_scenario(scenario_program, scenario):
    process = subprocess.run([scenario_program, scenario], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")


@pytest.fixture(scope="module")
def pool_library(tmp_path_factory):
    """The extension without OpenMP. With a copy of `make build`'s objects, one file is compiled."""
    folder = tmp_path_factory.mktemp("extension")
    objects = ROOT / f"build/temp.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
    if objects.exists():
        shutil.copytree(objects, folder / "objects")
    places = ["--build-temp", folder / "objects", "--build-lib", folder]
    subprocess.run(
        [sys.executable, "setup.py", "--quiet", "build_ext", *places],
        cwd=ROOT,
        env=os.environ | {"FASTERATTN_OPENMP": "0"},
        check=True,
    )
    (library,) = folder.glob("fasterattn/_C.*")
    return library


def output_with(library, code):
    """Of `code`, in a fresh interpreter whose fasterattn has that extension."""
    start = f"""
        import importlib.util, os, pathlib, sys, torch
        spec = importlib.util.spec_from_file_location("fasterattn._C", {str(library)!r})
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
        import fasterattn

        def worker_ticks():
            stats = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/stat")]
            return [int(stat.split()[13]) for stat in stats if "(fasterattn)" in stat]
    """
    return output_of(textwrap.dedent(start) + textwrap.dedent(code))


def every_pass():
    """Between them, these calls reach each place where the kernels use threads."""
    torch.manual_seed(0)
    inputs = [x.requires_grad_() for x in operands(300, 1100, batch=2, heads=4, key_heads=1)]
    query, key, value = inputs
    bias = torch.randn(300, 1100, 4).permute(2, 0, 1).requires_grad_()
    options = {"mask": torch.rand(300, 1100) < 0.5, "bias": bias}
    with torch.no_grad():
        results = [attention(*inputs), attention_weights(query, key, **options)]
        results.append(attention(query[:, :, :8], key, value))
    for top_k in (None, 30):
        output = attention(*inputs, top_k=top_k, dropout_p=0.1, **options)
        results += [output, *torch.autograd.grad(output.square().sum(), [*inputs, bias])]
    return [*results, *torch.autograd.grad(attention(*inputs).square().sum(), inputs)]


@pytest.mark.skipif(not _C.OPENMP, reason="there is no OpenMP build to compare with")
def test_the_bits_are_those_of_the_openmp_build(pool_library, request):
    spec = importlib.util.spec_from_file_location("pool._C", pool_library)
    pool = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(pool)
    assert not pool.OPENMP
    pool.set_instruction_set(_C.instruction_set())
    pool.poison_scratch(True)
    names = "forward", "forward_if_simple", "weights", "backward"
    entries = {name: mock.Mock(wraps=getattr(pool, name)) for name in names}

    previous = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(previous))
    for count in (2, 7):
        torch.set_num_threads(count)
        expected = every_pass()
        short_cut = mock.patch.object(cpu, "forward_if_simple", entries["forward_if_simple"])
        with mock.patch.multiple(_C, **entries), short_cut:
            torch.testing.assert_close(every_pass(), expected, rtol=0, atol=0)
    assert all(entry.called for entry in entries.values())


@linux_only
def test_workers_follow_torch_and_do_the_work(pool_library):
    counts, report = output_with(pool_library, """
        from fasterattn.cli import main
        x = torch.randn(1, 8, 1024, 64)
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            for _ in range(2000):  # until each worker has used more time than waking could take
                fasterattn.attention(x, x, x)
                if all(ticks >= 10 for ticks in worker_ticks()):
                    print(len(worker_ticks()), end=" ")
                    break
        print()
        main(["info", "--json"])
    """).split("\n", 1)  # fmt: skip
    assert counts.split() == ["0", "1", "2"]
    facts = json.loads(report)["environment"]
    assert (facts["openmp"], facts["threads"]) == ("no: the kernels use their own thread pool", 3)


@linux_only
def test_a_forked_child_and_an_exit_handler_have_workers(pool_library):
    assert output_with(pool_library, """
        import atexit, signal
        torch.set_num_threads(3)
        x = torch.randn(1, 4, 300, 16)
        expected = fasterattn.attention(x, x, x).tolist()

        @atexit.register
        def report():
            print(fasterattn.attention(x, x, x).tolist() == expected, len(worker_ticks()))

        if os.fork() == 0:
            signal.alarm(120)
        else:
            print(os.wait()[1])
    """).splitlines() == ["True 2", "0", "True 2"]  # fmt: skip


@linux_only
def test_running_out_of_threads_is_an_error_that_leaves_the_pool_usable(pool_library):
    assert output_with(pool_library, """
        import resource
        x = torch.ones(1, 4, 256, 16)
        torch.set_num_threads(64)
        size = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (size + 2**25, limits[1]))  # a few threads' stacks
        try:
            fasterattn.attention(x, x, x)
        except RuntimeError as error:
            resource.setrlimit(resource.RLIMIT_AS, limits)
            print("torch.set_num_threads" in str(error), fasterattn.attention(x, x, x).equal(x))
    """) == "True True"  # fmt: skip


@pytest.fixture
def planned_build(tmp_path, monkeypatch):
    """The ninja file for a compiler that refuses OpenMP, as Apple's does. Ninja is not run."""
    compiler = tmp_path / "c++"
    real = os.environ.get("CXX", "c++")
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac\nexec {real} "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    run = subprocess.run
    monkeypatch.setattr(
        subprocess, "run", lambda line, **options: "-C" in line or run(line, **options)
    )

    def plan(setting):
        monkeypatch.setenv("FASTERATTN_OPENMP", setting)
        runpy.run_path(str(ROOT / "csrc/build_plan.py"))["build"](
            SCENARIOS, tmp_path / "x", tmp_path
        )
        return (tmp_path / "build.ninja").read_text()

    return plan


def test_a_compiler_without_openmp_gets_the_pool(planned_build, capsys):
    plan = planned_build("")
    assert "threads_pool.cpp" in plan
    assert "threads_openmp" not in plan and "-fopenmp" not in plan
    assert "own thread pool" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("setting", "message"), [("1", "has no OpenMP"), ("no", "expected 0 or 1")]
)
def test_a_setting_that_cannot_be_met_stops_the_build(planned_build, setting, message):
    with pytest.raises(SystemExit, match=message):
        planned_build(setting)
