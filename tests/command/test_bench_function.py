"""`fasterattn bench --shape ... --function`."""

import json
import sys

import pytest

from fasterattn.cli import main

SOURCE = """
import os

from torch.nn.functional import scaled_dot_product_attention as sdpa


def right(*operands, **options):
    import raced_lazily

    os.write(1, b"compiling")
    return sdpa(*operands, **options)


def plain(query, key, value):
    return sdpa(query, key, value)


def ignores_the_mask(query, key, value, attn_mask):
    return sdpa(query, key, value)


def one_bad_row(*operands):
    output = sdpa(*operands)
    output[1, 2, 101] *= 1.01
    return output


def bad_gradient(query, key, value):
    if key.requires_grad:
        key = key.detach() + 1.01 * (key - key.detach())
    return sdpa(query, key, value)


def no_backward(*operands):
    return sdpa(*operands).detach()


def in_place(query, key, value):
    return sdpa(query.mul_(0.25), key, value, scale=1)


def in_bfloat16(*operands):
    return sdpa(*(x.bfloat16() for x in operands)).float()


def transposed(*operands):
    return sdpa(*operands).transpose(1, 2)
"""


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    (tmp_path / "raced.py").write_text(SOURCE)
    (tmp_path / "raced_lazily.py").touch()
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("raced", "raced_lazily"):
        sys.modules.pop(name, None)


def bench(name, flags):
    common = "--shape=2,4,200,16", f"--function=raced:{name}", "--seconds=0", "--json"
    return main(["bench", *common, *flags.split()])


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("plain", "--dtype bfloat16"),
        ("right", "--causal --key-heads 2 --backward"),
        ("right", "--padding 0.4 --bias --causal --keys 230 --backward"),
        ("in_bfloat16", "--precision low"),
    ],
)
def test_a_right_function_is_timed(name, flags, capfd):
    assert bench(name, flags) == 0
    ours, theirs, *_ = json.loads(capfd.readouterr().out)["results"]
    assert theirs["contender"] == f"raced:{name}" and theirs["error"] < 0.02
    assert theirs["speedup"] == theirs["seconds"] / ours["seconds"]


@pytest.mark.parametrize(
    ("name", "flags", "reason"),
    [
        ("ignores_the_mask", "--padding 0.2", "raced:ignores_the_mask: error"),
        ("one_bad_row", "", "raced:one_bad_row: error"),
        ("bad_gradient", "--backward", "key gradient: error"),
        ("no_backward", "--backward", "does not require grad"),
        ("in_place", "", "changes its operands"),
        ("in_bfloat16", "", "raced:in_bfloat16: error"),
        ("in_bfloat16", "--precision high", "raced:in_bfloat16: error"),
        ("transposed", "", "its output has shape"),
        ("plain", "--causal", "raised TypeError: plain() got an unexpected keyword"),
    ],
)
def test_a_wrong_function_is_not(name, flags, reason, capsys):
    assert bench(name, flags) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out)["results"] == []
    assert reason in printed.err and "Traceback" not in printed.err
