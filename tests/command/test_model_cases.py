"""The whole-model cases of the suites, on tiny random models."""

import functools
from dataclasses import replace

import pytest
import torch
from drop_ins import tiny_models
from support.comparing import report, saved

from fasterattn._bench.cases import models
from fasterattn._bench.cases.whole_model import ModelCase, lengths_with
from fasterattn._bench.harness.case import OURS, WrongResult
from fasterattn._bench.models import variants
from fasterattn._bench.models.story import long_text
from fasterattn._convert import convert

CPU = torch.device("cpu")
EVERY = *models.EXACT, *models.APPROXIMATE, *models.ON_CACHES, *models.UNPADDED
CASES = {case.family: case for case in EVERY}
_STAND_INS = {"MiniLM": "bert", "BERT": "bert", "SmolLM2": "llama", "DINOv2": "dinov2"}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def folder_of(model_type):
        model = tiny_models.build(model_type, "eager", max_position_embeddings=64)
        return str(saved(tmp_path_factory.mktemp(model_type), model, 64))

    def shrunk(family, **fields):
        case = CASES[family]
        folder = folder_of(_STAND_INS[family.split()[0].strip(",")])
        shape = min(case.shape[0], 8), 4, min(case.shape[2], 50), 8
        sizes = {"shape": shape, "keys": case.keys and 50, "image_size": case.image_size and 98}
        return replace(case, model=folder, **sizes | fields)

    return shrunk


@pytest.mark.parametrize(
    "family",
    [
        x
        for x, case in CASES.items()
        if isinstance(case, ModelCase) and x.startswith((*_STAND_INS,))
    ],
)
def test_a_case_runs_what_it_says(family, tiny, kernel_calls):
    case = tiny(family, most_divergence=1)
    contest = case.prepare(CPU, "cpu")
    for _ in range(2):  # a cache must not grow
        kernel_calls.clear()
        contest.contenders["sdpa"]()
        assert not kernel_calls
        contest.contenders[OURS]()
        problem, (batch, _, length, _) = kernel_calls[-1][1], case.shape
        if case.variant.unpad and case.real_share < 1:
            tokens = int(lengths_with(case.real_share, batch, length).sum())
            assert problem.query.shape[0] * problem.query.shape[2] == tokens
        else:
            assert (problem.query.shape, problem.query.dtype) == (case.shape, case.dtype)
            assert problem.key.shape[2] == case.key_count + (8 if case.mode == "decode" else 0)
        assert (problem.top_k, problem.precision or "highest") == case.variant.settings
        assert (problem.key.dtype is torch.uint8) == (case.variant.cache == "int8")
        assert (problem.dropout_p > 0) == (case.mode == "train")
    assert 0 < contest.attention_share() < 1


def test_a_suite_and_compare_give_the_same_quality(tiny, tmp_path, capsys):
    case = tiny("SmolLM2 prefill, k=32")
    (tmp_path / "text").write_text(long_text(), "utf-8")
    flags = "--mode=generate", "--new-tokens=1", "--max-tokens=50", "--top-k=32", "--device=cpu"
    sparse = report(capsys, case.model, "--text", tmp_path / "text", *flags)["results"][2]
    quality = case.prepare(CPU, "cpu").quality
    assert quality["kl_divergence"] == sparse["kl_divergence"] > 0
    assert quality["perplexity"] == sparse["perplexity"] != quality["own_perplexity"]


@pytest.mark.parametrize(
    ("family", "spoilt"),
    [("SmolLM2 prefill", None), ("SmolLM2 steps", None), ("SmolLM2 prefill, k=32", 32)],
)
def test_a_wrong_model_is_not_timed(family, spoilt, tiny, monkeypatch):
    def wrongly(model, top_k, **others):
        return convert(model, top_k=31 if top_k == spoilt else top_k, **others)

    monkeypatch.setattr(variants, "convert", wrongly)
    with pytest.raises(WrongResult):
        tiny(family).prepare(CPU, "cpu")


def test_an_approximation_is_timed_only_within_its_divergence(tiny):
    case = tiny("SmolLM2 steps, 8-bit cache", most_divergence=1)
    divergence = case.prepare(CPU, "cpu").check()[OURS]
    with pytest.raises(WrongResult, match="KL divergence"):
        replace(case, most_divergence=divergence / 2).prepare(CPU, "cpu")


@pytest.mark.parametrize("share", [0.3, 0.8, 1])
def test_a_padded_batch_has_the_share_that_it_says(share):
    lengths = lengths_with(share, 32, 256)
    assert lengths.sum() / (32 * 256) == pytest.approx(share, abs=0.005) and lengths.max() == 256


def test_torchs_encoder_is_unpadded(kernel_calls):
    contest = replace(CASES["TransformerEncoder, 30% real"], shape=(8, 4, 32, 8)).prepare(
        CPU, "cpu"
    )
    assert OURS in contest.check()
    assert kernel_calls[-1][1].query.shape[2] == lengths_with(0.3, 8, 32).sum()
