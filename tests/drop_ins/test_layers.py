import math
from pathlib import Path

import pytest
import torch
from drop_ins import unfused
from drop_ins.agreement import assert_agrees, called

from fasterattn import SparseMask, layers

BATCH = HEADS = 4  # equal, so that a 3-D mask could be mistaken for one per head
WIDTH, TARGET, SOURCE = 32, 9, 14


def pair(name, *sizes, top_k=None, **options):
    theirs = getattr(unfused, name)(WIDTH, HEADS, *sizes, top_k=top_k)
    ours = getattr(layers, name)(WIDTH, HEADS, *sizes, top_k=top_k, **options).eval()
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def tokens(length):
    return torch.randn(BATCH, length, WIDTH, requires_grad=True)


def mask_of(*shape):
    return (torch.rand(shape) < 0.7).index_fill(-1, torch.arange(3), True).long()


@pytest.mark.parametrize("top_k", [None, 3])
@pytest.mark.parametrize("leading", [(), (BATCH,), (BATCH, 1), (BATCH, HEADS)], ids=str)
def test_encoder_layer(top_k, leading, kernel_calls):
    mask = mask_of(*leading, SOURCE, SOURCE)
    assert_agrees(*pair("EncoderLayer", 48, top_k=top_k), tokens(SOURCE), mask)
    assert called(kernel_calls) == ["forward", "backward"]


@pytest.mark.parametrize("top_k", [None, 3])
def test_decoder_layer(top_k, kernel_calls):
    masks = mask_of(BATCH, 1, SOURCE), mask_of(TARGET, TARGET)
    assert_agrees(*pair("DecoderLayer", 48, top_k=top_k), tokens(TARGET), tokens(SOURCE), *masks)
    assert [problem.top_k for _, problem in kernel_calls] == [top_k] * 4


def test_memory_supplies_keys_and_values_and_is_not_causal():
    assert_agrees(*pair("MultiHeadAttention", causal=True), tokens(TARGET), memory=tokens(SOURCE))


def test_causal_does_the_work_of_a_triangular_mask():
    ours, _ = pair("DecoderLayer", 48, causal=True)
    masked = layers.DecoderLayer(WIDTH, HEADS, 48).eval()
    masked.load_state_dict(ours.state_dict())
    masked.register_forward_pre_hook(lambda _, x: (*x, None, torch.ones(TARGET, TARGET).tril()))
    assert_agrees(ours, masked, tokens(TARGET), tokens(SOURCE))


def test_a_sparse_mask_serves_as_a_mask():
    layer, x, mask = (
        layers.MultiHeadAttention(WIDTH, HEADS),
        tokens(9),
        SparseMask.documents([4, 5]),
    )
    assert torch.equal(layer(x, mask), layer(x, mask.to_dense()))


@pytest.mark.parametrize("transform", ["eager", "compiled", "vmap"])
def test_the_encoders_square_mask_is_taken_only_if_it_is_padding(transform):
    layer = run = layers.DecoderLayer(WIDTH, HEADS, 48).eval()
    if transform == "compiled":
        run = torch.compile(layer, fullgraph=True, backend="aot_eager")
    elif transform == "vmap":

        def run(*inputs):
            return torch.vmap(layer)(*(x[None] for x in inputs))[0]

    x, memory, padding = tokens(TARGET), tokens(SOURCE), mask_of(BATCH, 1, SOURCE)
    assert torch.equal(run(x, memory, padding.repeat(1, SOURCE, 1)), run(x, memory, padding))
    with pytest.raises((ValueError, RuntimeError), match=r"src_mask .* expected \[batch, target"):
        run(x, memory, mask_of(BATCH, SOURCE, SOURCE))


def test_self_attention_only_projects():
    module, x = layers.SelfAttention(WIDTH, HEADS), tokens(5)
    assert (module.d_model, module.num_heads, module.d_k) == (WIDTH, HEADS, 8)
    for projected, linear in zip(module(x), (module.W_q, module.W_k, module.W_v), strict=True):
        assert torch.equal(projected, linear(x).view(BATCH, 5, HEADS, 8).transpose(1, 2))


def test_dropout_spares_the_weights(kernel_calls):
    layer, x = layers.EncoderLayer(WIDTH, HEADS, 48, 0.5), tokens(5)
    assert not torch.equal(layer(x), layer(x))
    assert [problem.dropout_p for _, problem in kernel_calls] == [0, 0]


def test_backend_reaches_both_attentions(kernel_calls):
    layers.DecoderLayer(WIDTH, HEADS, 48, backend="reference")(tokens(3), tokens(5))
    assert kernel_calls == []


@pytest.mark.parametrize("width", [1, 6, 7])
def test_positional_encoding(width):
    expected = [
        [(math.sin, math.cos)[c % 2](p / 10000 ** (c // 2 * 2 / width)) for c in range(width)]
        for p in range(3000)
    ]
    error = layers.positional_encoding(3000, width) - torch.tensor(expected)
    assert error.dtype is torch.float32 and error.abs().max() <= torch.finfo().eps


def test_errors():
    layer = layers.DecoderLayer(WIDTH, HEADS, 48)
    with pytest.raises(ValueError, match="num_heads must divide d_model, 32, got 5"):
        layers.EncoderLayer(WIDTH, 5, 48)
    with pytest.raises(ValueError, match="top_k must be at least 1"):
        layers.EncoderLayer(WIDTH, HEADS, 48, top_k=0)
    with pytest.raises(ValueError, match=r"x has shape \[5, 32\], expected \[batch, length, 32\]"):
        layer(tokens(5)[0], tokens(5))
    with pytest.raises(TypeError, match="encoder_output must be a tensor"):
        layer(tokens(5), None)
    with pytest.raises(ValueError, match=r"tgt_mask has negative entries.*bias"):
        layer(
            tokens(5), tokens(5), tgt_mask=torch.nn.Transformer.generate_square_subsequent_mask(5)
        )
    with pytest.raises(ValueError, match=r"src_mask has shape \[4, 3, 7\].*\[4, 5, 7\]"):
        layer(tokens(5), tokens(7), torch.ones(BATCH, 3, 7))


def test_a_pickled_fx_graph_of_an_earlier_release():
    """Commit 649de55 traced a parent of `MultiHeadAttention(8, 2, top_k=2)`, and ran it."""
    path = Path(__file__).parents[1] / "data/release-649de55/traced.pt"
    graph, x, expected = torch.load(path, weights_only=False)
    torch.testing.assert_close(graph(x), expected)
