"""Packed batches and sparse masks."""

import itertools

import pytest
import torch
from support.inputs import DTYPES, dtype_name, offsets, operands

import fasterattn
from fasterattn import SparseMask

QUERIES, KEYS = (5, 0, 70, 1, 3, 9), (5, 4, 80, 66, 0, 2)


def packed(queries=QUERIES, keys=KEYS, **sizes):
    inputs = operands(sum(queries), sum(keys), **sizes)
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"window": (9, 2), "softcap": 3.0, "dropout_p": 0.2},
        {"alibi_slopes": torch.tensor([0.3, 0.02]), "sinks": torch.tensor([1.0, -1.0])},
    ],
    ids=["plain", "causal", "window", "per-head"],
)
def test_packed_options(target, top_k, options):
    starts = offsets(*QUERIES), offsets(*KEYS)
    target.check(*packed(key_heads=1), cu_seqlens=starts, top_k=top_k, **options)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=dtype_name)
def test_packed_dtypes(target, top_k, dtype):
    starts = offsets(*QUERIES), offsets(*KEYS)
    target.check(*packed(heads=1, dtype=dtype), cu_seqlens=starts, causal=True, top_k=top_k)


def test_packed_equals_each_sequence_alone(target, top_k):
    query, key, value = target.place(tuple(x[0].transpose(0, 1) for x in packed(heads=1)))
    starts = offsets(*QUERIES).long(), offsets(*KEYS).long()
    options = {"causal": True, "top_k": top_k}
    output = fasterattn.varlen_attention(
        query, key, value, *target.place(starts),
        max_seqlen_q=70, max_seqlen_k=80, **options, backend=target.backend,
    )  # fmt: skip
    for (q0, q1), (k0, k1) in zip(*(itertools.pairwise(s.tolist()) for s in starts), strict=True):
        alone = fasterattn.attention(
            query[q0:q1, 0], key[k0:k1, 0], value[k0:k1, 0],
            query_offset=(k1 - k0) - (q1 - q0), **options, backend="reference",
        )  # fmt: skip
        torch.testing.assert_close(output[q0:q1, 0], alone)


@pytest.mark.parametrize("lengths", [(), (0, 0), (3, 4)], ids=str)
def test_tokens_past_the_last_sequence_give_zeros(target, top_k, lengths):
    starts = offsets(*lengths)
    target.check(*packed([12], [12]), cu_seqlens=(starts, starts), top_k=top_k)


@pytest.mark.parametrize(("tokens", "lengths"), [(6, ()), (6, (4,)), (90, (20, 0))], ids=str)
def test_tokens_past_the_last_sequence_still_have_their_sink(target, top_k, tokens, lengths):
    starts, sinks = offsets(*lengths), torch.tensor([1.5, -2.0])
    inputs = packed([tokens], [tokens], key_heads=1)
    target.check(*inputs, cu_seqlens=(starts, starts), sinks=sinks, top_k=top_k)
    longest = max(lengths, default=1)  # the rows that are left over may outnumber it
    _, lse = fasterattn.varlen_attention(
        *target.place((*(x[0].transpose(0, 1) for x in inputs), starts, starts)),
        max_seqlen_q=longest, max_seqlen_k=longest, sinks=target.place(sinks), top_k=top_k,
        return_lse=True, backend=target.backend,
    )  # fmt: skip
    assert lse[sum(lengths) :].tolist() == [[1.5, -2.0]] * (tokens - sum(lengths))


MASKS = {
    "longformer": lambda: SparseMask.longformer(200, 9, [0, 130]),
    "bigbird": lambda: SparseMask.bigbird(200, 24, 1, 1, 1),
    "documents": lambda: SparseMask.documents([3, 0, 140, 57]),
    "nothing": lambda: SparseMask.from_dense(torch.zeros(200, 200, dtype=torch.bool)),
}


@pytest.mark.parametrize("name", MASKS)
def test_sparse_masks(target, top_k, name):
    target.check(*operands(200, heads=1), mask=MASKS[name](), top_k=top_k)


def test_a_sparse_mask_with_causal_and_bias(target, top_k):
    options = {"causal": True, "bias": torch.randn(200, 200), "top_k": top_k}
    target.check(*operands(200, heads=1), mask=MASKS["longformer"](), **options)


@pytest.mark.parametrize("queries", [3, 70])
def test_a_sparse_mask_for_each_batch_entry_and_head(target, top_k, queries):
    dense = torch.rand(2, 2, queries, 130) < 0.5
    dense[0, 0, :, :64], dense[0, 1, :, :64], dense[1, :, :, 64:128] = False, True, False
    inputs = operands(queries, 130, batch=2, key_heads=1)
    target.check(*inputs, mask=SparseMask.from_dense(dense), top_k=top_k)


@pytest.mark.parametrize("how", ["mask", "bias", "window", "sparse"])
def test_hidden_tiles_are_never_read(target, top_k, how):
    """NaN values reach the output through a weight of 0, unless their tile is skipped."""
    query, key, value = operands(9, 384, heads=1)
    value[:, :, :128] = value[:, :, 256:] = torch.nan
    visible = ((torch.arange(384) >= 128) & (torch.arange(384) < 256)).expand(9, 384)
    options = {
        "mask": {"mask": visible.clone()},
        "bias": {"bias": torch.randn(9, 384).masked_fill(~visible, -torch.inf)},
        "window": {"window": (20, 20), "query_offset": 180},
        "sparse": {"mask": SparseMask.from_dense(visible)},
    }[how]
    options = {name: target.place(option) for name, option in options.items()}
    inputs = [x.requires_grad_() for x in target.place((query, key, value))]
    output = fasterattn.attention(*inputs, **options, top_k=top_k, backend=target.backend)
    for result in (output, *torch.autograd.grad(output.sum(), inputs)):
        assert result.isfinite().all()
