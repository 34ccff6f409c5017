"""Exported models, run in ONNX Runtime against the kernels."""

import io

import onnxruntime
import pytest
import torch
from support.inputs import offsets, operands, some_indices
from torch.export import Dim
from torch.testing import assert_close

import fasterattn
from fasterattn import attention, attention_weights, top_k_indices, varlen_attention

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


def exported(function, inputs, shapes=None):
    program = torch.onnx.export(
        Calling(function).eval(), (inputs,), dynamic_shapes=shapes and (shapes,), verbose=False
    )
    return lambda *inputs: list(program(inputs))


@pytest.mark.slow
def test_every_option_at_other_lengths():
    """Whole numbers give ties. The last lengths are below k, and below the window."""
    slopes, sinks = torch.tensor([1.0, 0.5, 0.0, 2.0]), torch.randn(4)

    def function(query, key, value, mask, bias, indices):
        options = {"mask": mask, "bias": bias, "window": (6, 1), "alibi_slopes": slopes}
        options |= {"query_offset": key.shape[2] - query.shape[2], "scale": 0.5}
        return [
            attention(query, key, value),
            attention(query, key, value, indices=indices, index_block_size=2, softcap=2.0),
            *attention(query, key, value, **options, top_k=4, return_lse=True),
            *attention(query, key, value, **options, sinks=sinks, return_lse=True),
            attention_weights(query, key, **options, top_k=4, rows=[0, -1]),
            top_k_indices(query, key, 4, **options),
            fasterattn.sparse_attention(query, key[:, :1], value[:, :1], 0.5),
        ]

    def inputs(batch, rows, keys):
        mask = torch.rand(batch, 1, rows, keys) < 0.7
        mask[:, :, 0] = False
        return (
            *operands(rows, keys, batch=batch, heads=4, key_heads=2, size=4, integers=True),
            mask,
            torch.randint(2, (rows, keys)).float(),
            some_indices(rows, 2, blocks=(keys + 1) // 2),
        )

    axes = [(0, 2), (0, 2), (0, 2), (0, 2, 3), (0, 1), (0,)]
    shapes = tuple(dict.fromkeys(some, Dim.DYNAMIC) for some in axes)
    run = exported(function, inputs(2, 9, 11), shapes)
    for sizes in ((2, 9, 11), (3, 20, 70), (1, 1, 3)):
        others = inputs(*sizes)
        assert_close(run(*others), function(*others))


def test_sparse_masks_packed_batches_and_other_ranks():
    sparse = fasterattn.SparseMask.from_dense(torch.ones(2, 130, 130).tril(-3).bool())

    slopes = torch.rand(3, 2) / 64

    def function(x, starts):
        tokens, half = x[0].transpose(0, 1), x.half()
        return [
            attention(x, x, x, mask=sparse),
            varlen_attention(
                tokens, tokens, tokens, starts, starts, causal=True, alibi_slopes=slopes
            ),
            fasterattn.scaled_dot_product_attention(x[0], x[0], x[0], is_causal=True),
            attention(x[None], x, x),
            attention(half, half, half),
        ]

    x = torch.randn(1, 2, 130, 4)
    run = exported(function, (x, offsets(60, 70, 0)))
    assert_close(run(x, offsets(5, 0, 100)), function(x, offsets(5, 0, 100)))


class Switched(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.own = fasterattn.layers.EncoderLayer(8, 2, 8, causal=True)
        self.converted = fasterattn.nn.MultiheadAttention(8, 2, batch_first=True, top_k=3)

    def forward(self, x, padding):
        x = self.own(x)
        return *self.converted(x, x, x, padding), top_k_indices(x, x, 2)


def tokens(length):
    return torch.randn(2, length, 8), torch.arange(length) >= torch.tensor([[length], [2]])


@pytest.mark.parametrize("is_program", [False, True], ids=["module", "exported-program"])
def test_modules(is_program):
    model, shapes = Switched().eval(), ({1: Dim.DYNAMIC},) * 2
    source = torch.export.export(model, tokens(9), dynamic_shapes=shapes) if is_program else model
    program = torch.onnx.export(source, tokens(9), dynamic_shapes=shapes, verbose=False)
    others = tokens(14)
    assert_close(tuple(program(*others)), model(*others))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_the_torchscript_exporter():
    model, file, names = Switched().eval(), io.BytesIO(), ["x", "padding"]
    axes = {name: {1: "length"} for name in names}
    torch.onnx.export(model, tokens(9), file, dynamo=False, input_names=names, dynamic_axes=axes)
    session = onnxruntime.InferenceSession(file.getvalue())
    for others in (tokens(14), tokens(2)):
        found = session.run(None, {name: x.numpy() for name, x in zip(names, others, strict=True)})
        assert_close(tuple(map(torch.from_numpy, found)), model(*others))


def test_the_output_is_laid_out_like_the_query():
    """torch's MultiheadAttention views it, as users do."""
    module = torch.nn.MultiheadAttention(8, 2, batch_first=True).eval().requires_grad_(False)

    def function(x):
        heads = x.view(2, 5, 2, 4).transpose(1, 2)
        merged = attention(heads, heads, heads).transpose(1, 2).view(2, 5, 8)
        return [merged, module(x, x, x, need_weights=False)[0]]

    x = torch.randn(2, 5, 8)
    with fasterattn.activate():
        assert_close(exported(function, (x,))(x), function(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_the_torchscript_exporter_follows_numbers_that_come_from_lengths():
    def function(query, key):
        tokens_first = [x.transpose(1, 2) for x in (query, key, key)]
        return (
            fasterattn.sparse_attention(query, key, key, 0.3),
            fasterattn.flash_attn.flash_attn_func(*tokens_first, causal=True),
        )

    file, axes = io.BytesIO(), {"query": {2: "rows"}, "key": {2: "keys"}}
    torch.onnx.export(
        Calling(function), (operands(3, 7)[:2],), file,
        dynamo=False, input_names=list(axes), dynamic_axes=axes,
    )  # fmt: skip
    query, key, _ = operands(4, 20)
    session = onnxruntime.InferenceSession(file.getvalue())
    found = session.run(None, {"query": query.numpy(), "key": key.numpy()})
    assert_close([torch.from_numpy(x) for x in found], list(function(query, key)))
