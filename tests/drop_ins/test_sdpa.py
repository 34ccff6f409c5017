import functools
import inspect

import pytest
import torch
from drop_ins.agreement import assert_agrees, called
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from fasterattn import attention
from fasterattn import scaled_dot_product_attention as ours


def theirs(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*arguments, **options)


def operands(query=(2, 4, 9, 8), key=(2, 4, 13, 8), value=None, dtype=torch.float32):
    return [torch.randn(x, dtype=dtype, requires_grad=True) for x in (query, key, value or key)]


def test_takes_torchs_arguments_in_torchs_order():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    assert list(inspect.signature(ours).parameters) == [a.name for a in schema.arguments] + [
        "top_k",
        "precision",
    ]


@pytest.mark.parametrize(
    "shapes, enable_gqa",
    [
        pytest.param([(9, 8), (13, 8), (13, 5)], False, id="rank-2"),
        pytest.param([(3, 9, 8), (3, 13, 8)], False, id="rank-3"),
        pytest.param([(2, 3, 2, 9, 8), (2, 3, 2, 13, 8)], False, id="rank-5"),
        pytest.param([(2, 4, 9, 8), (13, 8), (4, 13, 3)], False, id="mixed-ranks"),
        pytest.param([(1, 1, 9, 8), (2, 4, 13, 8)], False, id="broadcast-query"),
        pytest.param([(2, 4, 9, 8), (1, 1, 13, 8), (2, 4, 13, 8)], False, id="broadcast-key"),
        pytest.param([(2, 6, 9, 8), (2, 2, 13, 8)], True, id="grouped"),
        pytest.param([(6, 9, 8), (2, 13, 8)], True, id="grouped-rank-3"),
        pytest.param([(2, 6, 9, 8), (2, 2, 13, 8), (2, 3, 13, 5)], True, id="two-groupings"),
        pytest.param([(2, 6, 9, 8), (2, 1, 13, 8), (2, 3, 13, 5)], True, id="one-key-head"),
    ],
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_shapes(shapes, enable_gqa, is_causal, kernel_calls):
    assert_agrees(ours, theirs, *operands(*shapes), is_causal=is_causal, enable_gqa=enable_gqa)
    assert called(kernel_calls) == ["forward", "backward"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(9, 13), (2, 1, 1, 13), (4, 9, 13), (2, 4, 9, 13)], ids=str)
@pytest.mark.parametrize("kind", ["bool", "float32", "own"])
def test_masks_are_read_in_place(dtype, shape, kind, kernel_calls):
    if kind == "bool":
        mask = torch.rand(shape) < 0.7
    else:
        mask = torch.randn(shape, dtype=dtype if kind == "own" else torch.float32)
        mask.requires_grad_(mask.dtype is dtype)
    assert_agrees(ours, theirs, *operands(dtype=dtype), mask, scale=0.25)
    problem = kernel_calls[0][1]
    assert (problem.mask if kind == "bool" else problem.bias).data_ptr() == mask.data_ptr()


def test_mask_and_is_causal_both_apply():
    mask = torch.rand(9, 13) < 0.7
    merged = functools.partial(theirs, attn_mask=mask.tril())
    assert_agrees(functools.partial(ours, attn_mask=mask, is_causal=True), merged, *operands())


@pytest.mark.parametrize("make, diagonal", [(causal_lower_right, 4), (causal_upper_left, 0)])
def test_causal_bias_is_never_materialised(make, diagonal, kernel_calls):
    mask = torch.ones(9, 13, dtype=torch.bool).tril(diagonal)
    assert_agrees(
        functools.partial(ours, attn_mask=make(9, 13)),
        functools.partial(theirs, attn_mask=mask),
        *operands(),
    )
    assert kernel_calls[0][1].mask is None and kernel_calls[0][1].bias is None


def test_top_k():
    inputs = operands()
    assert torch.equal(ours(*inputs, top_k=3), attention(*inputs, top_k=3))
    assert not torch.equal(ours(*inputs, top_k=3), ours(*inputs))


@torch.no_grad()
def test_dropout_applies_without_gradients():
    inputs = operands()
    assert not ours(*inputs, dropout_p=1).any()
    assert not torch.equal(ours(*inputs, dropout_p=0.5), ours(*inputs))


def test_autocast_casts_operands_and_mask(kernel_calls):
    inputs = [*operands(), torch.randn(9, 13)]
    with torch.autocast("cpu", torch.bfloat16):
        output = ours(*inputs)
    assert output.dtype is torch.bfloat16
    assert torch.equal(output, ours(*(x.bfloat16() for x in inputs)))


LAYOUTS = {
    "fused": lambda x: (x, x, x),
    "fused-mask": lambda x: (x, x, x, torch.randn(5, 5)),
    "fused-groups": lambda x: (x, x[:, :2], x[:, :2], None, 0.0, False, None, True),
    "rank-3": lambda x: (x[0], x[0], x[0]),
    "rank-3-groups": lambda x: (x[0], x[0, :2], x[0, :2], None, 0.0, False, None, True),
    "rank-5": lambda x: (x[None], x[None], x[None]),
    "shared-batch": lambda x: (x, x[:1], x[:1]),
    "shared-head": lambda x: (x, x[:, :1], x[:, :1]),
    "narrow-values": lambda x: (x, x, x[..., :3]),
    "strided-features": lambda x: (x[..., ::2],) * 3,
    "rank-3-mask": lambda x: (x, x, x, torch.randn(4, 5, 5)),
    "learned-mask": lambda x: (x, x, x, torch.randn(5, 5, requires_grad=True)),
    "dropout": lambda x: (x, x, x, None, 0.5),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_output_has_torchs_strides_and_so_its_views(name):
    names = inspect.signature(ours).parameters
    given = dict(zip(names, LAYOUTS[name](torch.randn(2, 5, 4, 8).transpose(1, 2)), strict=False))
    assert (
        ours(**given).stride() == torch.nn.functional.scaled_dot_product_attention(**given).stride()
    )


def test_meta_tensors():
    output = ours(*(x.to("meta") for x in operands(value=(2, 4, 13, 5))), is_causal=True)
    assert output.is_meta and output.shape == (2, 4, 9, 5)


def test_vmap(kernel_calls):
    assert_agrees(torch.vmap(ours), theirs, *operands(), torch.rand(2, 1, 9, 13) < 0.7)
    assert kernel_calls


@pytest.mark.parametrize("mask", [None, torch.randn(9, 13), causal_lower_right(9, 13)], ids=type)
def test_compiles_to_one_graph(mask, kernel_calls):
    torch.compiler.reset()
    inputs = operands(key=(2, 2, 13, 8))
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    output = compiled(*inputs, mask, enable_gqa=True)
    assert called(kernel_calls) == ["forward"]
    assert torch.equal(output, ours(*inputs, mask, enable_gqa=True))


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"key": torch.ones(2, 2, 13, 8)}, ValueError, "key has shape .* enable_gqa=True"),
        ({"value": torch.ones(2, 3, 13, 8), "enable_gqa": True}, ValueError, "value has 3 heads"),
        ({"query": [1.0]}, TypeError, "query must be a tensor, got list"),
        ({"attn_mask": torch.ones(9, 13).long()}, TypeError, "attn_mask is torch.int64"),
        ({"attn_mask": torch.ones(9, 13).double()}, TypeError, "attn_mask is torch.float64"),
        ({"attn_mask": torch.ones(9, 12)}, ValueError, r"attn_mask has shape \[9, 12\]"),
        ({"attn_mask": torch.ones(9, 12).bool()}, ValueError, r"attn_mask has shape \[9, 12\]"),
        ({"attn_mask": causal_lower_right(9, 12)}, ValueError, "9 queries and 12 keys"),
        ({"attn_mask": causal_upper_left(9, 13), "is_causal": True}, ValueError, "must be False"),
        ({"is_causal": "yes"}, TypeError, "is_causal must be True or False"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be between 0 and 1"),
    ],
)
def test_errors_use_torchs_names(change, error, message):
    arguments = dict(zip(("query", "key", "value"), operands(), strict=True))
    with pytest.raises(error, match=message):
        ours(**arguments | change)
