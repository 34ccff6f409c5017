"""Each option of the definition, alone and together, against the float64 reference."""

import math

import pytest
import torch
from support.inputs import DTYPES, dtype_name, operands

from fasterattn import attention

L, S = 70, 130


def random_mask(*shape):
    return torch.rand(shape) < 0.5


def hiding_bias(*shape):
    return torch.randn(shape).masked_fill(random_mask(*shape), -math.inf)


OPTIONS = {
    "plain": dict,
    "causal-top-left": lambda: {"causal": True, "query_offset": 0},
    "causal-bottom-right": lambda: {"causal": True, "query_offset": S - L},
    "causal-negative-offset": lambda: {"causal": True, "query_offset": -66},
    "window": lambda: {"window": (17, 3), "query_offset": 30},
    "window-left-only": lambda: {"window": (2, None), "query_offset": 60},
    "window-of-one": lambda: {"window": (0, 0), "query_offset": 1},
    "window-and-causal": lambda: {"window": (64, 9), "causal": True, "query_offset": 60},
    "window-huge": lambda: {"window": (2**70, 2**31), "query_offset": 2**40},
    "mask": lambda: {"mask": random_mask(1, 2, L, S)},
    "mask-of-keys": lambda: {"mask": torch.arange(S) < 100},
    "mask-of-rows": lambda: {"mask": random_mask(L, 1)},
    "mask-transposed": lambda: {"mask": random_mask(S, L).T},
    "bias": lambda: {"bias": torch.randn(1, 2, L, S)},
    "bias-head-fastest": lambda: {"bias": torch.randn(L, S, 2).permute(2, 0, 1)},
    "bias-hiding": lambda: {"bias": hiding_bias(L, S)},
    "bias-of-zeros": lambda: {
        "bias": torch.zeros(L, S).masked_fill(torch.arange(S) > 63, -math.inf)
    },
    "scale-negative": lambda: {"scale": -0.7},
    "softcap": lambda: {"softcap": 2.0},
    "softcap-wide": lambda: {"softcap": 5000.0},
    "alibi": lambda: {"alibi_slopes": torch.tensor([0.5, 0.01]), "query_offset": 7},
    "sinks": lambda: {"sinks": torch.tensor([4.0, -1.0])},
    "sinks-extreme": lambda: {"sinks": torch.tensor([200.0, -math.inf])},
    "dropout": lambda: {"dropout_p": 0.3},
    "dropout-causal": lambda: {"dropout_p": 0.1, "causal": True, "query_offset": S - L},
    "dropout-all": lambda: {"dropout_p": 1.0},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_one_option(target, top_k, name):
    target.check(*operands(L, S), top_k=top_k, **OPTIONS[name]())


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_plain_in_each_dtype(target, top_k, dtype):
    target.check(*operands(L, S, size=40, dtype=dtype), top_k=top_k)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("queries", [1, L])
def test_all_options_together(target, top_k, dtype, queries):
    target.check(
        *operands(queries, S, heads=4, key_heads=2, size=24, value_size=9, dtype=dtype),
        mask=torch.rand(1, 4, queries, S) < 0.9,
        bias=hiding_bias(queries, S).to(dtype),
        causal=True,
        window=(100, None),
        query_offset=S - queries,
        top_k=top_k,
        scale=0.3,
        softcap=3.0,
        alibi_slopes=torch.rand(4) / 10,
        sinks=torch.randn(4),
        dropout_p=0.2,
    )


def test_zero_scale_ties_every_key(target, top_k):
    target.check(*operands(L, S), scale=0.0, top_k=top_k, exact_scores=True)


@pytest.mark.parametrize(
    "shape",
    [(3, 2, 9, 70), (1, 2, 9, 70), (3, 1, 9, 70), (9, 70), (3, 1, 1, 70), (2, 9, 1), (2, 1, 1), ()],
    ids=str,
)
def test_bias_gradient_is_summed_to_its_own_shape(target, shape):
    target.check(*operands(9, 70, batch=3), bias=torch.randn(shape), sinks=torch.randn(2))


@pytest.mark.parametrize("bias_dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=dtype_name)
def test_bias_has_its_own_dtype(target, dtype, bias_dtype):
    bias = hiding_bias(9, 200).to(bias_dtype)
    bias[:, :64], bias[:, 64:128] = -math.inf, 0
    target.check(*operands(9, 200, heads=1, dtype=dtype), bias=bias)


@pytest.mark.parametrize("queries", [3, 70])
def test_grouped_heads_with_a_mask_for_each_query_head(target, top_k, queries):
    mask = random_mask(2, 4, queries, S)
    mask[:, 0, :, :64], mask[:, 1, :, :64], mask[:, 2:, :, 64:128] = False, True, False
    target.check(*operands(queries, S, batch=2, heads=4, key_heads=2), mask=mask, top_k=top_k)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=dtype_name)
@pytest.mark.parametrize("name", ["plain", "window", "mask", "bias-hiding", "sinks", "dropout"])
def test_a_call_without_the_lse_has_the_same_bits(target, name, dtype):
    """`check` always asks for the lse. A call that does not takes a shorter route in autograd."""
    inputs = [x.requires_grad_() for x in target.place(operands(L, S, dtype=dtype))]
    options = {key: target.place(option) for key, option in OPTIONS[name]().items()}
    output_grad, found = torch.randn_like(inputs[0]), []
    for with_lse in (False, True):
        torch.manual_seed(1)
        result = attention(*inputs, **options, return_lse=with_lse, backend=target.backend)
        output = result[0] if with_lse else result
        found.append([output, *torch.autograd.grad(output, inputs, output_grad)])
    torch.testing.assert_close(*found, rtol=0, atol=0)
