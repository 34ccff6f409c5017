"""Masks written with a huge negative number. Skipping their tiles must change no result."""

import math

import pytest
import torch
from support.inputs import DTYPES, dtype_name, operands

import fasterattn

LENGTH = 200
FUTURE = torch.ones(LENGTH, LENGTH).triu(1)
PADDING = (torch.arange(LENGTH) >= 70).float()


@pytest.fixture(autouse=True)
def on_the_cpu(target):
    if target.backend != "cpu":
        pytest.skip("only the CPU kernels skip such tiles")


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("hidden", [FUTURE, PADDING, 1 - PADDING], ids=["causal", "right", "left"])
def test_finfo_min_gives_what_minus_infinity_does(target, dtype, hidden):
    inputs = operands(LENGTH, dtype=dtype)
    bias = hidden.to(dtype) * torch.finfo(dtype).min  # with -0 for the visible keys
    target.check(*inputs, bias=bias)
    infinite = bias.masked_fill(hidden == 1, -math.inf)
    torch.testing.assert_close(
        fasterattn.attention(*inputs, bias=bias), fasterattn.attention(*inputs, bias=infinite)
    )


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo().min])
def test_a_row_made_wholly_of_it_attends_to_every_key(fill):
    query, key, value = operands(LENGTH)
    query[:, :, 100] = 0
    bias = (FUTURE * fill).index_fill(0, torch.tensor(100), fill)
    value.requires_grad_()
    row = fasterattn.attention(query, key, value, bias=bias)[:, :, 100]
    torch.testing.assert_close(row, value.mean(2))
    (grad,) = torch.autograd.grad(row.sum(), value)
    torch.testing.assert_close(grad, torch.full_like(grad, 1 / LENGTH))


@pytest.mark.parametrize("scale", [1.0, -1.0])
@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_a_score_that_outweighs_it_wins(fill, scale):
    query, key, value = operands(LENGTH)
    query[..., 0], key[:, :, 150, 0] = 1, -2 * fill * scale
    value.requires_grad_()
    output = fasterattn.attention(query, key, value, bias=PADDING * fill, scale=scale)
    torch.testing.assert_close(output, value[:, :, 150:151].expand_as(output))
    assert torch.autograd.grad(output.sum(), value)[0][:, :, 150].eq(LENGTH).all()


def test_alibi_can_outweigh_it(target):
    slopes = torch.tensor([-200.0, 0.5])
    target.check(*operands(LENGTH, dtype=torch.float64), bias=PADDING * -1e4, alibi_slopes=slopes)


def test_heads_of_one_strip_may_disagree(target):
    bias = torch.stack([PADDING * -1e9, (1 - PADDING) * -1e9, PADDING * 0, PADDING.log()])[:, None]
    target.check(*operands(8, LENGTH, heads=4, key_heads=1), bias=bias)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["key", "value", "bias"])
def test_a_nan_behind_it_still_shows(name, poison):
    given = dict(zip(("query", "key", "value"), operands(LENGTH), strict=True))
    given["bias"] = (PADDING * -1e9).repeat(1, 2, LENGTH, 1)
    given[name][:, 1, 150, -1] = poison
    output = fasterattn.attention(**given)
    assert output[:, 1].isnan().any()
    assert torch.equal(output.isnan(), fasterattn.attention(**given, backend="reference").isnan())


def test_a_nan_gradient_still_reaches_the_keys_behind_it():
    inputs = [x.requires_grad_() for x in operands(LENGTH)]
    seed = torch.randn_like(inputs[0]).index_fill(2, torch.tensor(5), math.nan)
    output = fasterattn.attention(*inputs, bias=PADDING * -1e9)
    _, key_grad, value_grad = torch.autograd.grad(output, inputs, seed)
    assert key_grad.isnan().all()
    assert value_grad.isnan().all()
