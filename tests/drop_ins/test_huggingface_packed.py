"""Each sequence of a packed batch gets what it would get alone, or the batch is refused."""

import types

import numpy
import pytest
import torch
import transformers
from drop_ins import tiny_models
from drop_ins.against_eager import assert_matches_eager, build
from transformers import AttentionInterface

import fasterattn
from fasterattn.huggingface import _architectures, _packed_checks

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


def test_a_row_so_long_that_llama_4_would_scale_its_queries_is_refused():
    with pytest.raises(ValueError, match="scales its queries by their place in a row"):
        packed()(build("llama4_text", floor_scale=sum(LENGTHS)))


@pytest.mark.parametrize("use_cache", [True, False], ids=["no-mask", "with-mask"])
@pytest.mark.parametrize("model_type", ["gpt_oss", "falcon"])
def test_padding_after_the_last_offset(model_type, use_cache, kernel_calls):
    assert_matches_eager(build(model_type), packed(3, use_cache=use_cache), alone(3))
    assert ran_packed(kernel_calls) == {True}


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_sequences_apart(reentrant):
    def checkpointed(model_type):
        model = build(model_type).train()
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
        return model

    def gradient(model, run):
        run(model).square().sum().backward()
        return model.get_input_embeddings().weight.grad

    for model_type in ("llama", "stablelm"):  # the second drops the offsets
        expected = gradient(build(model_type, "eager").train(), alone())
        found = gradient(checkpointed(model_type), packed(position_ids=None))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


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
        ("bamba", "pass seq_idx too"),
    ],
)
def test_architectures_that_cannot_pack_are_refused(model_type, message):
    with pytest.raises(ValueError, match=message):
        packed()(build(model_type))


def test_keys_that_were_chosen_across_sequences_are_refused(monkeypatch):
    model = build("minimax_m3_vl_text")
    monkeypatch.setitem(_architectures.TABLE, _architectures.PACKING, {type(model.config).__name__})
    with pytest.raises(ValueError, match="chooses its keys without regard to cu_seq_lens_q"):
        packed()(model)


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


def collated(**options):
    sequences = tiny_models.packed_inputs()["input_ids"][0].split(LENGTHS)
    batch = transformers.DataCollatorWithFlattening(**options)(
        [{"input_ids": x} for x in sequences]
    )
    return {name: x for name, x in batch.items() if name != "labels"}


COLLATORS = {
    "default": {},
    "offsets": {"return_flash_attn_kwargs": True},
    "offsets-alone": {"return_flash_attn_kwargs": True, "return_position_ids": False},
}


@pytest.mark.parametrize("collator", COLLATORS)
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "distilbert", "roberta"])
def test_each_form_of_the_collator(model_type, collator, kernel_calls):
    batch = collated(**COLLATORS[collator])
    assert_matches_eager(build(model_type), lambda model: model(**batch).logits, alone())
    assert ran_packed(kernel_calls) == {True}


def test_roberta_keeps_positions_that_start_where_its_own_do():
    model = build("roberta")
    batch = collated(position_ids_start=model.config.pad_token_id + 1)
    assert_matches_eager(model, lambda model: model(**batch).logits, alone())


@torch.no_grad()
def test_a_first_sequence_that_goes_on_from_another_row():
    ids, positions = torch.arange(5, 11)[None], torch.tensor([[7, 8, 9, 0, 1, 2]])
    torch.testing.assert_close(
        build("llama")(ids, None, positions).logits[:, 3:], build("llama")(ids[:, 3:]).logits
    )


@pytest.mark.parametrize("positions", [[3, 1, 0, 2], [0, 1, 5, 6], [4, 5, 6, 7]], ids=str)
@torch.no_grad()
def test_other_positions_are_no_packed_batch(positions):
    inputs = {"input_ids": torch.arange(5, 9)[None], "position_ids": torch.tensor([positions])}
    assert_matches_eager(build("bert"), lambda model: model(**inputs).logits)


@pytest.mark.parametrize(
    "positions, mask",
    [
        ([0, 1, 0, 1], [1] * 4),
        ([0, 1, 0, 0], [1, 1, 1, 0]),
        ([0] * 4, None),
        ([0, 5, 0, 1], None),
        ([0, 1, 2, 1], None),
    ],
    ids=str,
)
def test_positions_that_may_or_may_not_be_packed_are_refused(positions, mask):
    inputs = torch.arange(5, 9)[None], mask and torch.tensor([mask]), torch.tensor([positions])
    with pytest.raises(ValueError, match="cannot tell whether that is a packed batch"):
        build("llama")(*inputs)


@torch.no_grad()
def test_a_graph_finds_the_sequences_by_their_positions():
    model, batch = build("llama"), collated()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(**batch).logits, alone()(model))
    one = batch | {"position_ids": torch.arange(TOKENS)[None]}
    torch.testing.assert_close(compiled(**one).logits, model(batch["input_ids"]).logits)
    with pytest.raises(RuntimeError, match="cannot tell whether that is a packed batch"):
        compiled(**batch, attention_mask=torch.ones_like(batch["input_ids"]))


def with_head(model_type, head):
    torch.manual_seed(0)
    config = build(model_type, "eager", dropout=False).config
    config.initializer_range, config.pad_token_id = 0.3, 0
    return head.from_config(config).eval()


def each_alone(model, name):
    sequences = collated()["input_ids"].split(LENGTHS, 1)
    return torch.cat([model(ids)[name] for ids in sequences])


@pytest.mark.parametrize("collator", ["default", "offsets"])
@pytest.mark.parametrize("model_type", ["bert", "roberta", "llama"])
def test_a_classifier_gives_a_row_for_each_sequence(model_type, collator, kernel_calls):
    model = with_head(model_type, transformers.AutoModelForSequenceClassification)
    expected, labels = each_alone(model, "logits"), torch.tensor([1, 0, 1])
    batch = collated(**COLLATORS[collator])
    found = fasterattn.convert(model)(**batch, labels=labels)
    torch.testing.assert_close(found.logits, expected)
    torch.testing.assert_close(found.loss, torch.nn.functional.cross_entropy(expected, labels))
    assert kernel_calls
    with pytest.raises(ValueError, match="each of the 3 packed sequences"):
        model(**batch, labels=batch["input_ids"])


def test_a_pooler_gets_each_sequence_and_other_heads_are_refused():
    model = with_head("bert", transformers.AutoModel)
    expected = each_alone(model, "pooler_output")
    torch.testing.assert_close(fasterattn.convert(model)(**collated()).pooler_output, expected)
    torch.testing.assert_close(model(**collated(), return_dict=False)[1], expected)

    class Reward(type(model)):
        def forward(self, *arguments, **keywords):
            return super().forward(*arguments, **keywords)[0][:, -1, 0]

    batch = collated()
    with pytest.raises(ValueError, match="for a row, not for each sequence"):
        Reward(model.config)(batch.pop("input_ids"), **batch)
    answering = fasterattn.convert(with_head("bert", transformers.AutoModelForQuestionAnswering))
    with pytest.raises(ValueError, match="takes its loss over a whole row"):
        answering(**collated(), start_positions=torch.tensor([1]), end_positions=torch.tensor([2]))


@torch.no_grad()
def test_the_offsets_of_the_text_stay_out_of_the_other_towers():
    """The tower has as many tokens as the text."""
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=4, patch_size=2),
        text_config=transformers.LlamaConfig(**sizes, vocab_size=10),
        image_token_id=9, vision_feature_layer=-1,
    )  # fmt: skip
    model, images = transformers.LlavaModel(config).eval(), torch.randn(2, 1, 3, 4, 4)
    texts = torch.tensor([[9, 9, 9, 9, 1, 2, 9, 9, 9, 9]]).split([4, 6], 1)
    expected = [model(x, pixel_values=y)[0] for x, y in zip(texts, images, strict=True)]
    starts = torch.tensor([0, 4, 10])
    found = fasterattn.convert(model)(
        torch.cat(texts, 1), pixel_values=images[:, 0], cu_seq_lens_q=starts, cu_seq_lens_k=starts
    )
    torch.testing.assert_close(found[0], torch.cat(expected, 1))


def test_a_model_outside_the_table_or_unconverted_is_refused_a_packed_batch():
    class Unlisted(transformers.LlamaConfig):
        pass

    model = build("llama", "eager")
    unlisted = fasterattn.convert(type(model)(Unlisted(**model.config.to_dict())))
    with pytest.raises(ValueError, match="or was not tested; pad the batch"):
        unlisted(**collated())
    model.config._attn_implementation = "fasterattn"
    with pytest.raises(ValueError, match=r"call fasterattn.convert\(model\) before"):
        model(**collated())
