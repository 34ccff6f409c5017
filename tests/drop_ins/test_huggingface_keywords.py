"""What a model's caller or its layers say: causality, weights, chosen keys, and the rest."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers
from drop_ins import tiny_models
from drop_ins.against_eager import assert_matches_eager, build
from drop_ins.agreement import called
from transformers.masking_utils import create_bidirectional_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import fasterattn
from fasterattn.huggingface._forward import attention_forward

SPARSE = tiny_models.CHOOSING_KEYS


class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own"


def tempered(module, query, key, value, mask, temperature=1.0, **_):
    return ((query @ key.mT / temperature).softmax(-1) @ value).transpose(1, 2), None


class OwnAttention(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, x, mask, **keywords):
        function = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, tempered)
        return function(self, x, x, x, mask, **keywords)[0]


class OwnModel(transformers.PreTrainedModel):
    config_class, _supports_sdpa = OwnConfig, True

    def __init__(self, config):
        super().__init__(config)
        self.layer = OwnAttention(config)
        self.post_init()

    def forward(self, x, makes_mask, **keywords):
        mask = create_bidirectional_mask(self.config, x[:, 0], None) if makes_mask else None
        return self.layer(x, mask, **keywords)


@pytest.mark.parametrize("makes_mask", [False, True])
@pytest.mark.parametrize("flag", [None, False, True])
@pytest.mark.parametrize("is_causal", [None, False, True])
def test_the_call_outranks_the_flag_as_on_sdpa(is_causal, flag, makes_mask, kernel_calls):
    model, x = OwnModel(OwnConfig()), torch.randn(1, 2, 6, 8)
    if flag is not None:
        model.layer.is_causal = flag
    expected = model(x, makes_mask, is_causal=is_causal)
    found = fasterattn.convert(model)(x, makes_mask, is_causal=is_causal)
    torch.testing.assert_close(found, expected)
    assert called(kernel_calls) == ["forward"]


@pytest.mark.parametrize("model_type", ["llama", "stablelm"])
def test_a_decoder_told_not_to_be_causal(model_type):
    model = build(model_type)
    inputs = tiny_models.text_inputs(model)
    assert_matches_eager(model, lambda m: m(**inputs, is_causal=False).logits)
    assert not torch.allclose(model(**inputs, is_causal=False).logits, model(**inputs).logits)


@pytest.mark.parametrize("by_config", [False, True])
@pytest.mark.parametrize("training", [False, True], ids=["eval", "training"])
@pytest.mark.parametrize("model_type", ["falcon", "stablelm"])
def test_weights_from_layers_that_are_not_told(model_type, training, by_config, kernel_calls):
    def weights(model):
        model.config._output_attentions = by_config  # its setter takes eager attention only
        keywords = {} if by_config else {"output_attentions": True}
        return model(**tiny_models.text_inputs(model), **keywords).attentions

    assert_matches_eager(build(model_type).train(training), weights)
    assert called(kernel_calls) == ["weights"] * 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "stablelm"])
def test_weights_under_checkpointing_leave_the_gradients_right(model_type, reentrant):
    def results(model):
        found = model.train()(**tiny_models.text_inputs(model), output_attentions=True)
        found.logits.square().sum().backward()
        return *found.attentions, model.get_input_embeddings().weight.grad

    model = build(model_type)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    expected = results(build(model_type, "eager"))
    torch.testing.assert_close(results(model), expected, rtol=1e-4, atol=1e-4)


def keys_listed(kernel_calls):
    """For each call with indices, how many keys a row may keep."""
    problems = [problem for _, problem in kernel_calls if problem.indices is not None]
    return [problem.indices.shape[-1] * problem.index_block_size for problem in problems]


@pytest.mark.parametrize("model_type", SPARSE)
@torch.no_grad()
def test_the_sweeps_models_keep_fewer_keys_than_there_are(model_type, kernel_calls):
    model = build(model_type, **SPARSE[model_type])
    model(**tiny_models.text_inputs(model))
    assert 0 < max(keys_listed(kernel_calls)) <= tiny_models.LENGTH // 2


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa", "minimax_m3_vl_text"])
def test_layers_that_choose_their_keys(model_type, padding, kernel_calls):
    model = build(model_type, **SPARSE[model_type])
    inputs = tiny_models.text_inputs(model, padding)
    assert_matches_eager(model, lambda m: tiny_models.prediction(m, inputs), **SPARSE[model_type])
    assert set(keys_listed(kernel_calls)) == {4}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("model_type", ["deepseek_v32", "minimax_m3_vl_text"])
def test_generation_with_chosen_keys(model_type, cache, kernel_calls):
    def generate(model):
        inputs = tiny_models.text_inputs(model, "left")
        return tiny_models.generated_logits(model, inputs, cache_implementation=cache)

    assert_matches_eager(build(model_type, **SPARSE[model_type]), generate, **SPARSE[model_type])
    assert len(keys_listed(kernel_calls)) >= 3


@pytest.mark.parametrize("model_type", ["llama", "bert", "t5"])
@torch.no_grad()
def test_batch_keys_that_attention_never_reads(model_type):
    model = build(model_type)
    inputs = tiny_models.text_inputs(model)
    ids = inputs["input_ids"]
    others = {
        "special_tokens_mask": ids * 0, "completion_mask": ids > 9, "loss_weights": ids.float(),
        "indices": torch.tensor([7, 3]), "note": "hi",
    }  # fmt: skip
    assert torch.equal(model(**inputs, **others).logits, model(**inputs).logits)


@pytest.mark.parametrize("name", ["head_mask", "attn_bias", "block_indices", "score_mod"])
def test_keywords_that_would_change_the_result_are_refused(name):
    model = build("llama")
    with pytest.raises(ValueError, match=f"LlamaAttention passed {name}"):
        model(**tiny_models.text_inputs(model), **{name: torch.ones(4)})


def test_a_layer_of_other_code_may_read_any_keyword():
    model, x = fasterattn.convert(OwnModel(OwnConfig())), torch.randn(1, 2, 6, 8)
    model(x, False, use_cache=False)
    with pytest.raises(ValueError, match="OwnAttention passed temperature"):
        model(x, False, temperature=2.0)


def test_transformers_own_attention_reads_only_what_ours_does():
    """So any other keyword may be ignored there."""
    eager = re.compile(r"^def \w*eager_attention_forward\(.*?(?=^\w|^@)", re.MULTILINE | re.DOTALL)
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    sources = {found for file in files for found in eager.findall(file.read_text("utf-8"))}
    functions = [ast.parse(source).body[0] for source in sources]
    assert len(functions) > 20 and not any(re.search(r"kwargs[.\[]", x) for x in sources)
    read = {each.arg for x in functions for each in (*x.args.args[5:], *x.args.kwonlyargs)}
    assert read <= set(inspect.signature(attention_forward).parameters)


def test_indices_of_unclear_origin_are_refused():
    model = build("llama")
    with pytest.raises(ValueError, match="LlamaAttention passed indices"):
        model(**tiny_models.text_inputs(model), indices=torch.zeros(2, 12, 1, dtype=torch.int32))
    x = torch.randn(1, 2, 6, 8)
    with pytest.raises(ValueError, match="Identity passed indices"):
        ALL_ATTENTION_FUNCTIONS["fasterattn"](
            torch.nn.Identity(), x, x, x, None, indices=torch.tensor([1, 3])
        )
