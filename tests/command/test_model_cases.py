"""The whole-model cases of the `models` suite, on tiny random models."""

from dataclasses import replace

import pytest
import torch
from drop_ins import tiny_models
from support.comparing import saved

from fasterattn._bench import decoders, model_cases, unpadded_cases
from fasterattn._bench.case import OURS, WrongResult
from fasterattn._bench.models import ModelCase, converted_copy

CASES = {case.family: case for case in model_cases.CASES if isinstance(case, ModelCase)}
_STAND_INS = {
    "MiniLM": ("bert", {}, (3, 4, 12, 8)),
    "SmolLM2 prefill": ("llama", {}, (1, 4, 50, 8)),
    "SmolLM2 generation": ("llama", {}, (1, 4, 1, 8)),
    "DINOv2": ("dinov2", {}, (1, 4, 10, 8)),
    "Whisper": ("whisper", {"max_source_positions": 20}, (1, 4, 20, 8)),
}


def prepared(family, folder):
    model_type, settings, shape = next(v for k, v in _STAND_INS.items() if family.startswith(k))
    saved(folder, tiny_models.build(model_type, "eager", **settings))
    case = replace(CASES[family], model=str(folder), shape=shape, keys=CASES[family].keys and 50)
    return case, case.prepare(torch.device("cpu"), "cpu")


@pytest.mark.parametrize("family", [name for name in CASES if name.startswith((*_STAND_INS,))])
def test_a_case_runs_what_it_says(family, tmp_path, kernel_calls):
    case, contest = prepared(family, tmp_path)
    assert OURS in contest.check()
    for name, call in 2 * [*contest.contenders.items()]:  # twice, as a cache must not grow
        kernel_calls.clear()
        call()
        if name == "sdpa":
            assert not kernel_calls
            continue
        problem = kernel_calls[-1][1]
        assert (problem.query.shape, problem.query.dtype) == (case.shape, case.dtype)
        assert problem.key.shape[2] == case.key_count + case.new_tokens
        assert problem.top_k == (32 if name == OURS and "k=32" in family else None)
        assert (problem.dropout_p > 0) == case.training
        assert (problem.mask is not None) == case.padded
    kernel_calls.clear()
    assert 0 < contest.attention_share() < 1 and not kernel_calls


@pytest.mark.parametrize("family", ["SmolLM2 prefill", "SmolLM2 generation, k=32"])
def test_a_wrong_model_is_not_timed(family, tmp_path, monkeypatch):
    module = "fasterattn._bench.models" if "k=" not in family else decoders.__name__
    monkeypatch.setattr(f"{module}.converted_copy", lambda model, *_: converted_copy(model, 31))
    with pytest.raises(WrongResult):
        prepared(family, tmp_path)[1].check()


def test_a_rounded_prefill_is_timed_only_within_its_divergence(tmp_path, kernel_calls):
    saved(tmp_path, tiny_models.build("llama", "eager", hidden_size=64, head_dim=16))
    case = replace(model_cases.ROUNDED[1], model=str(tmp_path), shape=(1, 4, 400, 16))
    contest = case.prepare(torch.device("cpu"), "cpu")
    for call, expected in zip(contest.contenders.values(), ({"low"}, {None}, set()), strict=True):
        kernel_calls.clear()
        call()
        assert {problem.precision for _, problem in kernel_calls} == expected
    divergence = contest.check()[OURS]
    with pytest.raises(WrongResult, match="KL divergence"):
        replace(case, most_divergence=divergence - 1e-9).prepare(torch.device("cpu"), "cpu").check()


@pytest.mark.parametrize("case", unpadded_cases.CASES[:-1], ids=lambda case: case.name)
def test_an_unpadded_case_has_the_padding_that_it_says(case, tmp_path, kernel_calls):
    real = unpadded_cases.real_tokens(case.shape[0], case.shape[2], case.share)
    assert real.float().mean() == pytest.approx(case.share, abs=0.005) and real.all(1).any()
    case = replace(case, shape=(8, 4, 32, 8))
    if hasattr(case, "model"):
        saved(tmp_path, tiny_models.build("llama" if case.is_decoder else "bert", "eager"))
        case = replace(case, model=str(tmp_path))
    contest = case.prepare(torch.device("cpu"), "cpu")
    assert OURS in contest.check()
    contest.contenders[OURS]()
    batch, _, length, _ = kernel_calls[-1][1].query.shape
    assert batch * length == unpadded_cases.real_tokens(8, 32, case.share).sum()


def test_steps_on_our_cache_are_timed_only_within_their_divergence(tmp_path, kernel_calls):
    saved(tmp_path, tiny_models.build("llama", "eager"))
    case = replace(model_cases.ON_CACHES[2], model=str(tmp_path), shape=(2, 4, 1, 8), keys=50)
    contest = case.prepare(torch.device("cpu"), "cpu")
    for _ in range(2):
        contest.contenders[OURS]()
        assert kernel_calls[-1][1].key.shape == (2, 2, 58, 12)
    with pytest.raises(WrongResult, match="KL divergence"):
        replace(case, most_divergence=contest.check()[OURS] / 2).prepare("cpu", "cpu").check()
