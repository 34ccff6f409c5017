import contextlib
import inspect
import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from drop_ins.agreement import assert_agrees, called
from torch.nn import attention as torch_attention
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import multi_head_attention_forward
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fasterattn
from fasterattn._adapters import multi_head

pytestmark = pytest.mark.filterwarnings("error", "ignore:`torch.jit:DeprecationWarning")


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


def top_ks(kernel_calls):
    return [problem.top_k for _, problem in kernel_calls]


def test_top_k_takes_effect_at_once(active, inputs):
    fasterattn.activate(top_k=3)
    assert torch.equal(imported_earlier(*inputs), fasterattn.attention(*inputs, top_k=3))
    fasterattn.activate()
    assert torch.equal(imported_earlier(*inputs), fasterattn.attention(*inputs))


def test_each_exit_restores_the_state_before(inputs, kernel_calls):
    function = torch.nn.functional.multi_head_attention_forward
    with fasterattn.activate(top_k=2):
        with pytest.raises(KeyError), fasterattn.activate(top_k=5):
            imported_earlier(*inputs)
            raise KeyError
        imported_earlier(*inputs)
        with fasterattn.activate():
            imported_earlier(*inputs)
            fasterattn.deactivate()
            imported_earlier(*inputs)
        imported_earlier(*inputs)
    imported_earlier(*inputs)
    assert top_ks(kernel_calls) == [5, 2, None, 2]
    assert torch.backends.mha.get_fastpath_enabled() and torch.compiler.config.cache_key_tag == ""
    assert torch.nn.functional.multi_head_attention_forward is function


def test_a_context_may_be_entered_again(inputs, kernel_calls):
    activation = fasterattn.activate(top_k=2)
    for _ in range(2):
        with activation:
            imported_earlier(*inputs)
        imported_earlier(*inputs)
    assert top_ks(kernel_calls) == [2, 2]


def test_a_bad_top_k_changes_nothing(inputs, kernel_calls):
    with pytest.raises(ValueError, match="top_k must be at least 1"):
        fasterattn.activate(top_k=0)
    imported_earlier(*inputs)
    assert kernel_calls == []


@torch.no_grad()
def test_compiled_code_follows_top_k(inputs, kernel_calls):
    compiled = torch.compile(lambda *x: imported_earlier(*x), fullgraph=True, backend="aot_eager")
    compiled(*inputs)
    with fasterattn.activate(top_k=2):
        compiled(*inputs)
        with fasterattn.activate(top_k=5):
            compiled(*inputs)
        compiled(*inputs)
    compiled(*inputs)
    assert top_ks(kernel_calls) == [2, 5, 2]


def test_every_thread_compiles_for_the_present_state():
    with ThreadPoolExecutor(1) as other, fasterattn.activate():
        assert other.submit(lambda: torch.compiler.config.cache_key_tag).result() == "fasterattn"


@torch.no_grad()
def test_inductor_gives_no_top_k_to_attention_written_by_hand(inputs):
    def by_hand(query, key, value):
        return torch.matmul(query, key.transpose(-2, -1)).div(8**0.5).softmax(dim=-1).matmul(value)

    with fasterattn.activate(top_k=2):
        found = torch.compile(lambda *x: (by_hand(*x), imported_earlier(*x)))(*inputs)
    torch.testing.assert_close(found, (by_hand(*inputs), fasterattn.attention(*inputs, top_k=2)))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_blocks_may_end_in_any_order(order, inputs, kernel_calls):
    stacks, open_blocks = [contextlib.ExitStack() for _ in order], {0: 2, 1: None, 2: 5}
    for number, top_k in open_blocks.items():
        stacks[number].enter_context(fasterattn.activate(top_k=top_k))
    for number in order:
        stacks[number].close()
        del open_blocks[number]
        kernel_calls.clear()
        imported_earlier(*inputs)
        assert top_ks(kernel_calls) == list(open_blocks.values())[-1:]
    assert not torch.overrides.has_torch_function(inputs)


def test_it_outlasts_other_modes_and_they_it(inputs, kernel_calls):
    with torch.device("meta"), torch.overrides.BaseTorchFunctionMode():
        fasterattn.activate(top_k=2)
    imported_earlier(*inputs)
    torch.set_default_device("meta")
    fasterattn.activate(top_k=3)
    torch.set_default_device(None)
    with torch.device("meta"):
        fasterattn.deactivate()
        assert torch.empty(1).is_meta
    assert top_ks(kernel_calls) == [2] and not torch.overrides.has_torch_function(inputs)


def nested(layout):
    def attend(x):
        x = torch.nested.as_nested_tensor(list(x.transpose(1, 2)), layout=layout).transpose(1, 2)
        return torch.stack(imported_earlier(x, x, x).unbind())

    return attend


def under_a_dispatch_mode(x):
    with torch.inference_mode(), FlopCounterMode(display=False):
        return imported_earlier(*[x.clone()] * 3)


@pytest.mark.parametrize(
    "attend",
    [nested(torch.jagged), nested(torch.strided), under_a_dispatch_mode],
    ids=["jagged", "strided", "dispatch-mode"],
)
def test_calls_that_would_go_round_the_operator_have_top_k(attend, kernel_calls):
    x = torch.randint(-3, 4, (2, 2, 9, 16)).float()
    with fasterattn.activate(top_k=2), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
        output = attend(x)
    assert set(top_ks(kernel_calls)) == {2}
    torch.testing.assert_close(output, fasterattn.attention(x, x, x, top_k=2))


def test_a_causal_bias_comes_here_before_torch_picks_a_kernel(inputs, kernel_calls):
    query, key, value = inputs
    with fasterattn.activate(top_k=2):
        imported_earlier(query[:, :, :4], key, value, causal_lower_right(4, 9))
    assert top_ks(kernel_calls) == [2] and kernel_calls[0][1].mask is None


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("options", [{"batch_first": True}, {"kdim": 4, "add_bias_kv": True}])
def test_torchs_multihead_attention_has_top_k(options, need_weights, kernel_calls):
    module = torch.nn.MultiheadAttention(8, 2, dropout=0.5, **options).eval()
    given = torch.randn(5, 5, 8), torch.randn(5, 5, module.kdim), torch.randn(5, 5, 8)
    given = *given, torch.randn(5, 5), need_weights, torch.randn(5, 5), False
    with fasterattn.activate(top_k=2):
        results = module(*given)
    assert top_ks(kernel_calls) == [2]
    torch.testing.assert_close(results, fasterattn.convert(module, top_k=2)(*given))


def test_torchs_function_keeps_its_arguments(kernel_calls):
    def attend(x, in_weight, out_weight, key, value):
        return multi_head_attention_forward(
            x, x, x, 8, 2, in_weight, None, None, None, True, 0.0, out_weight, None,
            static_k=key, static_v=value,
        )  # fmt: skip

    def active(*given):
        with fasterattn.activate(top_k=8):  # all of the keys
            return attend(*given)

    shapes = (5, 3, 8), (24, 8), (8, 8), (6, 7, 4), (6, 7, 4)
    assert_agrees(active, attend, *[torch.randn(shape) / 2 for shape in shapes])
    assert called(kernel_calls) == ["weights"]
    theirs = inspect.signature(torch.nn.functional.multi_head_attention_forward).parameters
    ours = inspect.signature(multi_head.multi_head_attention_forward).parameters
    assert [*ours] == [*theirs, "settings"]
    assert all(ours[name].default == theirs[name].default for name in theirs)


class Attending(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)


@torch.no_grad()
def test_torchscript_has_top_k_or_is_refused(inputs):
    module, x = torch.nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 5, 8)
    scripted, attending = torch.jit.script(module), torch.jit.script(Attending())
    with fasterattn.activate(top_k=2), ThreadPoolExecutor(1) as other:
        found = attending(inputs[0])
        with pytest.raises(RuntimeError, match="fused fast path, so it would ignore the top_k"):
            scripted(x, x, x, need_weights=False)
        elsewhere = other.submit(torch.no_grad()(module), x, x, x).result()
    assert torch.equal(found, fasterattn.attention(*inputs[:1] * 3, top_k=2))
    torch.testing.assert_close(elsewhere, module(x, x, x), rtol=0, atol=0)


def test_an_export_keeps_its_top_k(inputs):
    with fasterattn.activate(top_k=2):
        program = torch.export.export(Attending(), (inputs[0],)).module()
    assert torch.equal(program(inputs[0]), fasterattn.attention(*inputs[:1] * 3, top_k=2))


def test_symbolic_tracing_of_torchs_function(kernel_calls):
    def attend(x, in_weight, out_weight):
        return torch.nn.functional.multi_head_attention_forward(
            x, x, x, 8, 2, in_weight, None, None, None, False, 0.0, out_weight, None
        )

    given = torch.randn(5, 3, 8), torch.randn(24, 8), torch.randn(8, 8)
    with fasterattn.activate(top_k=2):
        torch.testing.assert_close(torch.fx.symbolic_trace(attend)(*given), attend(*given))
    assert top_ks(kernel_calls) == [2, 2]


def test_a_trace_keeps_its_top_k(inputs):
    with fasterattn.activate(top_k=2), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # tracing is deprecated, and warns of each check of a shape
        traced = torch.jit.trace(lambda q, k, v: imported_earlier(q, k, v), tuple(inputs))
    assert torch.equal(traced(*inputs), fasterattn.attention(*inputs, top_k=2))


def test_top_k_holds_for_one_thread(inputs, kernel_calls):
    before = imported_earlier(*inputs)
    with ThreadPoolExecutor(1) as other, fasterattn.activate(top_k=2):
        assert torch.equal(other.submit(imported_earlier, *inputs).result(), before)
        other.submit(fasterattn.activate, top_k=5).result()
        imported_earlier(*inputs)
        other.submit(imported_earlier, *inputs).result()
        other.submit(fasterattn.deactivate).result()
        imported_earlier(*inputs)
    assert top_ks(kernel_calls) == [2, 5, 2]


def test_a_block_may_end_in_another_thread(inputs, kernel_calls):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as other:
        stack.callback(fasterattn.deactivate)
        inner = contextlib.ExitStack()
        inner.enter_context(fasterattn.activate(top_k=2))
        other.submit(inner.close).result()
        imported_earlier(*inputs)
    assert kernel_calls == []


def test_an_earlier_export_has_top_k_while_active(kernel_calls):
    module, x = torch.nn.MultiheadAttention(8, 2), torch.randn(5, 2, 8)
    program = torch.export.export(module, (x, x, x, None, False)).module()
    with fasterattn.activate(top_k=2):
        program(x, x, x, None, False)
    assert top_ks(kernel_calls) == [2]
