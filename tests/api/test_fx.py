"""`torch.fx.symbolic_trace` through the public functions and modules."""

import pickle

import pytest
import torch
from support.inputs import offsets
from torch.fx import symbolic_trace
from torch.testing import assert_close

import fasterattn
from fasterattn import layers

SPARSE, STARTS = fasterattn.SparseMask.longformer(6, 1), offsets(1, 1)
FIXED = torch.randn(3, 2, 6, 8).unbind()
CALLS = {
    "attention": lambda x: fasterattn.attention(x, x, x, mask=SPARSE, top_k=x.shape[1] // 2),
    "lse": lambda x: fasterattn.attention(x, x, x, window=(1, None), return_lse=True)[1],
    "varlen": lambda x: fasterattn.varlen_attention(x, x, x, STARTS, STARTS),
    "weights": lambda x: fasterattn.attention_weights(x, x, rows=slice(2), causal=True),
    "top_k_indices": lambda x: fasterattn.top_k_indices(x, x, 2),
    "sdpa": lambda x: fasterattn.scaled_dot_product_attention(x, x, x, x @ x.mT > 0, top_k=2),
    "self_attention": lambda x: fasterattn.self_attention(x, x, x)[1],
    "masked": lambda x: fasterattn.masked_self_attention(x, x, x, torch.eye(6))[0],
    "sparse_attention": lambda x: fasterattn.sparse_attention(x, x, x, 0.5),
    "only-a-mask": lambda x: fasterattn.scaled_dot_product_attention(*FIXED, x[..., :6] > 0),
    "only-a-bias": lambda x: fasterattn.scaled_dot_product_attention(*FIXED, x[..., :6]),
    "only-a-scale": lambda x: fasterattn.scaled_dot_product_attention(*FIXED, scale=x.shape[0]),
    "only-a-side": lambda x: fasterattn.attention(*FIXED, window=(x.shape[0], 0)),
    "only-a-number": lambda x: fasterattn.attention_weights(*FIXED[:2], top_k=x.shape[0]),
    "indices": lambda x: fasterattn.attention(x, x, x, indices=fasterattn.top_k_indices(x, x, 2)),
    "positional_encoding": lambda x: x + layers.positional_encoding(x.shape[1], 8),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_function(name):
    traced, x = pickle.loads(pickle.dumps(symbolic_trace(CALLS[name]))), torch.randn(2, 6, 8)
    assert_close(traced(x), CALLS[name](x))


def test_an_argument_that_was_left_out_can_still_be_given():
    """A traced module's optional arguments are inputs of its graph."""
    module = layers.MultiHeadAttention(8, 2, causal=True, top_k=3)
    traced, x, memory = symbolic_trace(module), torch.randn(2, 6, 8), torch.randn(2, 4, 8)
    for given in ({}, {"memory": memory}, {"mask": torch.randint(2, (2, 6, 6))}):
        assert_close(traced(x, **given), module(x, **given))
    with pytest.raises(ValueError, match="memory has shape"):
        traced(x, memory=memory[0])


def test_layers(kernel_calls):
    x, memory, padding = torch.randn(2, 6, 8), torch.randn(2, 4, 8), torch.randint(2, (2, 1, 4))
    for module, inputs in (
        (layers.EncoderLayer(8, 2, 8, top_k=3), (memory, padding)),
        (layers.DecoderLayer(8, 2, 8, causal=True), (x, memory, padding.expand(2, 4, 4))),
    ):
        expected = module.eval()(*inputs)
        kernel_calls.clear()
        assert_close(symbolic_trace(module)(*inputs), expected)
        assert kernel_calls


def test_a_layer_with_a_sparse_mask():
    class Local(layers.DecoderLayer):
        def forward(self, x):
            return super().forward(x, x, SPARSE, SPARSE)

    module, x = Local(8, 2, 8).eval(), torch.randn(2, 6, 8)
    assert_close(symbolic_trace(module)(x), module(x))
