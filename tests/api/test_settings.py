"""Each field of `Settings` reaches the kernels from every entry point."""

import pytest
import torch
from drop_ins import tiny_models

import fasterattn
from fasterattn import flash_attn, layers
from fasterattn._core.settings import Settings

OTHER_VALUES = Settings(top_k=2, precision="low")
X, STARTS = torch.randn(2, 6, 6, 8), torch.tensor([0, 6])
STACKED, OFFSETS = torch.randn(2, 6, 3, 2, 8), (STARTS, STARTS, 6, 6)
NO_WEIGHTS = X[0], X[0], X[0], None, False


def active(function, *arguments, **settings):
    with fasterattn.activate(**settings):
        function(*arguments)


def converted(model, inputs, **settings):
    fasterattn.convert(model, **settings)(**inputs)


def llama():
    return tiny_models.build("llama", "eager")


def jagged():
    return torch.nested.nested_tensor(list(X), layout=torch.jagged).transpose(1, 2)


ENTRY_POINTS = {
    "attention": lambda **s: fasterattn.attention(X, X, X, **s),
    "varlen": lambda **s: fasterattn.varlen_attention(X[0], X[0], X[0], STARTS, STARTS, **s),
    "sdpa": lambda **s: fasterattn.scaled_dot_product_attention(X, X, X, **s),
    "jagged": lambda **s: fasterattn.scaled_dot_product_attention(*[jagged()] * 3, **s),
    "activate": lambda **s: active(torch.nn.functional.scaled_dot_product_attention, X, X, X, **s),
    "activate-module": lambda **s: active(torch.nn.MultiheadAttention(8, 2), *NO_WEIGHTS, **s),
    "nn": lambda **s: fasterattn.nn.MultiheadAttention(8, 2, **s)(*NO_WEIGHTS),
    "attention-layer": lambda **s: layers.MultiHeadAttention(8, 2, **s)(X[0]),
    "encoder-layer": lambda **s: layers.EncoderLayer(8, 2, 8, **s)(X[0]),
    "decoder-layer": lambda **s: layers.DecoderLayer(8, 2, 8, **s)(X[0], X[1]),
    "convert": lambda **s: converted(torch.nn.TransformerEncoderLayer(8, 2), {"src": X[0]}, **s),
    "convert-layers": lambda **s: converted(layers.EncoderLayer(8, 2, 8), {"x": X[0]}, **s),
    "huggingface": lambda **s: converted(llama(), {"input_ids": STARTS[None]}, **s),
    "huggingface-packed": lambda **s: converted(llama(), tiny_models.packed_inputs(), **s),
    "flash": lambda **s: flash_attn.flash_attn_func(X, X, X, **s),
    "flash-kv": lambda **s: flash_attn.flash_attn_kvpacked_func(X, STACKED[:, :, 1:], **s),
    "flash-qkv": lambda **s: flash_attn.flash_attn_qkvpacked_func(STACKED, **s),
    "flash-varlen": lambda **s: flash_attn.flash_attn_varlen_func(*[X[0]] * 3, *OFFSETS, **s),
    "flash-varlen-kv": lambda **s: flash_attn.flash_attn_varlen_kvpacked_func(
        X[0], STACKED[0, :, 1:], *OFFSETS, **s
    ),
    "flash-varlen-qkv": lambda **s: flash_attn.flash_attn_varlen_qkvpacked_func(
        STACKED[0], STARTS, 6, **s
    ),
    "flash-cache": lambda **s: flash_attn.flash_attn_with_kvcache(X, X, X, **s),
}


@pytest.mark.parametrize("name", Settings._fields)
@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_it_arrives_or_is_refused_by_name(entry_point, name, kernel_calls):
    value = getattr(OTHER_VALUES, name)
    ENTRY_POINTS[entry_point](**{name: value})
    assert {getattr(problem, name) for _, problem in kernel_calls} == {value}
    with pytest.raises((TypeError, ValueError), match=name):
        ENTRY_POINTS[entry_point](**{name: "nonsense"})
