"""Empty rows, huge biases, NaN and infinity."""

import math

import pytest
import torch
from support.inputs import DTYPES, dtype_name, operands

import fasterattn


def run(target, inputs, **options):
    """The output, the lse, and the gradients for an output gradient of ones."""
    inputs = [x.requires_grad_() for x in target.place(tuple(x.clone() for x in inputs))]
    options = {name: target.place(option) for name, option in options.items()}
    output, lse = fasterattn.attention(*inputs, **options, return_lse=True, backend=target.backend)
    if "bias" in options and options["bias"].requires_grad:
        inputs.append(options["bias"])
    seeds = torch.ones_like(output), torch.zeros_like(lse)
    return [
        x.detach().cpu() for x in (output, lse, *torch.autograd.grad((output, lse), inputs, seeds))
    ]


def hidden_by(how, visible):
    if how == "mask":
        return {"mask": visible}
    return {"bias": torch.zeros(visible.shape).masked_fill(~visible, -math.inf)}


@pytest.mark.parametrize("how", ["mask", "bias"])
@pytest.mark.parametrize("rows", [[3], range(64), range(70)], ids=["one", "tile", "all"])
def test_a_row_that_sees_nothing(target, top_k, how, rows):
    inputs, visible = operands(heads=1), torch.ones(70, 70, dtype=torch.bool)
    visible[rows] = False
    output, lse, query_grad, *_ = run(target, inputs, top_k=top_k, **hidden_by(how, visible))
    assert (output[:, :, rows] == 0).all()
    assert (query_grad[:, :, rows] == 0).all()
    assert (lse[:, :, rows] == -math.inf).all()
    target.check(*inputs, top_k=top_k, **hidden_by(how, visible))


def test_a_row_that_sees_only_the_sink(target, top_k):
    mask = torch.arange(9)[:, None] > 4
    target.check(*operands(9), mask=mask, sinks=torch.tensor([1.0, -3.0]), top_k=top_k)


@pytest.mark.parametrize("bias", [torch.finfo(torch.float32).min, -1e9])
def test_a_very_negative_bias_is_an_ordinary_number(target, top_k, bias):
    inputs = operands(1, 130, heads=1)
    output, _, _, _, value_grad = run(target, inputs, bias=torch.full((130,), bias), top_k=top_k)
    torch.testing.assert_close(output, inputs[2].mean(2, keepdim=True))
    torch.testing.assert_close(value_grad, torch.full_like(value_grad, 1 / 130))


@pytest.mark.parametrize("bias", [torch.finfo(torch.float32).min, -1e9, -1e4])
def test_padding_by_a_very_negative_bias(target, top_k, bias):
    padding = torch.zeros(200).masked_fill(torch.arange(200) < 150, bias)
    target.check(*operands(9, 200), bias=padding, top_k=top_k)


@pytest.mark.parametrize("how", ["mask", "bias"])
@pytest.mark.parametrize("queries", [1, 9])
def test_only_the_last_keys_are_visible(target, top_k, how, queries):
    visible = torch.arange(1100) >= 1090
    target.check(*operands(queries, 1100, heads=1), top_k=top_k, **hidden_by(how, visible))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("how", ["mask", "bias", "causal"])
@pytest.mark.parametrize("softcap", [None, 4.0])
def test_a_hidden_key_has_no_effect(target, top_k, poison, how, softcap):
    query, key, value = operands(20, 70, heads=1)
    options = {"causal": True, "query_offset": 0}
    if how != "causal":
        options = hidden_by(how, torch.arange(70) != 21)
    clean = run(target, (query, key, value), top_k=top_k, softcap=softcap, **options)
    key[:, :, 21] = poison
    output, lse, _, _, value_grad = run(
        target, (query, key, value), top_k=top_k, softcap=softcap, **options
    )
    torch.testing.assert_close((output, lse, value_grad), (*clean[:2], clean[4]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("queries", "dtype", "poison"),
    [(1, torch.float32, math.nan), (20, torch.float32, math.inf), (20, torch.bfloat16, math.nan)],
    ids=dtype_name,
)
@pytest.mark.parametrize("with_bias", [False, True], ids=["plain", "bias"])
def test_slots_outside_every_window_may_hold_anything(
    target, top_k, queries, dtype, poison, with_bias
):
    """As those of a cache do: behind the first query's window, and ahead of the last's."""
    query, key, value = operands(queries, 170, heads=1, dtype=dtype)
    options = {"window": (19, 2), "query_offset": 90, "top_k": top_k}
    if with_bias:
        options["bias"] = torch.randn(queries, 170, device=target.device, requires_grad=True)
    clean = run(target, (query, key, value), **options)
    for operand in (key, value):
        operand[:, :, :71] = operand[:, :, 92 + queries :] = poison
    torch.testing.assert_close(run(target, (query, key, value), **options), clean, rtol=0, atol=0)


@pytest.mark.parametrize("keys", [5, 500])
@pytest.mark.parametrize("where", ["query", "key", "nan-bias", "infinite-bias"])
@pytest.mark.parametrize("top_k", [None, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
def test_nan_reaches_the_rows_that_see_it(target, keys, where, top_k, dtype):
    query, key, value = operands(6, keys, heads=1, dtype=dtype)
    mask, bias = torch.ones(6, keys, dtype=torch.bool), torch.zeros(6, keys)
    mask[torch.arange(6) != 2, keys - 2] = False
    if where == "query":
        query[:, :, 2, 0] = math.nan
    elif where == "key":
        key[:, :, keys - 2, 0] = math.nan
    else:
        bias[:, keys - 2] = math.nan if where == "nan-bias" else math.inf
    output, lse, query_grad, *_ = run(
        target, (query, key, value), mask=mask, bias=bias, top_k=top_k
    )
    assert output[0, 0].isnan().tolist() == [[row == 2] * 16 for row in range(6)]
    assert lse[0, 0, 2].isnan()
    assert query_grad[0, 0, 2].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_scores_so_spread_that_weights_underflow(target, top_k, dtype):
    target.check(
        *operands(9, 130, dtype=dtype, integers=True), scale=16.0, top_k=top_k, exact_scores=True
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
def test_every_normal_half_value_passes_through_unchanged(target, dtype):
    target.require(large=True)
    value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, 512, 1, 128)
    value = value.masked_fill(value.float().abs() < torch.finfo(torch.float32).tiny, 0)
    query = torch.zeros(1, 512, 5, 1, dtype=dtype)
    output = run(target, (query, query[:, :, :1], value))[0]
    torch.testing.assert_close(output, value.expand_as(output), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
def test_half_outputs_are_rounded_to_nearest_even(target, dtype):
    value = (torch.randn(1, 4, 2, 256) * 10.0 ** torch.randint(-7, 4, (256,))).to(dtype)
    query = torch.zeros(1, 4, 1, 1, dtype=dtype)
    output = run(target, (query, query.expand(1, 4, 2, 1), value))[0]
    assert torch.equal(output, value.float().mean(2, keepdim=True).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=dtype_name)
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("options", [{"top_k": 1}, {"window": (0, 0)}], ids=str)
def test_a_row_with_one_key_has_no_score_gradient(target, dtype, options, dropout_p):
    inputs = operands(20, heads=1, dtype=dtype)
    _, _, query_grad, key_grad, _ = run(target, inputs, **options, dropout_p=dropout_p)
    assert (query_grad == 0).all()
    assert (key_grad == 0).all()
