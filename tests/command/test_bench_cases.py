"""Choosing what `fasterattn bench` times: `--shape` and `--only`."""

import argparse
import json
from dataclasses import replace

import pytest
import torch
from support.rounding import no_guard

from fasterattn._bench.cases.suites import SUITES
from fasterattn._bench.harness.case import WrongResult
from fasterattn._core.extension import extension
from fasterattn.backends import cpu
from fasterattn.cli import bench, main
from fasterattn.cli.bench import choosing


def chosen(*flags, on_gpu=False):
    bench.add_arguments(parser := argparse.ArgumentParser())
    return choosing.chosen(parser.parse_args(flags), on_gpu, None)


@pytest.mark.parametrize(
    ("flags", "family"),
    [
        ("", "float32, forward"),
        ("--causal", "float32, causal, forward"),
        ("--keys 70 --causal", "float32, causal, forward"),
        ("--keys 9 --key-heads 2", "float32, 2 key heads, forward"),
        ("--window 5 --dtype bfloat16", "bfloat16, window 4,0, forward"),
        ("--window 3,2 --keys 50 --dtype float16", "float16, window 3,2, forward"),
        ("--top-k 4 --causal --backward", "float32, causal, k=4, forward+backward"),
        ("--padding 0.3", "float32, 30% padding, forward"),
        ("--bias --causal --backward", "float32, causal, bias, forward+backward"),
        ("--padding .6 --bias --causal", "float32, causal, 60% padding, bias, forward"),
        (
            "--padding .1 --bias --window 9 --keys 50",
            "float32, window 8,0, 10% padding, bias, forward",
        ),
        ("--precision low --padding 0", "float32, low precision, forward"),
        ("--dtype float64 --key-heads 1 --causal", "float64, 1 key heads, causal, forward"),
    ],
)
def test_each_contender_solves_the_users_problem(flags, family, capsys):
    assert main(["bench", "--shape=2,4,33,16", *flags.split(), "--seconds=0", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    ours = results[0]
    assert (ours["family"], ours["shape"], ours["unavailable"]) == (family, [2, 4, 33, 16], {})
    assert {"sdpa", "textbook"} <= {result["contender"] for result in results}
    errors = [result["error"] for result in results if result["error"] is not None]
    assert len(errors) == (2 if "--top-k" in flags else len(results))
    assert max(errors) < 100 * torch.finfo(getattr(torch, ours["dtype"])).eps


def test_the_kernel_gets_what_the_flags_say(monkeypatch):
    flags = "--shape 2,4,3,16 --keys 20 --key-heads 2 --causal --window 8 --top-k 5 --backward"
    [case] = chosen(*flags.split(), "--dtype=bfloat16")
    contest, seen, backward = case.prepare(torch.device("cpu"), "cpu"), [], cpu.backward
    monkeypatch.setattr(cpu, "backward", lambda *given: seen.append(given[0]) or backward(*given))
    gradients = contest.contenders["fasterattn"]()
    [problem] = seen
    assert (problem.top_k, problem.query.dtype) == (5, torch.bfloat16)
    assert [tuple(gradient.shape) for gradient in gradients] == [
        (2, 4, 3, 16), (2, 2, 20, 16), (2, 2, 20, 16)
    ]  # fmt: skip
    # The queries are tokens 17 to 19, and each sees its latest 8.
    assert gradients[2].any((0, 1, 3)).tolist() == [False] * 10 + [True] * 10


@pytest.mark.parametrize(("batch", "share"), [(1, 0.3), (8, 0.3), (8, 0.8)])
def test_padding_bias_and_precision_reach_the_kernel(batch, share, kernel_calls):
    [case] = chosen(f"--shape={batch},2,200,16", f"--padding={share}", "--bias", "--precision=low")
    contest = case.prepare(torch.device("cpu"), "cpu")
    contest.contenders["fasterattn"]()
    problem = kernel_calls[-1][1]
    assert (problem.precision, problem.bias.shape[1:]) == ("low", (2, 200, 200))
    assert problem.mask.float().mean() == pytest.approx(1 - share, abs=0.005)
    assert len(problem.mask[:, 0, 0].sum(-1).unique()) == batch
    assert not contest.has_limit


@pytest.mark.parametrize("text", ["1,2,3,4", "1x2x3x4", "[1, 2, 3, 4]", "(1, 2, 3, 4)"])
def test_a_shape_as_users_write_it(text):
    assert chosen("--shape", text)[0].shape == (1, 2, 3, 4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shape 1,2,3", "expected four sizes"),
        ("--shape 1,0,3,4", "--shape"),
        ("--shape 1,2,3,4 --window 0", "--window"),
        ("--shape 1,2,3,4 --window 1,2,3", "LEFT,RIGHT"),
        ("--shape 1,2,3,4 --quick", "not allowed with"),
        ("--shape 1,4,3,4 --key-heads 3", "does not divide the 4 heads"),
        ("--shape 1,2,8,4 --keys 4 --causal", "fewer than the 8 queries"),
        ("--shape 4096,64,1048576,128", "too large"),
        ("--causal", "--causal needs --shape"),
        ("--padding 0", "--padding needs --shape"),
        ("--function math:sin", "--function needs --shape"),
        *((f"--shape 1,2,3,4 --padding={x}", "--padding") for x in ("1", "-0.1", "30%", "nan")),
        ("--shape 1,2,3,4 --precision medium", "--precision"),
        ("--shape 1,2,3,4 --precision low --backward", "does nothing with --backward"),
        ("--shape 1,2,3,4 --function math:sin --top-k 2", "has no k"),
        ("--shape 1,2,3,4 --function math:absent", "cannot find absent"),
        ("--shape 1,64,1048576,1 --bias", "too large"),
        ("--only distilgpt2", "it is in --suite models"),
    ],
)
def test_a_bad_choice_is_named(flags, message, capsys):
    try:
        status = main(["bench", *flags.split()])
    except SystemExit as refusal:
        status = refusal.code
    assert status == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("suite", sorted(SUITES.keys() - {"quick"}))
def test_only_takes_each_name_as_the_table_prints_it(suite):
    for case in SUITES[suite]:
        for text in (case.family, case.title, case.title.replace(" ", "\n "), case.name):
            assert case in chosen(f"--suite={suite}", f"--only={text}", on_gpu=True)
        assert chosen(f"--suite={suite}", f"--only={case.title}", on_gpu=True) == [case]


def test_a_whole_name_leaves_out_longer_ones():
    assert {case.family for case in chosen("--only=dense forward")} == {"dense forward"}
    assert len({case.family for case in chosen("--only=dense-forward")}) == 2


@pytest.mark.skipif(extension.instruction_set() == "portable", reason="it stays exact")
def test_a_broken_promise_of_precision_is_not_timed():
    [case] = chosen("--suite=precision", "--only=low, too sharp to round")
    contest = replace(case, shape=(1, 2, 256, 32)).prepare(torch.device("cpu"), "cpu")
    assert contest.check().keys() == {"fasterattn", "fasterattn-exact"}
    with no_guard(), pytest.raises(WrongResult):
        contest.check()


def test_one_causal_query_on_one_key():
    assert main(["bench", "--shape=1,8,1,64", "--key-heads=2", "--causal", "--seconds=0"]) == 0
