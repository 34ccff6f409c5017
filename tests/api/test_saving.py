"""Gradients are those of the values at the time of the call, whatever the caller does later."""

import contextlib
import functools
import weakref

import pytest
import torch
from support.inputs import DTYPES, dtype_name, offsets, operands, some_indices
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fasterattn
from fasterattn import attention
from fasterattn._operators import saving


def gradient(loss, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(loss(x), x)[0]


def observed(loss, x):
    with FlopCounterMode(display=False):
        return gradient(loss, x)


def second_order(loss, x):
    return gradient(lambda x: torch.autograd.grad(loss(x), x, create_graph=True)[0].sin().sum(), x)


def compiled(loss, x):
    torch.compiler.reset()
    return gradient(torch.compile(loss, fullgraph=True, backend="aot_eager"), x)


ROUTES = {
    "eager": gradient,
    "operator": observed,
    "func": lambda loss, x: torch.func.grad(loss)(x),
    "second-order": second_order,
    "checkpoint": lambda loss, x: gradient(
        functools.partial(checkpoint, loss, use_reentrant=False), x
    ),
}
CALLS = {
    "output": lambda x: attention(x, x, x, dropout_p=0.2, top_k=4),
    "learned-options": lambda x: attention(x, x, x, bias=x[..., :1], sinks=x.flatten()[:1]),
    "lse": lambda x: attention(x, x, x, return_lse=True)[1],
    "weights": lambda x: fasterattn.attention_weights(x, x),
    "packed": lambda x: fasterattn.varlen_attention(*[x.view(-1, 1, 4)] * 3, *[offsets(2, 4)] * 2),
    "reference": lambda x: attention(x, x, x, backend="reference"),
}


def assert_may_change(route, call, x):
    def loss(double):
        def of(x):
            torch.manual_seed(0)
            return double(call(x)).float().sin().sum()

        return of

    def through_a_view(result):
        result.transpose(0, -1).mul_(2)
        return result

    expected = route(loss(lambda result: result * 2), x)
    for double in (lambda result: result.mul_(2), through_a_view):
        assert_close(route(loss(double), x), expected)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("call", CALLS)
def test_a_result_may_be_changed_in_place(route, call):
    assert_may_change(ROUTES[route], CALLS[call], torch.randn(2, 1, 6, 4))


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("rank", [2, 3, 4, 5])
def test_at_every_rank_and_dtype(dtype, rank):
    assert_may_change(gradient, CALLS["output"], torch.randn((2, 2, 2, 6, 4)[-rank:]).to(dtype))


def test_on_each_target(target):
    call = functools.partial(attention, backend=target.backend)
    assert_may_change(gradient, lambda x: call(x, x, x), target.place(torch.randn(1, 6, 4)))


def test_changes_within_a_compiled_function():
    def loss(x):
        mask = x[0, 0, :, :1] > x[0, 0, :, 1]
        output = attention(x, x, x, mask=mask)
        mask.fill_(True)
        return output.mul_(2).sin().sum()

    x = torch.randn(1, 2, 6, 4)
    assert_close(compiled(loss, x), gradient(loss, x))


def test_an_output_that_is_left_alone_is_not_computed_again(kernel_calls):
    gradient(lambda x: attention(x, x, x).view(-1).sum(), torch.randn(1, 2, 6, 4))
    assert [name for name, _ in kernel_calls] == ["forward", "backward"]


OPTIONS = {
    "mask": lambda: torch.rand(6, 6) < 0.6,
    "bias": lambda: torch.randn(6, 6),
    "sinks": lambda: torch.randn(2),
    "alibi_slopes": lambda: torch.rand(2),
    "indices": lambda: some_indices(6, 3, blocks=6),
    "cu_seqlens_k": lambda: offsets(2, 4).long(),
}


@pytest.mark.parametrize("route", ["eager", "operator", "second-order"])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_an_option_need_not_outlive_the_call(route, name, mode):
    def loss(x, option, then=lambda: None):
        if name == "cu_seqlens_k":
            tokens = x[0].transpose(0, 1)
            results = [fasterattn.varlen_attention(tokens, tokens, tokens, option, option)]
        else:
            given = {name: option}
            results = [attention(x, x, x, **given), fasterattn.attention_weights(x, x, **given)]
        with mode():
            then()
        return sum(result.sin().sum() for result in results)

    x, original = torch.randn(1, 2, 6, 4), OPTIONS[name]()
    with mode():
        reused = original.clone()
    found = ROUTES[route](lambda x: loss(x, reused, then=reused.zero_), x)
    assert_close(found, ROUTES[route](lambda x: loss(x, original), x))


def test_a_learned_bias_may_be_changed():
    def loss(bias, then):
        bias = bias * 2
        output = attention(*inputs, bias=bias)
        then(bias)
        return output.sin().sum()

    inputs, bias = operands(6), torch.randn(6, 6)
    found = second_order(functools.partial(loss, then=torch.Tensor.zero_), bias)
    assert_close(found, second_order(functools.partial(loss, then=id), bias))


def test_a_sparse_mask_from_inference_mode():
    with torch.inference_mode():
        mask = fasterattn.SparseMask.longformer(6, 1)
    x = torch.randn(1, 2, 6, 4)
    found = gradient(lambda x: attention(x, x, x, mask=mask).sin().sum(), x)
    assert_close(found, gradient(lambda x: attention(x, x, x, window=(1, 1)).sin().sum(), x))


def test_a_copy_keeps_expanded_axes_expanded(kernel_calls):
    x, mask, bias = torch.randn(3, 2, 6, 4), torch.rand(6) < 0.7, torch.randn(2, 1, 6)
    options = {"mask": mask.expand(3, 2, 6, 6), "bias": bias.expand(3, 2, 6, 6)}
    gradient(lambda x: attention(x, x, x, **options).sum(), x)
    _, problem = kernel_calls[-1]
    assert [x.untyped_storage().nbytes() for x in problem[3:5]] == [mask.nbytes, bias.nbytes]


def test_a_copy_keeps_overlapping_axes_overlapping(kernel_calls):
    x, diagonals = torch.randn(1, 2, 6, 4), torch.rand(14) < 0.7
    mask = diagonals[3:].as_strided((6, 6), (1, 1))
    found = gradient(lambda x: attention(x, x, x, mask=mask).sum(), x)
    assert kernel_calls[-1][1].mask.untyped_storage().nbytes() == 11
    assert_close(found, gradient(lambda x: attention(x, x, x, mask=mask.contiguous()).sum(), x))


def test_checkpointing_frees_the_output_and_the_mask(kernel_calls):
    def loss(x):
        output = attention(x, x, x, mask=x[0, 0, :, 0] > 0)
        storages.extend(
            weakref.ref(t.untyped_storage()) for t in (output, kernel_calls.pop()[1].mask)
        )
        return output.sum()

    storages = []
    result = checkpoint(loss, torch.randn(1, 2, 6, 4, requires_grad=True), use_reentrant=False)
    assert result.grad_fn is not None and [storage() for storage in storages] == [None, None]


def test_a_large_bias_is_not_copied_and_so_must_not_change(monkeypatch, kernel_calls):
    monkeypatch.setattr(saving, "_MOST_COPIED_ELEMENTS", 100)
    x, bias = torch.randn(1, 1, 20, 2, requires_grad=True), torch.randn(20, 20)
    loss = attention(x, x, x, bias=bias).sum()
    loss.backward(retain_graph=True)
    assert kernel_calls[-1][1].bias.data_ptr() == bias.data_ptr()
    bias.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("top_k", [8, 300], ids=["kept-keys", "thresholds"])
def test_top_k_survives_hooks_that_save_floats_in_16_bits(top_k):
    """bfloat16 holds these operands, but neither a key's number past 256 nor a threshold."""
    inputs = [x.bfloat16().float().requires_grad_() for x in operands(20, 700)]

    def gradients():
        return torch.autograd.grad(attention(*inputs, top_k=top_k).sum(), inputs)

    def pack(x):
        return x.dtype, x.bfloat16() if x.is_floating_point() else x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved[1].to(saved[0])):
        found = gradients()
    assert torch.equal(found[2], gradients()[2])  # that of the values does not read the output
