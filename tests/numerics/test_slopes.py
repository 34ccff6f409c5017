"""ALiBi with slopes of its own for each sequence."""

import pytest
import torch
from support.inputs import offsets, operands, some_indices
from torch.testing import assert_close

from fasterattn import attention, attention_weights, top_k_indices, varlen_attention
from fasterattn._functional.normalise import describe
from fasterattn.backends import sdpa


def as_bias(slopes, length):
    positions = torch.arange(length)
    return -slopes[..., None, None] * (positions - positions[:, None]).abs()


@pytest.mark.parametrize("queries", [1, 70])
def test_a_batch(target, top_k, queries):
    inputs = operands(queries, 90, batch=3, heads=4, key_heads=2)
    target.check(*inputs, alibi_slopes=torch.rand(4, 3).t() / 8, query_offset=9, top_k=top_k)


def test_listed_keys(target):
    options = {"alibi_slopes": torch.rand(3, 2), "indices": some_indices(9, 4, blocks=9)}
    target.check(*operands(9, batch=3), **options)


def test_packed_sequences(target, top_k):
    options = {"cu_seqlens": (offsets(5, 0, 66), offsets(70, 3, 20)), "top_k": top_k}
    target.check(*operands(75, 95), alibi_slopes=torch.rand(3, 2) / 8, **options)


def test_weights_and_top_k_indices(target):
    query, key, slopes = target.place((*operands(9, batch=3)[:2], torch.rand(3, 2)))
    ours = {"alibi_slopes": slopes, "backend": target.backend}
    plain = {"bias": target.place(as_bias(slopes.cpu(), 9)), "backend": "reference"}
    for rows in (None, [7, 0]):
        assert_close(*(attention_weights(query, key, rows=rows, **x) for x in (ours, plain)))
    assert torch.equal(*(top_k_indices(query, key, 3, **x) for x in (ours, plain)))


@pytest.mark.parametrize("shape", [(3, 2), (1, 2), (4, 1, 2), (4, 3, 2), (1, 1, 2)], ids=str)
@pytest.mark.parametrize("mask", [None, torch.arange(60).view(4, 1, 1, 3, 5)[..., :1, :] % 3 > 0])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_several_batch_axes(shape, mask, backend):
    """That mask does not fold, so the call runs slice by slice."""
    inputs, slopes = torch.randn(3, 4, 3, 2, 5, 8), torch.rand(shape)
    expected = attention(*inputs, mask=mask, bias=as_bias(slopes, 5), backend="reference")
    assert_close(attention(*inputs, mask=mask, alibi_slopes=slopes, backend=backend), expected)


def test_vmap_and_sdpa():
    inputs, slopes = torch.randn(3, 4, 3, 2, 5, 8), torch.rand(3, 2)
    expected = attention(*inputs, bias=as_bias(slopes, 5))
    assert_close(torch.vmap(lambda *x: attention(*x, alibi_slopes=slopes))(*inputs), expected)
    assert_close(sdpa.attention(describe(*inputs[:, 0], alibi_slopes=slopes)), expected[0])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_packed_batch_of_no_sequences(backend):
    tokens, options = torch.randn(3, 2, 8), {"alibi_slopes": torch.ones(0, 2), "backend": backend}
    assert not varlen_attention(tokens, tokens, tokens, offsets(), offsets(), **options).any()


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 2), (3, 1), (1, 3, 2)], ids=str)
def test_other_shapes_are_refused(shape):
    with pytest.raises(ValueError, match=r"alibi_slopes has shape .* \[2\], .* \[3, 2\]"):
        attention(*operands(5, batch=3), alibi_slopes=torch.ones(shape))
