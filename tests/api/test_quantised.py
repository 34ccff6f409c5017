"""`quantize`, `dequantize`, and the routes that narrow keys and values take."""

import math
import struct

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fasterattn
from fasterattn import attention, dequantize, quantize


def test_the_stored_layout():
    rows = quantize(torch.tensor([[127.0, -63.5, 0.4, -127.0, 2.5], [0.0] * 5]) / 4)
    assert bytes(rows[0].tolist()) == struct.pack("<5bf", 127, -64, 0, -127, 2, 0.25)
    assert not rows[1].any()
    assert dequantize(rows).tolist() == [[31.75, -16, 0, -31.75, 0.5], [0] * 5]


@pytest.mark.parametrize("size", [1e-42, 1e-38, 1e-10, 1.0, 1e20, 5e37])
@pytest.mark.parametrize("features", [1, 7, 64, 256])
def test_the_error_at_any_magnitude(size, features):
    x = torch.randn(200, features) * size
    error = (dequantize(quantize(x)).double() - x).norm(dim=1)
    assert (error <= 0.012 * x.double().norm(dim=1) + 2.0**-149 * (features == 1)).all()


def test_extreme_rows():
    most = torch.finfo(torch.float32).max
    x = torch.tensor([[most, -most], [1, math.nan], [math.inf, 1], [2.0**-149, 0]])
    back = dequantize(quantize(x))
    torch.testing.assert_close(back[::3], x[::3], atol=0, rtol=1e-6)
    assert back[1:3].isnan().all()


def test_rows_stand_alone_in_any_layout():
    x = torch.randn(5, 6, 1, 3, dtype=torch.bfloat16, requires_grad=True).permute(3, 1, 2, 0)
    rows = quantize(x)
    assert rows.shape == (3, 6, 1, 9) and not dequantize(rows).requires_grad
    for part in (1, 2, 0), (slice(None), slice(1, None, 2)), (slice(0, 0),):
        assert torch.equal(quantize(x[part]), rows[part])
        assert torch.equal(dequantize(rows[part]), dequantize(rows)[part])


QUERY, ROWS = torch.zeros(1, 2, 3, 8), torch.zeros(1, 2, 5, 12, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize(ROWS), TypeError, "x must be float32"),
        (lambda: quantize(QUERY[..., :0]), ValueError, r"x has shape .* \[..., features\]"),
        (lambda: dequantize(QUERY), TypeError, "rows must be uint8"),
        (lambda: dequantize(ROWS[..., :4]), ValueError, "rows has uint8 rows of 4 bytes"),
        (lambda: attention(QUERY, ROWS[..., :8], ROWS), ValueError, "key .* 8 features \\+ 4"),
        (lambda: attention(QUERY, ROWS, ROWS[..., :3]), ValueError, "value has uint8 rows of 3"),
        (lambda: attention(ROWS, ROWS, ROWS), TypeError, "query must be float32"),
        (lambda: attention(QUERY, ROWS.char(), ROWS), TypeError, "key is torch.int8.*quantize"),
        (lambda: attention(QUERY.half(), QUERY.bfloat16(), ROWS), TypeError, "key is torch.bf"),
        (lambda: attention(QUERY.half(), QUERY.half(), QUERY), TypeError, "value is torch.float32"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


def operands():
    query, key, value = torch.randn(3, 2, 4, 9, 8)
    return query, quantize(key), value.bfloat16()


def widened(query, key, value):
    return query, dequantize(key), value.float()


ROUTES = {
    "short cut": attention,
    "with the lse": lambda *x: attention(*x, return_lse=True),
    "broadcast": lambda query, key, value: attention(query, key[0, 0], value[0, 0]),
    "more batch axes": lambda *x: attention(*(each[None] for each in x), top_k=3),
    "packed": lambda *x: fasterattn.varlen_attention(
        *(y[0] for y in x), *[torch.tensor([0, 4])] * 2
    ),
    "compiled": torch.compile(lambda *x: attention(*x), fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize("route", ROUTES)
def test_inference_reads_them_as_they_are_stored(route, kernel_calls):
    found = ROUTES[route](*(inputs := operands()))
    assert [(x.key.dtype, x.value.dtype) for _, x in kernel_calls] == [
        (torch.uint8, torch.bfloat16)
    ]
    torch.testing.assert_close(found, ROUTES[route](*widened(*inputs)))


class Attend(torch.nn.Module):
    def forward(self, query, key, value):
        return attention(query, key, value)


def gradients(query, key, value):
    query, value = query.clone().requires_grad_(), value.clone().requires_grad_()
    found = torch.autograd.grad(attention(query, key, value).square().sum(), (query, value))
    return found[0], found[1].bfloat16()


@pytest.mark.parametrize(
    "use",
    [
        gradients,
        lambda query, *x: torch.func.jvp(lambda query: attention(query, *x), (query,), (query,)),
        torch.vmap(attention),
        lambda *x: torch.export.export(Attend(), x).module()(*x),
        lambda *x: attention(*x, backend="reference"),
        lambda query, key, _: fasterattn.attention_weights(query, key),
        lambda query, key, _: fasterattn.top_k_indices(query, key, 3),
    ],
    ids=["gradients", "tangents", "vmap", "export", "reference", "weights", "indices"],
)
def test_every_other_use_is_that_of_the_widened(use):
    inputs = operands()
    torch.testing.assert_close(use(*inputs), use(*widened(*inputs)))


def test_a_step_is_counted_by_its_features():
    query, key, _ = operands()
    with FlopCounterMode(display=False) as counter:
        fasterattn.flash_attn.flash_attn_with_kvcache(query, key, key)
    assert counter.get_total_flops() == 4 * query.numel() * key.shape[1]


@pytest.mark.parametrize("size", [0, 1e-44, 1e-39, 1.0, 3e38])
def test_a_graph_gives_the_same_bits(size):
    x = ((2 * torch.rand(700, 3, 33) - 1) * size).transpose(0, 1)
    x[0, 0, 0], x[0, 1, 0] = math.nan, math.inf
    eager, traced = quantize(x), torch.compile(quantize, fullgraph=True, backend="aot_eager")(x)
    assert dequantize(traced[0, :2]).isnan().all()
    traced[0, :2, -4:] = eager[0, :2, -4:]  # any NaN will do
    assert torch.equal(eager, traced)
