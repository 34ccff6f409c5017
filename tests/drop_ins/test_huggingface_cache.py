"""`fasterattn.huggingface.Cache`."""

import copy
import pickle

import pytest
import torch
import transformers
from drop_ins import tiny_models
from support.inputs import dtype_name

import fasterattn
from fasterattn import dequantize, quantize
from fasterattn.huggingface import Cache

DTYPES = [None, torch.bfloat16, torch.int8]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda x: x and dtype_name(x))


class Rounding(transformers.DynamicCache):
    """The definition: transformers' cache, given what a narrow one would stand for."""

    def __init__(self, config, dtype):
        super().__init__(config=config)
        self.rounded = {
            None: lambda x: x,
            torch.bfloat16: lambda x: x.bfloat16().to(x.dtype),
            torch.int8: lambda x: dequantize(quantize(x)).to(x.dtype),
        }[dtype]

    def update(self, keys, values, *others, **keywords):
        return super().update(self.rounded(keys), self.rounded(values), *others, **keywords)


def build(model_type, **settings):
    settings |= {"num_key_value_heads": 4} if model_type == "deepseek_v3" else {}
    return tiny_models.build(model_type, "eager", dropout=False, **settings)


def generated(model, cache, side="left", count=40, **options):
    inputs = tiny_models.text_inputs(model, side)
    if side is None:
        inputs = {"input_ids": inputs["input_ids"][:1].repeat(1, 2)}
    output = model.generate(
        **inputs, cache=cache, min_new_tokens=count, max_new_tokens=count,
        do_sample=False, output_logits=True, return_dict_in_generate=True, **options,
    )  # fmt: skip
    return torch.stack(output.logits)


def assert_same(found, expected, dtype):
    """A number near a tie may be rounded the other way, which moves later logits a little."""
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 if dtype is None else 2e-3)


@each_dtype
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3, "count": 8}, {"prompt_lookup_num_tokens": 4, "side": None}],
    ids=["greedy", "beams", "assisted"],
)
def test_generation(model_type, dtype, options, kernel_calls):
    own = build(model_type)
    ours = fasterattn.convert(copy.deepcopy(own))
    found = generated(ours, Cache(ours.config, dtype), **options)
    assert_same(found, generated(own, Rounding(own.config, dtype), **options), dtype)
    stored = {None: torch.float32, torch.int8: torch.uint8}.get(dtype, dtype)
    assert {(x.key.dtype, x.value.dtype) for _, x in kernel_calls} == {(stored, stored)}


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=dtype_name)
@pytest.mark.parametrize(
    ("model_type", "how"),
    [
        ("llama", lambda model: model),
        ("llama", lambda model: model.set_attn_implementation("sdpa") or model),
        ("llama", lambda model: fasterattn.convert(model, unpad=True)),
        ("deepseek_v3", fasterattn.convert),
        ("diffllama", fasterattn.convert),
    ],
    ids=["eager", "sdpa", "unpadded", "latent", "split-values"],
)
def test_any_other_code_sees_the_widened_rows(model_type, how, dtype):
    own = build(model_type)
    found = generated(how(copy.deepcopy(own)), Cache(own.config, dtype), count=5)
    assert_same(found, generated(own, Rounding(own.config, dtype), count=5), dtype)


@torch.no_grad()
def test_attention_weights_and_a_16_bit_model():
    own = build("llama")
    ours, inputs = fasterattn.convert(copy.deepcopy(own)), tiny_models.text_inputs(own)
    found = ours(**inputs, past_key_values=Cache(own.config, torch.int8), output_attentions=True)
    expected = own(**inputs, cache=Rounding(own.config, torch.int8), output_attentions=True)
    assert_same(found.attentions, expected.attentions, torch.int8)
    for dtype in (torch.int8, torch.bfloat16):
        logits = ours.half()(**inputs, cache=Cache(own.config, dtype)).logits
        torch.testing.assert_close(logits.float(), expected.logits, rtol=0, atol=0.02)


def append(cache, count, layer=0):
    new = torch.randn(2, 2, count, 8)
    return new, cache.update(new, -new, layer)[0]


def slots_of(layer):
    return layer.keys.untyped_storage().nbytes() // (
        layer.keys[:, :, 0].numel() * layer.keys.itemsize
    )


def test_it_appends_in_place_and_grows_by_steps():
    cache = Cache(build("llama").config)
    steps = [append(cache, 1) for _ in range(1000)]
    assert torch.equal(steps[-1][1], torch.cat([new for new, _ in steps], 2))
    assert len({held.data_ptr() for _, held in steps}) < 20
    assert slots_of(cache.layers[0]) <= 1250

    cache.crop(-10)
    cache.reorder_cache(torch.tensor([1, 1]))
    assert append(cache, 5)[1].data_ptr() == steps[-1][1].data_ptr()
    assert cache.get_seq_length() == 995


@each_dtype
def test_a_sliding_layer_holds_about_its_window(dtype):
    cache = Cache(build("mistral", sliding_window=100).config, dtype)
    for count in (1000, *[1] * 300, 500, 3):
        assert append(cache, count)[1].shape[2] in (1000, 99 + count)
        assert slots_of(cache.layers[0]) <= 160


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)
def test_a_copy_goes_its_own_way(clone):
    cache = Cache(build("llama").config)
    with torch.inference_mode():
        prompt, _ = append(cache, 7)
    append(cache, 1)
    cache.crop(-1)
    for new, held in [append(each, 1) for each in (clone(cache), cache)]:
        assert torch.equal(held, torch.cat([prompt, new], 2))


def test_selecting_and_resetting():
    cache = Cache(build("llama").config, torch.int8)
    prompt, _ = append(cache, 7)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([2, 0]))
    assert torch.equal(append(cache, 1)[1][:, :, :7], dequantize(quantize(prompt.flip(0))))
    with pytest.raises(ValueError, match="make a new one for another batch"):
        cache.update(prompt[:1], prompt[:1], 0)
    cache.reset()
    assert cache.update(prompt[:1], prompt[:1], 0)[0].shape == (1, 2, 7, 8)


@pytest.mark.parametrize("compiled", [False, True], ids=["gradients", "compiled"])
def test_two_steps_where_nothing_may_change_in_place(compiled):
    own = build("llama")
    ours, ids = fasterattn.convert(copy.deepcopy(own)), tiny_models.text_inputs(own)["input_ids"]
    found = []
    for model, kind in ((ours, Cache), (own, Rounding)):
        cache = kind(own.config, torch.int8 if compiled else None)
        run = torch.compile(model, backend="eager") if compiled and model is ours else model
        with torch.set_grad_enabled(not compiled):
            logits = torch.cat([run(x, cache=cache).logits for x in ids.chunk(2, 1)], 1)
        found.append(
            logits if compiled else torch.autograd.grad(logits.mean(), [*model.parameters()])
        )
    assert_same(*found, torch.int8 if compiled else None)


def test_refusals():
    config = build("llama").config
    with pytest.raises(ValueError, match="dtype must be None, .* got torch.uint8"):
        Cache(config, torch.uint8)
    with pytest.raises(TypeError, match="config must be the model's config, got LlamaForCausalLM"):
        Cache(build("llama"))
    with pytest.raises(ValueError, match="encoder-decoder"):
        Cache(transformers.T5Config())
