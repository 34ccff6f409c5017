import contextlib

import pytest
import torch
from drop_ins.agreement import assert_agrees, called
from torch.nn import attention as torch_attention
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.utils.checkpoint import checkpoint

import fasterattn

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def active():
    fasterattn.activate()
    yield
    fasterattn.deactivate()


@pytest.fixture
def inputs():
    return [torch.randn(2, 4, 9, 8, requires_grad=True) for _ in range(3)]


def test_results_and_gradients_are_torchs(inputs, kernel_calls):
    def activated(*arguments, **options):
        fasterattn.activate()
        try:
            return imported_earlier(*arguments, **options)
        finally:
            fasterattn.deactivate()

    bias = torch.randn(9, 9, requires_grad=True)
    assert_agrees(activated, imported_earlier, *inputs, bias, scale=0.25)
    assert called(kernel_calls) == ["forward", "backward"]


@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode, torch.autocast]
)
def test_every_mode_reaches_our_kernel(mode, active, inputs, kernel_calls):
    with mode("cpu") if mode is torch.autocast else mode():
        query, key, value = (x.clone() for x in inputs)
        output = imported_earlier(query, key[:, :2], value[:, :2], is_causal=True, enable_gqa=True)
        assert called(kernel_calls) == ["forward"]
        expected = fasterattn.attention(query, key[:, :2], value[:, :2], causal=True)
    assert torch.equal(output, expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_recomputes_the_same_dropout(use_reentrant, active, inputs, kernel_calls):
    def gradient(run):
        torch.manual_seed(1)
        inputs[0].grad = None
        run(*inputs, None, 0.5).square().sum().backward()
        return inputs[0].grad

    recomputed = gradient(lambda *x: checkpoint(imported_earlier, *x, use_reentrant=use_reentrant))
    assert called(kernel_calls) == ["forward", "forward", "backward"]
    assert torch.equal(recomputed, gradient(imported_earlier))


def test_compiled_code_reaches_our_kernel(active, inputs, kernel_calls):
    compiled = torch.compile(lambda *x: imported_earlier(*x), fullgraph=True, backend="aot_eager")
    compiled(*inputs).sum().backward()
    assert called(kernel_calls) == ["forward", "backward"]


def test_an_earlier_compilation_does_not_hide_the_change(active, inputs, kernel_calls):
    def run_compiled():
        torch.compiler.reset()
        torch.compile(lambda *x: imported_earlier(*x), fullgraph=True, backend="aot_eager")(*inputs)

    fasterattn.deactivate()
    run_compiled()
    assert called(kernel_calls) == []
    fasterattn.activate()
    run_compiled()
    assert called(kernel_calls) == ["forward"]


def test_function_transforms(active, inputs, kernel_calls):
    def loss(*operands):
        return imported_earlier(*operands).square().sum()

    expected = torch.autograd.grad(loss(*inputs), inputs[0])[0]
    assert torch.equal(torch.func.grad(loss)(*inputs), expected)
    assert torch.equal(torch.vmap(torch.func.grad(loss))(*inputs), expected)
    assert called(kernel_calls) == ["forward", "backward"] * 3


@torch.no_grad()
def test_torchs_modules_leave_their_fast_path(active, kernel_calls):
    torch.nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()(torch.randn(2, 5, 16))
    assert called(kernel_calls) == ["forward"]


def test_asking_for_the_math_kernel_gives_second_derivatives(active):
    x = torch.randn(1, 2, 3, 4, dtype=torch.float64, requires_grad=True)
    with torch_attention.sdpa_kernel(torch_attention.SDPBackend.MATH):
        assert torch.autograd.gradgradcheck(lambda x: imported_earlier(x, x, x), x)


@pytest.mark.parametrize("fast_path", [False, True])
def test_deactivate_restores_everything(fast_path, inputs, kernel_calls):
    torch.backends.mha.set_fastpath_enabled(fast_path)
    before = imported_earlier(*inputs)
    for switch in (fasterattn.activate, fasterattn.deactivate):
        switch()
        switch()
    assert torch.equal(imported_earlier(*inputs), before) and kernel_calls == []
    assert torch.backends.mha.get_fastpath_enabled() == fast_path
    torch.backends.mha.set_fastpath_enabled(True)


@pytest.mark.parametrize("undo", ["torch", "fasterattn"])
def test_torchs_registry_offers_it(undo, inputs, kernel_calls):
    torch_attention.activate_flash_attention_impl("fasterattn")
    imported_earlier(*inputs)
    (torch_attention.restore_flash_attention_impl if undo == "torch" else fasterattn.deactivate)()
    imported_earlier(*inputs)
    assert called(kernel_calls) == ["forward"]
    assert torch_attention.current_flash_attention_impl() is None
