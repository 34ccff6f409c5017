import copy
import pickle
import subprocess
import sys
import types

import pytest
import torch
import transformers
from drop_ins import sweep, sweep_traits, tiny_models
from drop_ins.against_eager import assert_matches_eager, build
from drop_ins.agreement import assert_agrees, called
from transformers import AttentionInterface
from transformers.models.inkling2 import modeling_inkling2

import fasterattn
from fasterattn.huggingface import _architectures

DECODERS = ["gpt2", "llama", "mistral", "gemma2", "gpt_oss"]
GENERATORS = ["t5", *DECODERS]
MODEL_TYPES = ["bert", *GENERATORS]


def attention_layers(model_type):
    return 6 if model_type == "t5" else 2


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_logits_and_gradients(model_type, padding, kernel_calls):
    model = build(model_type)
    inputs = tiny_models.text_inputs(model, padding)
    assert_matches_eager(model, lambda m: tiny_models.prediction(m, inputs))
    count = attention_layers(model_type)
    assert called(kernel_calls) == ["forward"] * count + ["backward"] * count


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("model_type", GENERATORS)
def test_generation(model_type, cache, beams, padding, kernel_calls):
    model = fasterattn.convert(build(model_type, "eager"))
    inputs = tiny_models.text_inputs(model, padding)
    options = {"cache_implementation": cache, "num_beams": beams}
    assert_matches_eager(model, lambda m: tiny_models.generated_logits(m, inputs, **options))
    assert len(kernel_calls) == (14 if model_type == "t5" else 6)


@pytest.mark.parametrize("model_type", DECODERS)
@torch.no_grad()
def test_several_new_tokens_after_a_cache(model_type):
    def continued(model):
        ids = tiny_models.text_inputs(model)["input_ids"]
        return model(ids[:, 8:], cache=model(ids[:, :8], use_cache=True).past_key_values).logits

    assert_matches_eager(build(model_type), continued)


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_sink_for_each_query(need_weights, kernel_calls):
    def run(function):
        def outputs(query, key, value, sinks):
            output, weights = function(
                layer, query, key, value, None,
                scaling=0.5, sinks=sinks, output_attentions=need_weights,
            )  # fmt: skip
            return output, weights if need_weights else None

        return outputs

    fasterattn.huggingface.register()
    layer = types.SimpleNamespace(num_key_value_groups=2, is_causal=False, training=False)
    shapes = (2, 4, 7, 8), (2, 2, 9, 8), (2, 2, 9, 8), (2, 4, 7, 1)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    ours, theirs = AttentionInterface()["fasterattn"], modeling_inkling2.eager_attention_forward
    assert_agrees(run(ours), run(theirs), *inputs)
    assert kernel_calls


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_output_attentions(model_type, kernel_calls):
    def outputs(model):
        found = model(**tiny_models.text_inputs(model, "right"), output_attentions=True)
        weights = [w for name in found if name.endswith("attentions") for w in found[name]]
        assert len(weights) == attention_layers(model_type)
        return found.logits, *weights

    assert_matches_eager(build(model_type), outputs)
    assert called(kernel_calls) == ["weights"] * attention_layers(model_type)


@torch.no_grad()
def test_common_masks_take_no_quadratic_memory(kernel_calls):
    for model, padding in ((build("llama"), None), (build("bert"), "right")):
        model(**tiny_models.text_inputs(model, padding))
    causal, padded = kernel_calls[0][1], kernel_calls[2][1]
    assert causal.mask is None and causal.bias is None and causal.right == 0
    assert padded.mask.stride(2) == 0


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32], ids=str)
def test_a_callers_own_mask(dtype):
    visible = (torch.rand(2, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)

    def run(mask):
        return lambda m: m(**tiny_models.text_inputs(m), attention_mask=mask).logits

    additive = visible.float().log()
    ours = run(visible if dtype is torch.bool else additive)
    assert_matches_eager(build("llama"), ours, run(additive))


def test_dropout_and_checkpointing(kernel_calls):
    def gradient(model):
        torch.manual_seed(1)
        model(**tiny_models.text_inputs(model), use_cache=False).logits.square().sum().backward()
        return model.get_input_embeddings().weight.grad

    model, checkpointed = build("gpt2").train(), build("gpt2").train()
    checkpointed.activation_checkpointing_enable()
    assert torch.equal(gradient(model), gradient(checkpointed))
    assert {problem.dropout_p for _, problem in kernel_calls} == {model.config.attn_pdrop}


@pytest.mark.parametrize("model_type", ["bert", "gpt_oss"])
@torch.no_grad()
def test_compiles_to_one_graph(model_type, kernel_calls):
    model = fasterattn.convert(tiny_models.build(model_type, "eager"), top_k=3)
    model.set_experts_implementation("batched_mm" if model_type == "gpt_oss" else "eager")
    inputs = tiny_models.text_inputs(model, "right")
    logits = torch.compile(model, fullgraph=True, backend="eager")(**inputs).logits
    assert [problem.top_k for _, problem in kernel_calls] == [3, 3]
    assert torch.equal(logits, model(**inputs).logits)


@torch.no_grad()
def test_each_model_has_its_own_top_k(kernel_calls):
    first = fasterattn.convert(build("t5", "eager"), top_k=2)
    second = fasterattn.convert(type(first)(first.config), top_k=5)  # they share a config
    copied = copy.deepcopy(first)
    for model in (first, second, fasterattn.convert(copy.deepcopy(first)), copied):
        model(**tiny_models.text_inputs(model))
    assert [problem.top_k for _, problem in kernel_calls] == [2] * 6 + [5] * 6 + [None] * 6 + [
        2
    ] * 6


def test_a_pickled_model_works_in_a_new_process():
    model = fasterattn.convert(build("gpt2", "eager"), top_k=2)
    inputs = tiny_models.text_inputs(model, "left")
    script = """
import pickle, sys, torch
model, inputs, expected = pickle.load(sys.stdin.buffer)
assert torch.equal(model(**inputs).logits, expected)
"""
    job = pickle.dumps((model, inputs, model(**inputs).logits.detach()))
    subprocess.run([sys.executable, "-c", script], input=job, check=True)


def test_convert_refuses_a_model_with_its_own_attention():
    model = tiny_models.build("bloom", "eager")
    with pytest.raises(ValueError, match="bloom does not call transformers' attention interface"):
        fasterattn.convert(model)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    "model_type, outcome",
    [
        ("bloom", sweep.OWN_ATTENTION),  # would misread a bool mask, and lose causality
        ("pegasus_x", sweep.MATCHES_UNPACKED),  # claims flash attention, but its flags are wrong
        ("splinter", sweep.MATCHES),  # has no is_causal flag
        ("gemma4_text", sweep.MATCHES),  # drops queries unless the implementation is named sdpa
        ("granite_swa", sweep.MATCHES),  # reports its weights before the sinks take their share
        ("vit", sweep.MATCHES),
        ("llava", sweep.MATCHES),  # has a tower
    ],
)
@pytest.mark.slow
def test_awkward_architectures(model_type, outcome):
    found, detail, *_ = sweep.check(model_type)
    assert found == outcome, detail


@pytest.mark.parametrize("model_type", ["bart", "granite_swa", "roberta"])
def test_the_table_holds_what_the_sweep_learns(model_type):
    *_, learned = sweep.check(model_type, learn=True)
    assert learned["seen"] and not sweep_traits.differs(learned, _architectures.TABLE)


@pytest.mark.parametrize("before", ["eager", "fasterattn"])
@torch.no_grad()
def test_a_tower_with_no_mask_and_no_flag_stays_bidirectional(before, kernel_calls):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = transformers.BridgeTowerConfig(
        **sizes, text_config=sizes | {"vocab_size": 20, "intermediate_size": 8},
        vision_config=sizes | {"image_size": 8, "patch_size": 4},
    )  # fmt: skip
    own = transformers.BridgeTowerModel(config).eval()
    fasterattn.huggingface.register()
    model = type(own)._from_config(copy.deepcopy(config), attn_implementation=before).eval()
    model.load_state_dict(own.state_dict())
    inputs = {"input_ids": torch.arange(3, 9)[None], "pixel_values": torch.randn(1, 3, 8, 8)}
    torch.testing.assert_close(fasterattn.convert(model)(**inputs)[:2], own(**inputs)[:2])
    assert kernel_calls


@pytest.mark.parametrize("before", ["eager", "sdpa"])
@torch.no_grad()
def test_a_model_with_two_results_keeps_the_one_that_it_had(before, kernel_calls):
    own, other = (
        tiny_models.build("paligemma", x)
        for x in (before, {"eager": "sdpa", "sdpa": "eager"}[before])
    )
    inputs = tiny_models.text_inputs(own)
    expected = own(**inputs)[0]
    assert not torch.allclose(other(**inputs)[0], expected, atol=1e-3)
    torch.testing.assert_close(fasterattn.convert(own)(**inputs)[0], expected)
    assert kernel_calls


def test_the_sweep_reports_the_cases_that_it_drops(monkeypatch, capsys):
    def cannot_generate(*_, **__):
        raise RuntimeError("no cache")

    monkeypatch.setattr(tiny_models, "generated_logits", cannot_generate)
    monkeypatch.setattr("transformers.logging.set_verbosity", lambda level: None)
    monkeypatch.setattr("sys.argv", ["sweep", "gpt2"])
    assert not sweep.main()
    printed = capsys.readouterr().out
    assert "matches (1): gpt2" in printed and "cannot run them itself (4)" in printed
    assert "gpt2, unpadded static: RuntimeError: no cache" in printed
