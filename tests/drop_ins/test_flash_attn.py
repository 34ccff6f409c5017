"""FlashAttention's functions, but for KV caches, against what it documents."""

import math
from functools import partial

import pytest
import torch
from drop_ins.flash_definition import attend_each
from support.inputs import DTYPES, dtype_name, offsets

import fasterattn
from fasterattn import flash_attn
from fasterattn.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    pad_input,
    unpad_input,
)
from fasterattn.testing._rule import deviation

OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "left": {"window_size": (3, -1)},
    "right": {"window_size": (-1, 2)},
    "causal-window": {"causal": True, "window_size": [4, 7]},
    "own-key": {"window_size": (0, 0)},
    "softcap": {"softcap": 1.5, "softmax_scale": 0.7},
    "alibi": {"alibi_slopes": torch.tensor([0.5, 0.25, 0.125, 0.0625])},
    "alibi-for-each": {"alibi_slopes": torch.arange(12.0).view(3, 4) / 16, "causal": True},
    "top-k": {"top_k": 3, "causal": True},
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def leaves(*shapes, dtype=torch.float64):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def assert_agrees(returned, expected, inputs, kernel_calls):
    """In the output, the lse and the gradients through both."""
    *results, probabilities = returned
    assert probabilities.shape == (0,)
    assert all(x.is_contiguous() for x in results)
    torch.testing.assert_close(results, list(expected))
    seeds = [torch.randn_like(x) for x in expected]
    torch.testing.assert_close(
        *(torch.autograd.grad(x, inputs, seeds) for x in (results, expected))
    )
    assert [name for name, _ in kernel_calls] == ["forward", "backward"]


def batched(q, k, v, **options):
    return [torch.stack(x) for x in attend_each(q, k, v, **options)]


def packed(q, k, v, queries, keys, **options):
    outputs, lses = attend_each(q.split(queries), k.split(keys), v.split(keys), **options)
    return torch.cat(outputs), torch.cat(lses, 1)


@each_option
@pytest.mark.parametrize(("queries", "keys"), [(9, 9), (4, 70), (11, 5), (2, 0)])
def test_func(options, queries, keys, kernel_calls):
    inputs = leaves((3, queries, 4, 8), (3, keys, 2, 8), (3, keys, 2, 8))
    returned = flash_attn_func(*inputs, return_attn_probs=True, **options)
    assert_agrees(returned, batched(*inputs, **options), inputs, kernel_calls)
    with torch.no_grad():
        output = flash_attn_func(*inputs, deterministic=True, **options)
    assert output.is_contiguous()
    torch.testing.assert_close(output, returned[0])


@each_option
def test_kvpacked(options, kernel_calls):
    q, kv = inputs = leaves((3, 6, 4, 8), (3, 10, 2, 1, 8))
    returned = flash_attn_kvpacked_func(q, kv, return_attn_probs=True, **options)
    assert_agrees(returned, batched(q, kv[:, :, 0], kv[:, :, 1], **options), inputs, kernel_calls)


@each_option
def test_qkvpacked(options, kernel_calls):
    [qkv] = leaves((3, 10, 3, 4, 8))
    returned = flash_attn_qkvpacked_func(qkv, return_attn_probs=True, **options)
    assert_agrees(returned, batched(*qkv.unbind(2), **options), [qkv], kernel_calls)


@each_option
@pytest.mark.parametrize("stacks", [False, True], ids=["apart", "kvpacked"])
def test_varlen(options, stacks, kernel_calls):
    queries, keys = [5, 9, 2], [70, 4, 0]
    q, kv = inputs = leaves((16, 4, 8), (74, 2, 2, 8))
    function = flash_attn_varlen_kvpacked_func if stacks else flash_attn_varlen_func
    operands = (q, kv) if stacks else (q, *kv.unbind(1))
    returned = function(
        *operands, offsets(*queries), offsets(*keys), 9, 70, return_attn_probs=True, **options
    )
    assert_agrees(
        returned, packed(q, *kv.unbind(1), queries, keys, **options), inputs, kernel_calls
    )


@each_option
def test_varlen_qkvpacked(options, kernel_calls):
    lengths, [qkv] = [7, 0, 12], leaves((19, 3, 4, 8))
    returned = flash_attn_varlen_qkvpacked_func(
        qkv, offsets(*lengths), 12, return_attn_probs=True, **options
    )
    assert_agrees(
        returned, packed(*qkv.unbind(1), lengths, lengths, **options), [qkv], kernel_calls
    )


def test_causality_is_aligned_bottom_right():
    """With equal scores and one-hot values, the output shows which keys each query saw."""

    def seen(queries, keys):
        q, v = torch.zeros(1, queries, 1, keys), torch.eye(keys)[None, :, None]
        return (flash_attn_func(q, v, v, causal=True)[0, :, 0] > 0).int().tolist()

    assert seen(2, 4) == [[1, 1, 1, 0], [1, 1, 1, 1]]
    assert seen(4, 2) == [[0, 0], [0, 0], [1, 0], [1, 1]]


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=dtype_name)
def test_each_dtype(dtype):
    inputs = [torch.randn(2, 70, 2, 24).to(dtype) for _ in "qkv"]
    output, lse, _ = flash_attn_func(*inputs, causal=True, return_attn_probs=True)
    assert (output.dtype, lse.dtype) == (dtype, torch.float32)
    plain, exact = (
        batched(*inputs, causal=True),
        batched(*[x.double() for x in inputs], causal=True),
    )
    assert deviation("output", output, plain[0], exact[0]).passes
    assert deviation("lse", lse, plain[1], exact[1]).passes


def test_dropout_is_that_of_attention():
    inputs = torch.randn(3, 2, 20, 2, 8)
    torch.manual_seed(1)
    output = flash_attn_func(*inputs, 0.4)
    torch.manual_seed(1)
    expected = fasterattn.attention(*inputs.transpose(2, 3), dropout_p=0.4)
    assert torch.equal(output, expected.transpose(1, 2))
    assert not torch.allclose(output, flash_attn_func(*inputs))


def test_autocast_reconciles_the_dtypes():
    q, k, v = torch.randn(3, 2, 5, 2, 8)
    with torch.autocast("cpu", torch.bfloat16):
        output = flash_attn_func(q, k, v.bfloat16())
    assert torch.equal(output, flash_attn_func(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_a_compiled_graph_trains():
    def loss(qkv, slopes, starts):
        first = flash_attn_qkvpacked_func(qkv, causal=True, alibi_slopes=slopes, softcap=2.0)
        second, lse, _ = flash_attn_varlen_qkvpacked_func(
            qkv.flatten(0, 1), starts, 99, window_size=(2, -1), return_attn_probs=True
        )
        return (first.flatten(0, 1) * second).sum() + lse.sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    inputs = *leaves((2, 6, 3, 4, 8)), torch.rand(2, 4), offsets(3, 9)
    grads = [torch.autograd.grad(run(*inputs), inputs[0]) for run in (compiled, loss)]
    torch.testing.assert_close(*grads)


def test_fx_records_one_call():
    traced = torch.fx.symbolic_trace(
        lambda qkv: flash_attn.flash_attn_qkvpacked_func(qkv, 0.0, 2.0)
    )
    qkv = torch.randn(1, 5, 3, 2, 8)
    assert torch.equal(traced(qkv), flash_attn_qkvpacked_func(qkv, softmax_scale=2.0))


Q, K = torch.zeros(2, 5, 4, 8), torch.zeros(2, 7, 2, 8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, r"q has shape \[5, 4, 8\], expected \(batch, seqlen, nheads, h"),
        ({"q": Q.int()}, TypeError, "q must be float32"),
        ({"k": None}, TypeError, "k must be a tensor"),
        ({"k": K.double()}, TypeError, "k is torch.float64, expected the dtype of q"),
        ({"k": K.transpose(1, 2)}, ValueError, r"k has shape \[2, 2, 7, 8\].*divides that of q, 4"),
        ({"k": K[..., :4]}, ValueError, "k has shape .* headdim of q, 8"),
        ({"k": K[:1], "v": K[:1]}, ValueError, "k has a batch of 1, but q has 2"),
        ({"v": K[:, :6]}, ValueError, r"v has shape \[2, 6, 2, 8\].* of k, \[2, 7, 2\]"),
        ({"v": K.to("meta")}, ValueError, "v is on meta"),
        ({"window_size": None}, TypeError, "window_size must be a pair"),
        ({"window_size": (None, 0)}, TypeError, r"window_size's left side \(-1 is unbounded\)"),
        ({"window_size": (1, -2)}, ValueError, "window_size's right side"),
        ({"softcap": -1.0}, ValueError, "softcap must be positive, or 0"),
        ({"softmax_scale": math.nan}, ValueError, "softmax_scale must be finite"),
        ({"alibi_slopes": torch.ones(3, 4)}, ValueError, r"alibi_slopes .* \[2, 4\]"),
        ({"deterministic": "yes"}, TypeError, "deterministic"),
        ({"return_attn_probs": "yes"}, TypeError, "return_attn_probs"),
        ({"return_attn_probs": True, "dropout_p": 0.1}, ValueError, "S_dmask"),
        ({"top_k": 0}, ValueError, "top_k"),
    ],
)
def test_a_bad_argument_is_named_in_flash_attentions_terms(changes, error, message):
    with pytest.raises(error, match=message):
        flash_attn_func(**{"q": Q, "k": K, "v": K} | changes)


def test_errors_of_the_packed_forms():
    with pytest.raises(ValueError, match=r"qkv has .* \(batch, seqlen, 3, nheads, headdim\)"):
        flash_attn_qkvpacked_func(torch.zeros(2, 3, 5, 4, 8))
    with pytest.raises(ValueError, match="k in kv has a batch of 1"):
        flash_attn_kvpacked_func(Q, torch.zeros(1, 5, 2, 4, 8))
    with pytest.raises(ValueError, match=r"q has .* \(total, nheads, headdim\)"):
        flash_attn_varlen_func(Q, K, K, offsets(5), offsets(7), 5, 7)
    with pytest.raises(ValueError, match="max_seqlen_k is 6"):
        flash_attn_varlen_func(Q[0], K[0], K[0], offsets(5), offsets(7), 5, 6)
    with pytest.raises(TypeError, match="cu_seqlens must be int32"):
        flash_attn_varlen_qkvpacked_func(torch.zeros(5, 3, 4, 8), offsets(5).float(), 5)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32], ids=dtype_name)
def test_unpad_and_pad(dtype):
    mask = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 0, 1, 1]])
    [hidden] = leaves((3, 4, 2, 5))
    tokens, indices, starts, longest, lengths = unpad_input(hidden, mask.to(dtype))
    assert torch.equal(tokens, hidden[mask.bool()]) and indices.tolist() == [1, 2, 8, 10, 11]
    assert (starts.tolist(), longest, lengths.tolist()) == ([0, 2, 2, 5], 3, [2, 0, 3])
    assert starts.dtype == lengths.dtype == torch.int32 and type(longest) is int
    padded = pad_input(tokens, indices, 3, 4)
    assert torch.equal(padded, hidden * mask[..., None, None])
    assert torch.equal(torch.autograd.grad(padded, hidden, hidden)[0], padded)


def test_unused_slots_get_room_and_no_length():
    mask, unused = torch.tensor([[[1, 0, 0], [1, 1, 0]], [[0, 1, 0], [0, 0, 1]]])
    tokens, _, starts, longest, lengths = unpad_input(torch.arange(6).view(2, 3), mask, unused)
    assert tokens.tolist() == [0, 1, 3, 4, 5]
    assert (starts.tolist(), longest, lengths.tolist()) == ([0, 2, 5], 3, [1, 2])


def test_padding_refuses_what_it_would_misread():
    with pytest.raises(ValueError, match="attention_mask must hold only 0 and 1, got -inf"):
        unpad_input(Q, torch.zeros(2, 5).fill_diagonal_(-math.inf))
    with pytest.raises(ValueError, match=r"attention_mask has shape \[5, 2\]"):
        unpad_input(Q, torch.ones(5, 2))
    with pytest.raises(ValueError, match=r"indices has shape \[3\]"):
        pad_input(Q[0], torch.arange(3), 2, 5)


@pytest.mark.parametrize("tool", ["compile", "export"])
def test_unpadding_is_a_part_of_the_graph(tool):
    class Unpadding(torch.nn.Module):
        def forward(self, x, mask):
            functions = fasterattn.flash_attn
            tokens, places, starts, longest, _ = functions.unpad_input(x, mask)
            output = functions.flash_attn_varlen_qkvpacked_func(
                tokens, starts, longest, causal=True
            )
            return functions.pad_input(output, places, *mask.shape)

    x = torch.randn(2, 7, 3, 2, 8, requires_grad=True)
    masks = torch.arange(7) < torch.tensor([[5, 2], [1, 7], [1, 0]])[..., None]
    if tool == "compile":
        traced = torch.compile(Unpadding(), fullgraph=True, backend="aot_eager")
    else:
        traced = torch.export.export(Unpadding(), (x, masks[0])).module()
    for mask in masks:
        outputs = traced(x, mask), Unpadding()(x, mask)
        torch.testing.assert_close(*[(y, *torch.autograd.grad(y.sum(), x)) for y in outputs])


def test_every_function_takes_sinks():
    qkv, sinks, starts = torch.randn(1, 9, 3, 2, 8), torch.randn(2), offsets(9)
    (q, k, v), kv, bounds = qkv.unbind(2), qkv[:, :, 1:], (starts, starts, 9, 9)
    expected = fasterattn.attention(*qkv.permute(2, 0, 3, 1, 4), sinks=sinks).transpose(1, 2)
    pages = torch.cat([kv, kv], 1).unbind(2)
    for function, arguments in (
        (flash_attn.flash_attn_func, (q, k, v)),
        (flash_attn.flash_attn_kvpacked_func, (q, kv)),
        (flash_attn.flash_attn_qkvpacked_func, (qkv,)),
        (flash_attn.flash_attn_with_kvcache, (q, k, v)),
        (flash_attn.flash_attn_varlen_func, (q[0], k[0], v[0], *bounds)),
        (
            partial(flash_attn.flash_attn_varlen_func, block_table=starts[:1, None]),
            (q[0], *pages, *bounds),
        ),
        (flash_attn.flash_attn_varlen_kvpacked_func, (q[0], kv[0], *bounds)),
        (flash_attn.flash_attn_varlen_qkvpacked_func, (qkv[0], starts, 9)),
    ):
        torch.testing.assert_close(function(*arguments, sinks=sinks).view_as(expected), expected)
