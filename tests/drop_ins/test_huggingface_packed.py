"""Each sequence of a packed batch gets what it would get alone, or the batch is refused."""

import types

import numpy
import pytest
import torch
from drop_ins import tiny_models
from drop_ins.against_eager import assert_matches_eager, build
from transformers import AttentionInterface

import fasterattn
from fasterattn.huggingface import _packed_checks

LENGTHS = tiny_models.PACKED_LENGTHS
TOKENS = sum(LENGTHS)


def packed(padding=0, **keywords):
    inputs = tiny_models.packed_inputs(padding) | keywords
    return lambda model: model(**inputs).logits[:, :TOKENS]


def alone(padding=0):
    sequences = tiny_models.packed_inputs(padding)["input_ids"][:, :TOKENS].split(LENGTHS, 1)
    return lambda model: torch.cat([model(ids).logits for ids in sequences], 1)


def ran_packed(kernel_calls):
    return {problem.query_starts is not None for _, problem in kernel_calls}


@pytest.mark.parametrize("use_cache", [True, False], ids=["no-mask", "with-mask"])
@pytest.mark.parametrize("weights", [False, True], ids=["fused", "with-weights"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt_oss"])
def test_packed_sequences(model_type, use_cache, weights, kernel_calls):
    run = packed(use_cache=use_cache, output_attentions=weights)
    assert_matches_eager(build(model_type), run, alone())
    assert ran_packed(kernel_calls) == {not weights}


@pytest.mark.parametrize("training", [False, True], ids=["eval", "training"])
@pytest.mark.parametrize("model_type", ["falcon", "stablelm"])
def test_models_that_drop_the_offsets(model_type, training, kernel_calls):
    assert_matches_eager(build(model_type).train(training), packed(), alone())
    assert ran_packed(kernel_calls) == {True}


def test_the_offsets_arrive_through_forward_and_end_with_the_call(kernel_calls):
    model, inputs = build("falcon"), tiny_models.packed_inputs()
    assert_matches_eager(model, lambda m: m.forward(**inputs).logits, alone())
    with pytest.raises(IndexError):
        model(**inputs | {"input_ids": inputs["input_ids"] + tiny_models.VOCABULARY})
    kernel_calls.clear()
    model(inputs["input_ids"])
    assert ran_packed(kernel_calls) == {False}


@pytest.mark.parametrize("use_cache", [True, False])
def test_chunks_start_with_each_sequence(use_cache, kernel_calls):
    model = build("llama4_text")
    assert model.config.attention_chunk_size < max(LENGTHS)
    assert_matches_eager(model, packed(use_cache=use_cache), alone())
    assert kernel_calls


@pytest.mark.parametrize("use_cache", [True, False], ids=["no-mask", "with-mask"])
@pytest.mark.parametrize("model_type", ["gpt_oss", "falcon"])
def test_padding_after_the_last_offset(model_type, use_cache, kernel_calls):
    assert_matches_eager(build(model_type), packed(3, use_cache=use_cache), alone(3))
    assert ran_packed(kernel_calls) == {True}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_sequences_apart_or_refuses(reentrant):
    def checkpointed(model_type):
        model = build(model_type).train()
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
        return model

    def gradient(model, run):
        run(model).square().sum().backward()
        return model.get_input_embeddings().weight.grad

    for model_type in ("llama", "stablelm"):  # the second has only the mask in its second run
        expected = gradient(build(model_type, "eager").train(), alone())
        found = gradient(checkpointed(model_type), packed())
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match="apart under activation checkpointing"):
        packed(position_ids=None)(checkpointed("stablelm"))


def test_packed_sequences_keep_a_callers_own_mask():
    ids, starts = torch.randint(4, 100, (1, 12)), torch.tensor([0, 5, 12])
    visible = (torch.rand(1, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)
    both = visible & fasterattn.SparseMask.documents([5, 7]).to_dense()
    assert_matches_eager(
        build("llama"),
        lambda m: m(ids, visible, cu_seq_lens_q=starts, cu_seq_lens_k=starts).logits,
        lambda m: m(ids, both.float().log()).logits,
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_was_edited_without_a_trace_is_read_again(mode, kernel_calls):
    model, buffer = build("llama"), numpy.tri(TOKENS, dtype=bool)[None, None].copy()
    with mode():
        mask = torch.from_numpy(buffer)
        before = packed(attention_mask=mask)(model)
        assert ran_packed(kernel_calls) == {True}
        buffer[..., 7:, 6] = False
        after = packed(attention_mask=mask)(model)
        assert torch.equal(after, packed(attention_mask=mask.clone())(model))
    assert not torch.allclose(before, after)


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("causal, window", [(True, None), (True, 3), (False, 3), (False, None)])
def test_any_pair_that_a_mask_changes_is_noticed(
    causal, window, additive, kernel_calls, monkeypatch
):
    monkeypatch.setattr(_packed_checks, "_ROWS_AT_ONCE", 2)
    fasterattn.huggingface.register()
    query, key = torch.randn(1, 1, 8, 4), torch.randn(1, 1, 10, 4)
    offsets = {"cu_seq_lens_q": torch.tensor([0, 3, 8]), "cu_seq_lens_k": torch.tensor([0, 6, 10])}
    within = torch.block_diag(torch.ones(3, 6), torch.ones(5, 4)).bool()
    ahead = torch.arange(10) - torch.tensor([3, 4, 5, 5, 6, 7, 8, 9])[:, None]
    plain = ((ahead <= 0) | (not causal)) & (ahead.abs() < (window or 10))
    for pair in range(80):
        changed = (torch.arange(80) == pair).view(8, 10)
        mask = (plain ^ changed)[None, None]
        AttentionInterface()["fasterattn"](
            types.SimpleNamespace(), query, key, key, mask.float().log() if additive else mask,
            is_causal=causal, sliding_window=window, **offsets,
        )  # fmt: skip
    assert [p.query_starts is None for _, p in kernel_calls] == within.flatten().tolist()


@torch.no_grad()
def test_a_packed_batch_compiles_to_one_graph(kernel_calls):
    model = build("falcon")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(packed()(compiled), alone()(model))
    assert len(kernel_calls) == 2 + 2 * len(LENGTHS)


@pytest.mark.parametrize(
    "model_type, message",
    [
        ("bart", "counts positions from the start of the row"),
        ("longt5", "mixes tokens outside its attention"),
        ("paligemma", "makes a causal mask for layers that are flagged as bidirectional"),
        ("minimax_m3_vl_text", "chooses its keys without regard to cu_seq_lens_q"),
    ],
)
def test_architectures_that_cannot_pack_are_refused(model_type, message):
    with pytest.raises(ValueError, match=message):
        packed()(build(model_type))


@pytest.mark.parametrize(
    "starts, error, message",
    [
        (torch.tensor([0, 5, 30]), ValueError, "must end at the number of tokens"),
        (torch.tensor([0, 7]), ValueError, "must end at the number of tokens"),  # in the first row
        (torch.tensor([0, 9, 5, 24]), ValueError, "cu_seq"),
        (torch.tensor([[0, 24]]), ValueError, "cu_seq_lens_q has shape"),
        (torch.tensor([0.0, 24.0]), TypeError, "cu_seq_lens_q must be int32 or int64"),
        (None, TypeError, "cu_seq_lens_q"),
    ],
)
def test_bad_offsets_are_refused(starts, error, message):
    model = build("llama")
    offsets = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    if starts is None:
        offsets["cu_seq_lens_k"] = torch.tensor([0, 24])
    with pytest.raises(error, match=message):
        model(**tiny_models.text_inputs(model), **offsets)
