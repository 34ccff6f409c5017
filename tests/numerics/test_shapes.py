"""Sizes, strides and ranks."""

import mmap

import pytest
import torch
from drop_ins import unfused
from support.inputs import DTYPES, dtype_name, operands, with_gaps

import fasterattn


@pytest.mark.parametrize(
    ("size", "value_size"), [(1, 1), (31, 31), (72, 72), (256, 256), (512, 512), (64, 5), (3, 130)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize("queries", [2, 20])
def test_head_sizes(target, top_k, size, value_size, dtype, queries):
    # TF32's three passes leave less room, in which the largest of one head's few errors is luck.
    heads = 8 if target.backend == "triton" and not target.interpreted else 1
    inputs = operands(queries, 70, heads=heads, size=size, value_size=value_size, dtype=dtype)
    target.check(*inputs, top_k=top_k, exact_scores=size == 1)


@pytest.mark.parametrize("length", [1, 63, 65, 129])
@pytest.mark.parametrize("causal", [False, True])
def test_lengths(target, top_k, length, causal):
    target.check(*operands(length, heads=1), causal=causal, top_k=top_k)


@pytest.mark.parametrize(("queries", "keys"), [(1, 5), (5, 3)])
@pytest.mark.parametrize("alignment", ["top-left", "bottom-right", "before"])
def test_causal_with_unequal_lengths(target, queries, keys, alignment):
    offset = {"top-left": 0, "bottom-right": keys - queries, "before": -2}[alignment]
    query, key, value = target.place(operands(queries, keys))
    output = fasterattn.attention(
        query, key, value, causal=True, query_offset=offset, backend=target.backend
    )
    for row in range(queries):
        seen = max(row + offset + 1, 0)
        expected, _ = unfused.attention(
            query[:, :, row, None], key[:, :, :seen], value[:, :, :seen]
        )
        torch.testing.assert_close(output[:, :, row, None], expected)


@pytest.mark.parametrize(("queries", "key_heads"), [(1, 4), (1, 1), (7, 2), (40, 4)])
def test_few_queries_on_many_keys(target, top_k, queries, key_heads):
    target.require(large=queries > 1 or key_heads > 1)
    target.check(
        *operands(queries, 1300, heads=4, key_heads=key_heads),
        window=(700, 0),
        query_offset=1300 - queries,
        sinks=torch.randn(4),
        dropout_p=0.1,
        top_k=top_k,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("top_k", [None, 100])
@pytest.mark.slow
def test_real_size(target, dtype, causal, top_k):
    target.require(large=True)
    target.check(*operands(1100, heads=1, size=64, dtype=dtype), causal=causal, top_k=top_k)


LAYOUTS = {
    "every-second-feature": lambda *xs: [with_gaps(x) for x in xs],
    "every-second-row": lambda *xs: [with_gaps(x, 2) for x in xs],
    "packed-qkv": lambda *xs: torch.stack([x.transpose(1, 2) for x in xs], 2).permute(
        2, 0, 3, 1, 4
    ),
    "features-slowest": lambda *xs: [x.mT.contiguous().mT for x in xs],
    "expanded-heads": lambda q, k, v: (q, k[:, :1].expand_as(k), v[:, :1].expand_as(v)),
    "expanded-and-strided": lambda q, k, v: (q, with_gaps(k[:1]).expand_as(k), v),
    "expanded-features": lambda q, k, v: (q, k, v[..., :1].expand_as(v)),
    "misaligned": lambda *xs: [
        torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x) for x in xs
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("length", [2, 66])
def test_layouts(target, top_k, layout, length):
    target.check(*LAYOUTS[layout](*operands(length, batch=2)), top_k=top_k)


@pytest.mark.parametrize("source", [(), (1, 2, 70, 1), (16,)], ids=str)
def test_expanded_output_gradient(target, top_k, source):
    output_grad = torch.randn(source).expand(1, 2, 70, 16)
    target.check(*operands(), output_grad=output_grad, top_k=top_k)


def test_output_and_gradients_follow_the_layout_of_their_operands(target):
    inputs = [target.place(torch.randn(2, 9, 3, 8)).transpose(1, 2).requires_grad_() for _ in "qkv"]
    output = fasterattn.attention(*inputs, backend=target.backend)
    for result in (output, *torch.autograd.grad(output.sum(), inputs)):
        assert result.transpose(1, 2).is_contiguous()


def test_batch_entries_far_apart(target, top_k):
    target.require(large=True)
    elements = 2**31 + 2**14
    if target.device == "cpu":
        memory = torch.frombuffer(mmap.mmap(-1, 2 * elements), dtype=torch.float16)
    else:
        memory = torch.empty(elements, dtype=torch.float16, device=target.device)
    compact = target.place(operands(70, batch=3, heads=1, dtype=torch.float16))
    apart = [
        memory.as_strided(x.shape, (2**30, *x.stride()[1:]), n * 2**12).copy_(x)
        for n, x in enumerate(compact)
    ]

    def results(inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        output = fasterattn.attention(*inputs, top_k=top_k, backend=target.backend)
        return output, *torch.autograd.grad(output.sum(), inputs)

    torch.testing.assert_close(results(apart), results(compact), rtol=0, atol=0)


@pytest.mark.parametrize("axis", ["batch", "heads"])
@pytest.mark.parametrize("top_k", [None, 2])
def test_more_batches_or_heads_than_a_gpu_grid_axis(target, axis, top_k):
    if target.emulated:
        pytest.skip("so many programs take minutes with no GPU")
    target.check(*operands(1, 3, size=2, **{"batch": 1, "heads": 1, axis: 65_537}), top_k=top_k)


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys", "size", "value_size"])
def test_a_dimension_of_zero(target, top_k, empty):
    sizes = {"batch": 2, "heads": 2, "queries": 7, "keys": 8, "size": 4, "value_size": 3, empty: 0}
    query, key, value = operands(**sizes)
    bias = torch.randn(*query.shape[:3], key.shape[2])
    target.check(query, key, value, bias=bias, mask=bias < 1, top_k=top_k)


@pytest.mark.parametrize(
    ("query_axes", "key_axes", "value_axes", "mask_axes"),
    [
        ((), (), (), ()),
        ((3,), (3,), (3,), (3,)),
        ((3,), (), (1,), ()),
        ((1,), (3,), (3,), (1,)),
        ((2, 1), (1, 3), (2, 1), (2, 1)),
        ((2, 3, 2), (2, 3, 2), (2, 3, 2), (2, 3, 1)),
        ((2, 3, 2), (3, 2), (2, 1, 1), (3, 1)),
        ((3, 1, 2, 1), (1, 2, 2, 1), (1,), (3, 1, 2, 1)),
        ((2, 0, 2), (1,), (1,), (2, 1, 1)),
    ],
    ids=str,
)
def test_ranks_and_broadcasting(target, query_axes, key_axes, value_axes, mask_axes):
    shapes = (*query_axes, 5, 8), (*key_axes, 6, 8), (*value_axes, 6, 4), (*mask_axes, 5, 6)
    query, key, value, bias = inputs = [
        target.place(torch.randn(s)).requires_grad_() for s in shapes
    ]
    mask = bias.detach() <= bias.detach().median(-1, keepdim=True).values
    ours = fasterattn.attention(
        query, key, value, mask=mask, bias=bias, return_lse=True, backend=target.backend
    )
    scores = unfused.masked_scores(query, key, mask, bias)
    output, _ = unfused.attention(query, key, value, mask, bias=bias)
    expected = output, scores.logsumexp(-1).expand(output.shape[:-1])
    torch.testing.assert_close(ours, expected)
    seeds = [torch.randn_like(result) for result in expected]
    torch.testing.assert_close(*(torch.autograd.grad(r, inputs, seeds) for r in (ours, expected)))
