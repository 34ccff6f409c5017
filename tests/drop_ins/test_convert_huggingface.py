"""`convert` and `revert` on Hugging Face models, their parts, and what has wrapped them."""

import copy
import functools
import pickle
from pathlib import Path

import accelerate.hooks
import pytest
import torch
from drop_ins import tiny_models

import fasterattn

RELEASE = Path(__file__).parents[1] / "data/release-0.1.0"


@pytest.fixture
def run(kernel_calls):
    """The `top_k` of each kernel call of a model."""

    def top_ks(model):
        kernel_calls.clear()
        with torch.no_grad():
            model(**tiny_models.text_inputs(model, "right"))
        return [problem.top_k for _, problem in kernel_calls]

    return top_ks


@pytest.fixture
def llama():
    return tiny_models.build("llama", "eager", layers=3)


def described(model):
    return [
        (sorted(vars(module)), module.config._attn_implementation, module.config.to_dict())
        for module in model.modules()
        if hasattr(module, "config")
    ]


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def test_top_k_for_some_layers(llama, run):
    layers = fasterattn.convert(llama, top_k=5).model.layers
    assert fasterattn.convert(layers[0]) is layers[0]
    assert run(llama) == [None, 5, 5]
    fasterattn.convert(layers[1:], top_k=2)
    fasterattn.convert(layers[2].self_attn, top_k=3)
    assert run(llama) == run(pickled(llama)) == [None, 2, 3]
    assert run(fasterattn.convert(llama, top_k=4)) == [4, 4, 4]


def test_top_k_for_a_layer_of_a_model_loaded_by_name(run):
    fasterattn.huggingface.register()
    model = tiny_models.build("bert", "fasterattn")
    fasterattn.convert(model.base_model.encoder.layer[1], top_k=2)
    assert run(model) == [None, 2]
    assert run(fasterattn.revert(model)) == [None, None]


def test_parts_that_are_refused(llama, run):
    with pytest.raises(ValueError, match="convert the whole model first"):
        fasterattn.convert(llama.model.layers[0], top_k=2)
    assert run(llama) == []
    fasterattn.convert(fasterattn.convert(llama).model, top_k=2)
    with pytest.raises(ValueError, match="no attention to convert in LlamaMLP"):
        fasterattn.convert(llama.model.layers[0].mlp)
    for part in (llama.model, llama.model.layers[0]):
        with pytest.raises(ValueError, match="revert the whole model"):
            fasterattn.revert(part)
    assert run(llama) == [2, 2, 2]


@pytest.mark.parametrize("clone", [lambda x: x, copy.deepcopy, pickled])
@pytest.mark.parametrize("model_type, attention", [("llama", "sdpa"), ("t5", "eager")])
def test_revert_leaves_no_trace(model_type, attention, clone, run):
    original = tiny_models.build(model_type, attention)
    model = fasterattn.convert(fasterattn.convert(copy.deepcopy(original), top_k=2))
    model = clone(model)
    assert fasterattn.revert(model) is model and described(model) == described(original)
    assert run(model) == []


def test_revert_gives_each_tower_its_own_implementation():
    model = tiny_models.build("clip", {"text_config": "sdpa", "vision_config": "eager"})
    before = described(model)
    assert described(fasterattn.convert(model)) != before
    assert described(fasterattn.revert(model)) == before


def test_revert_keeps_an_implementation_that_was_chosen_since(llama):
    fasterattn.convert(llama, top_k=2).set_attn_implementation("sdpa")
    assert fasterattn.revert(llama).config._attn_implementation == "sdpa"


@pytest.mark.parametrize("clone", [lambda x: x, pickled])
def test_models_that_share_a_config_revert_apart(clone, llama, run):
    second = fasterattn.convert(type(llama)(llama.config), top_k=5)
    first, second = clone((fasterattn.convert(llama, top_k=2), second))
    assert run(fasterattn.revert(first)) == [] and run(second) == [5] * 3
    assert first.config is first.model.layers[0].self_attn.config
    assert run(fasterattn.revert(second)) == []
    assert first.config._attn_implementation == second.config._attn_implementation == "eager"


@pytest.mark.parametrize("converted_again", [False, True])
def test_revert_of_a_model_that_the_release_pickled(converted_again, kernel_calls):
    saved = torch.load(RELEASE / "model-huggingface-top-k.pt", weights_only=False)
    model = fasterattn.convert(saved["model"]) if converted_again else saved["model"]
    fasterattn.revert(model)(**saved["call"])
    assert model.config._attn_implementation == "sdpa" and kernel_calls == []


def test_wrappers_that_lead_to_the_layers_own_forward(llama, run):
    first, second, third = (layer.self_attn for layer in llama.model.layers)

    class Logging(type(third)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    accelerate.hooks.add_hook_to_module(first, accelerate.hooks.ModelHook())
    second.forward = functools.partial(second.forward)
    third.__class__ = Logging
    wrapped = torch.compile(llama, backend="eager")
    fasterattn.convert(wrapped, top_k=2)
    assert run(llama) == [2, 2, 2]
    fasterattn.revert(wrapped)
    assert run(llama) == []


class Passing(torch.nn.Module):
    def forward(self, hidden_states, **_):
        return hidden_states, None


@pytest.mark.parametrize("replaced", ["forward", "class", "module"])
def test_a_model_with_replaced_attention_is_refused_whole(replaced, llama):
    block = llama.model.layers[1]
    if replaced == "forward":
        block.self_attn.forward = Passing().forward
    elif replaced == "class":
        block.self_attn.__class__ = type("Own", (Passing, type(block.self_attn)), {})
    else:
        block.self_attn = Passing()
    before = described(llama)
    with pytest.raises(ValueError, match="runs code that does not call transformers' attention"):
        fasterattn.convert(llama, top_k=2)
    assert described(llama) == before


@pytest.mark.parametrize("replaced", ["forward", "class"])
def test_other_code_that_never_reaches_the_attention_raises(replaced, llama, run):
    layer = llama.model.layers[1].self_attn
    if replaced == "forward":
        layer.forward = lambda hidden_states, **_: (hidden_states, None)
    else:
        layer.__class__ = type("Own", (type(layer),), {"forward": Passing.forward})
    with pytest.raises(ValueError, match="has a forward that does not call fasterattn's attention"):
        run(fasterattn.convert(llama))
    assert run(fasterattn.revert(llama)) == []
