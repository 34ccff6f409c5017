"""`fasterattn check --function`."""

import json
import sys

import pytest

from fasterattn.cli import main
from fasterattn.cli.check import function
from fasterattn.testing._cases import CASES

SOURCE = """
import ctypes
import os
import sys

from torch.nn.functional import scaled_dot_product_attention as sdpa

print("importing")


class Kernels:
    def noisy(*operands, **options):
        print("from Python")
        os.write(1, b"from a child process")
        ctypes.CDLL(None).printf(b"from C")
        return sdpa(*operands, **options)


def simple(query, key, value):
    return sdpa(query, key, value).detach()


def never_causal(query, key, value, is_causal=False):
    return sdpa(query, key, value)


def refuses(*operands, **options):
    raise NotImplementedError("needs [/bold] a GPU")


def crashes(query, key, value, is_causal=False):
    return query[len(query)] if is_causal else sdpa(query, key, value)


def exits(*operands, **options):
    sys.exit(0)
"""


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    (tmp_path / "users_kernel.py").write_text(SOURCE)
    (tmp_path / "users_typo.py").write_text("def f(:\n")
    (tmp_path / "users_script.py").write_text("raise SystemExit(0)\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(function, "CASES", {x: CASES[x] for x in ("short", "causal")})
    path = [*sys.path]
    yield
    sys.modules.pop("users_kernel", None)
    assert sys.path == path


def check(name, *flags):
    return main(["check", "--function", f"users_kernel:{name}", *flags])


def test_json_is_not_spoilt_by_a_function_that_prints(capfd):
    assert check("Kernels.noisy", "--json", "--device", "cpu") == 0
    printed = capfd.readouterr()
    assert all(x in printed.err for x in ("importing", "from Python", "from a child", "from C"))
    report = json.loads(printed.out)
    assert report["passed"] and report["format_version"] == 1 and report["device"] == "cpu"
    assert len(report["results"]) == 2 * 4 * 2
    assert report["results"][0] == {
        "case": "short", "dtype": "float32", "call": "forward", "status": "ok", "reasons": [],
    }  # fmt: skip


def test_what_is_unsupported_is_listed_with_its_reason(capsys):
    assert check("simple", "--dtype", "float16") == 0
    printed = capsys.readouterr().out
    assert "Unsupported (short): no backward pass" in printed
    assert "Unsupported (causal): TypeError: simple() got an unexpected keyword" in printed
    assert printed.endswith(
        "matches the reference on cpu: 1 ok, 0 mismatch, 0 crash, 3 unsupported.\n"
    )


def test_a_mismatch(capsys):
    assert check("never_causal", "--dtype", "float32") == 1
    assert "Mismatch (causal, float32, forward): output is off by" in capsys.readouterr().out
    assert check("never_causal", "--dtype", "float32", "--json") == 1
    assert json.loads(capsys.readouterr().out)["passed"] is False


@pytest.mark.parametrize(
    ("name", "verdict", "reason"),
    [
        ("refuses", "refuses every case", "[/bold] a GPU"),
        ("exits", "CRASHES", "Exit: 0"),
        ("crashes", "CRASHES on cpu: 2 ok, 0 mismatch, 2 crash", "Crash (causal): IndexError"),
    ],
)
def test_a_crash_fails_and_so_does_refusing_every_case(name, verdict, reason, capsys):
    assert check(name, "--dtype", "float32") == 1
    printed = capsys.readouterr().out
    assert verdict in printed and reason in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--function=", "must be MODULE:NAME"),
        ("--function users_kernel", "must be MODULE:NAME"),
        ("--function users_kernel.py:simple", "must be MODULE:NAME"),
        ("--function users_absent:f", "cannot import users_absent: No module named"),
        ("--function users_typo:f", "cannot import users_typo: invalid syntax"),
        ("--function users_script:f", "exits when it is imported"),
        ("--function math:absent", "cannot find absent in math"),
        ("--function math:pi", "math:pi is float, expected a function"),
        ("--function math:exp --device tpu", "--device must be cpu, cuda or cuda:N"),
        ("--device cpu", "need --function"),
        ("--dtype float32", "need --function"),
    ],
)
def test_bad_input_gets_one_line(flags, message, capsys):
    assert main(["check", *flags.split()]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out
