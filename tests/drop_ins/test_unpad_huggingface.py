"""`convert(model, unpad=True)` on Hugging Face models."""

import copy
import json
import pickle

import accelerate
import peft
import pytest
import torch
import transformers
from drop_ins import sweep_unpadded, tiny_models
from drop_ins.padded_batches import MASKS, at_real_tokens, counting_rows, labels_for
from torch.utils.flop_counter import FlopCounterMode

import fasterattn

ENCODERS = ["bert", "roberta", "xlm-roberta", "distilbert", "electra", "modernbert", "mpnet"]
DECODERS = ["llama", "qwen3", "gpt2", "mistral"]
RIGHT, LEFT = MASKS["right"], MASKS["left"]


def pair(model_type, head="", **settings):
    """The model on its own attention, and its unpadded copy, in float64."""
    settings |= {"local_attention": 4} if model_type == "modernbert" else {}
    config = tiny_models.build(
        model_type, "eager", dropout=False, pad_token_id=0, **settings
    ).config
    config._attn_implementation = None
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    own = tiny_models.disturbed(model).double()
    return own, fasterattn.convert(copy.deepcopy(own), unpad=True)


def batch(mask):
    ids = torch.randint(4, 100, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)  # some norms are float32


def results(model, inputs, **keywords):
    """At the real tokens; with the gradients, if there is a loss."""
    torch.manual_seed(0)  # some heads have a dropout of their own
    output = model(**inputs, **keywords)
    found = at_real_tokens(output, inputs["attention_mask"])
    if output.get("loss") is not None:
        model.zero_grad()
        output.loss.backward()
        found += [x.grad for x in model.parameters() if x.grad is not None]
    return found


@pytest.mark.parametrize("model_type", ENCODERS + DECODERS)
@torch.no_grad()
def test_no_layer_computes_padding(model_type, kernel_calls):
    own, ours = pair(model_type)
    for name, mask in MASKS.items():
        with counting_rows(ours) as rows:
            found = results(ours, batch(mask), output_hidden_states=True)
        assert_same(found, results(own, batch(mask), output_hidden_states=True))
        kept = mask.bool() | ((torch.arange(12) == 0) & (model_type in ENCODERS))
        kept[1] |= model_type == "mpnet" and name == "empty row"
        assert set(rows) == {int(kept.sum())}, name
    is_packed = [problem.query.shape[0] == 1 for _, problem in kernel_calls[:2]]
    assert is_packed == [model_type != "mpnet"] * 2  # its bias needs padded rows


@pytest.mark.parametrize(
    ("model_type", "head"),
    [
        *((name, "ForSequenceClassification") for name in (*ENCODERS[::2], "llama", "gpt2")),
        *((name, "ForTokenClassification") for name in ("roberta", "qwen3")),
        *((name, "ForMaskedLM") for name in ("bert", "mpnet")),
        *((name, "ForCausalLM") for name in ("llama", "gpt2")),
        ("distilbert", "ForQuestionAnswering"),
    ],
)
def test_heads_losses_and_gradients_are_the_models_own(model_type, head):
    own, ours = (model.train() for model in pair(model_type, head))
    for name, mask in MASKS.items():
        if name == "empty row" and model_type == "modernbert":
            continue  # its head may take the mean of no tokens
        inputs = batch(mask) | labels_for(own, batch(mask))
        with counting_rows(ours) as rows:
            assert_same(results(ours, inputs), results(own, inputs))
        assert (max(rows) == mask.numel()) == (head == "ForQuestionAnswering"), name


def test_padding_that_a_loss_or_a_head_reads_is_computed():
    own, ours = pair("llama", "ForCausalLM")
    inputs = batch(RIGHT)
    assert_same(*(m(**inputs, labels=inputs["input_ids"]).loss for m in (ours, own)))
    kept = torch.tensor([0, 7])
    assert_same(*(m(**inputs, logits_to_keep=kept).logits for m in (ours, own)))
    # As `Trainer` takes it under label smoothing, where the model sees no labels.
    predicts_real = LEFT[:, 1:].bool()
    assert_same(*(m(**batch(LEFT)).logits[:, :-1][predicts_real] for m in (ours, own)))

    own, ours = pair("llama", "ForSequenceClassification")
    inputs["input_ids"] = inputs["input_ids"] + 1  # it takes the last id that is not the pad's
    assert_same(ours(**inputs).logits, own(**inputs).logits)


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "llama"])
@torch.no_grad()
def test_attention_weights(model_type):
    own, ours = pair(model_type)
    if model_type != "mpnet":
        own.set_attn_implementation("eager")
    inputs = batch(MASKS["holes" if model_type != "llama" else "right"])
    assert_same(*(results(model, inputs, output_attentions=True) for model in (ours, own)))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mistral"])
@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}, {"use_cache": False}]
)
def test_generation(model_type, options):
    own, ours = pair(model_type, "ForCausalLM")
    for name in ("left", "right", "holes"):
        inputs = batch(MASKS[name])
        with counting_rows(ours) as rows:
            found = tiny_models.generated_logits(ours, inputs, **options)
        assert_same(found, tiny_models.generated_logits(own, inputs, **options))
        is_padded = "cache_implementation" in options  # `generate` then makes a 4-D mask itself
        assert (rows[0] > (MASKS[name].sum() + 3) * options.get("num_beams", 1)) == is_padded


@torch.no_grad()
def test_a_padded_batch_after_a_filled_cache():
    found = []
    for model in pair("llama"):
        cache = model(**batch(LEFT), use_cache=True).past_key_values
        mask = torch.cat([LEFT, RIGHT], 1)
        with counting_rows(model) as rows:
            output = model(batch(RIGHT)["input_ids"], mask, past_key_values=cache)
        found.append(at_real_tokens(output, RIGHT))
    assert_same(*found)
    assert set(rows) == {int(RIGHT.sum())}


@torch.no_grad()
def test_the_vocabulary_head_leaves_padding_out_too():
    flops = []
    for model in pair("llama", "ForCausalLM"):
        with FlopCounterMode(display=False) as counter:
            model(**batch(RIGHT))
        flops.append(sum(counter.get_flop_counts()["LlamaForCausalLM.lm_head"].values()))
    assert flops[1] * RIGHT.numel() == flops[0] * RIGHT.sum()


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "mistral"])
@torch.no_grad()
def test_with_top_k_and_precision(model_type, kernel_calls):
    own, ours = pair(model_type)
    padded = fasterattn.convert(copy.deepcopy(own), top_k=2)
    fasterattn.convert(ours, top_k=2, unpad=True)
    for mask in (RIGHT, LEFT):
        assert_same(results(ours, batch(mask)), results(padded, batch(mask)))
    assert {problem.top_k for _, problem in kernel_calls} == {2}
    fasterattn.convert(ours.float(), precision="low", unpad=True)(**batch(RIGHT))
    assert kernel_calls[-1][1].precision == "low"


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_checkpoints_recompute_with_their_own_batch(model_type, reentrant):
    gradients = []
    for model in pair(model_type, "ForTokenClassification"):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        inputs = [batch(mask) | labels_for(model, batch(mask)) for mask in (RIGHT, LEFT.flip(0))]
        torch.manual_seed(0)
        loss = sum(model(**each).loss for each in inputs)
        with counting_rows(model) as rows:
            loss.backward()
        gradients.append([x.grad for x in model.parameters() if x.grad is not None])
    assert_same(*gradients)
    assert 0 < max(rows) < RIGHT.numel()


@pytest.mark.parametrize("converted_first", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        peft.LoraConfig(task_type="CAUSAL_LM", use_dora=True, modules_to_save=["lm_head"]),
        peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["lora", "dora", "ia3", "prefix"],
)
def test_peft(config, converted_first):
    own, ours = pair("llama", "ForCausalLM")
    wrapped = []
    for model in (own, ours if converted_first else copy.deepcopy(own)):
        torch.manual_seed(1)
        wrapped.append(peft.get_peft_model(model, copy.deepcopy(config)).double())
    if not converted_first:
        fasterattn.convert(wrapped[1], unpad=True)
    inputs = batch(RIGHT) | labels_for(own, batch(RIGHT))
    with counting_rows(wrapped[1]) as rows:
        assert_same(results(wrapped[1], inputs), results(wrapped[0], inputs))
    assert set(rows) - {32} == {int(RIGHT.sum())}  # DoRA also runs an identity through its layers


@torch.no_grad()
def test_adapters_that_are_chosen_by_row_run_padded():
    config, found = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False), []
    for model in pair("llama", "ForCausalLM"):
        torch.manual_seed(1)
        found.append(peft.get_peft_model(model, copy.deepcopy(config)).eval())
    names = {"adapter_names": ["default", "__base__", "default"]}
    with pytest.warns(UserWarning, match="runs this batch padded, as peft chooses"):
        assert_same(*(results(model, batch(RIGHT), **names) for model in found))


def test_trainer(tmp_path):
    inputs = batch(RIGHT) | {"labels": torch.tensor([0, 1, 1])}
    rows = [{name: x[n] for name, x in inputs.items()} for n in range(3)]
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=2, optim="sgd", learning_rate=0.1, use_cpu=True, report_to=[],
        gradient_checkpointing=True, disable_tqdm=True,
    )  # fmt: skip
    models = pair("bert", "ForSequenceClassification")
    for model in models:
        with counting_rows(model) as counts:
            transformers.Trainer(model, settings, train_dataset=rows).train()
    assert_same(*([*model.parameters()] for model in models))
    assert set(counts) == {int(RIGHT.sum())}


def _saved_and_loaded(model, folder):
    model.save_pretrained(folder)
    assert json.loads((folder / "config.json").read_text())["fasterattn"]["unpad"] is True
    return type(model).from_pretrained(folder, attn_implementation="fasterattn")


def _with_accelerates_hooks(model, _):
    for module in model.modules():
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.ModelHook())
    return fasterattn.convert(model, unpad=True)


CLONES = {
    "itself": lambda model, _: model,
    "deepcopy": lambda model, _: copy.deepcopy(model),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "by name": _saved_and_loaded,
    "wrapped": _with_accelerates_hooks,
}


@pytest.mark.parametrize("how", CLONES)
@pytest.mark.parametrize("model_type", ["mpnet", "roberta"])
@torch.no_grad()
def test_it_survives_copying_and_is_removed(model_type, how, tmp_path, kernel_calls):
    own, ours = pair(model_type, "ForMaskedLM")
    ours, inputs = CLONES[how](ours, tmp_path), batch(RIGHT)
    with counting_rows(ours) as rows:
        assert_same(results(ours, inputs), results(own, inputs))
    assert set(rows) == {int(RIGHT.sum())}

    kernel_calls.clear()
    assert_same(fasterattn.revert(ours)(**inputs).logits, own(**inputs).logits)
    assert bool(kernel_calls) == (how == "by name") and "fasterattn" not in ours.config.to_dict()
    if how in ("itself", "deepcopy", "pickle"):
        described = ([(type(x), set(vars(x))) for x in m.modules()] for m in (ours, own))
        assert next(described) == next(described)


@torch.no_grad()
def test_it_belongs_to_the_whole_model():
    _, ours = pair("llama", "ForCausalLM")

    def is_unpadded():
        with counting_rows(ours) as rows:
            ours(**batch(RIGHT))
        return max(rows) < RIGHT.numel()

    assert fasterattn.convert(ours.model.layers[:1], top_k=3) and is_unpadded()
    assert fasterattn.convert(ours) and not is_unpadded()
    assert fasterattn.convert(ours.model, unpad=True) and is_unpadded()


@torch.no_grad()
def test_calls_that_run_padded():
    own, ours = pair("mixtral", "ForCausalLM", hidden_size=32)
    for model in (own, ours):
        model.set_experts_implementation("eager")
    nearly_full = torch.ones(3, 12, dtype=torch.long)
    nearly_full[0, -1] = 0
    square = RIGHT[:, None, None].bool() & torch.ones(12, 12, dtype=torch.bool).tril()
    for inputs in (
        batch(nearly_full),
        batch(0 * RIGHT),
        batch(RIGHT) | {"attention_mask": square},
        batch(RIGHT) | {"output_router_logits": True},
    ):
        with counting_rows(ours) as rows:
            assert_same(ours(**inputs).logits, own(**inputs).logits)
        assert max(rows) == RIGHT.numel()


@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
@torch.no_grad()
def test_a_graph_is_right_for_any_mask(model_type):
    own, ours = pair(model_type)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    exported = torch.export.export(ours, (), batch(RIGHT)).module()
    for mask in (RIGHT, LEFT):
        for graph in (compiled, exported):
            assert_same(graph(**batch(mask))[0], own(**batch(mask))[0])


class Smoothing(torch.nn.Module):
    def forward(self, x):
        return x + x.roll(1, 1)


@torch.no_grad()
def test_a_module_that_may_mix_tokens():
    models = pair("bert")
    for model in models:
        model.encoder.layer[1].intermediate.intermediate_act_fn = Smoothing()
    with pytest.warns(UserWarning, match="padded, as it holds Smoothing"):
        assert_same(*(model(**batch(LEFT))[0] for model in models))
    with pytest.raises(ValueError, match="cannot unpad BertModel: it holds Smoothing"):
        fasterattn.convert(models[0], unpad=True)
    assert models[0].config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("t5", {}, "T5ForConditionalGeneration reads its padding, mixes tokens"),
        ("llama4_text", {}, "Llama4ForCausalLM"),
        ("bert", {"chunk_size_feed_forward": 4}, "chunk_size_feed_forward"),
    ],
)
def test_refusals(model_type, settings, reason):
    model = tiny_models.build(model_type, "eager")
    model.config.update(settings)
    with pytest.raises(ValueError, match=reason):
        fasterattn.convert(model, unpad=True)
    with pytest.raises(TypeError, match="unpad"):
        fasterattn.convert(model, unpad="yes")


class Twins(transformers.BertForSequenceClassification):
    def forward(self, input_ids, attention_mask, other_mask):
        masks = attention_mask, other_mask
        return [self.bert(input_ids, mask).pooler_output for mask in masks]


@torch.no_grad()
def test_a_users_head_may_call_the_encoder_with_other_masks():
    own = tiny_models.disturbed(Twins(pair("bert")[0].config)).double()
    ours = fasterattn.convert(copy.deepcopy(own), unpad=True)
    assert_same(*(model(**batch(RIGHT), other_mask=LEFT) for model in (ours, own)))


@pytest.mark.parametrize("model_type", ["albert", "gemma3_text"])
@torch.no_grad()
def test_the_sweep_agrees_with_the_table(model_type):
    verdicts = sweep_unpadded.check(model_type)
    qualified = [name for name, verdict in verdicts.items() if verdict == sweep_unpadded.QUALIFIES]
    assert qualified == json.loads(sweep_unpadded.TABLE.read_text())["models"][model_type]
