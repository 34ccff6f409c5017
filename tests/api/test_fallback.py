"""What the default runs where it has no kernel: torch's SDPA, or else the reference.

CPU tensors stand in for such a device, and fake tensors for the choice among GPUs.
"""

import contextlib
import itertools
import math
import warnings

import pytest
import torch
from support.inputs import DTYPES, dtype_name, offsets, operands, with_gaps
from torch._subclasses import FakeTensorMode

import fasterattn
from fasterattn import SparseMask, attention, backends
from fasterattn._core.problem import Problem, empty_output
from fasterattn.backends import cpu, sdpa
from fasterattn.testing import _verify

pytestmark = pytest.mark.filterwarnings("ignore:fasterattn has no kernel")
assert_close = torch.testing.assert_close
FUSED, MATH = "_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_attention_math"


@pytest.fixture(autouse=True)
def not_yet_warned(monkeypatch):
    monkeypatch.setattr(backends, "_warned", set())


@pytest.fixture
def no_kernel(monkeypatch):
    """Makes the default treat the CPU as a device that has no kernel."""

    def choose(backend, problem, also=None):
        return backend or backends._stand_in("this device", problem, also)

    monkeypatch.setattr(backends, "choose", choose)
    monkeypatch.setattr(cpu, "forward_if_simple", lambda *_: None)


@contextlib.contextmanager
def running(*expected):
    """Asserts which of torch's attention implementations run within."""
    with torch.profiler.profile() as profile:
        yield
    names = {event.name.removeprefix("aten::") for event in profile.events()}
    assert names & {FUSED, MATH} == set(expected)


def check(*inputs, **options):
    for gradients in (False, True):
        found = _verify.compare(
            *inputs, backend=None, gradients=gradients, return_lse=False, **options
        )
        assert [deviation for deviation in found if not deviation.passes] == []


def with_grads(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = function(*inputs)
    return output, *torch.autograd.grad(output.square().sum(), inputs)


def with_empty_rows(queries=33, keys=33):
    return (torch.rand(queries, keys) < 0.5) & (torch.arange(queries)[:, None] % 3 > 0)


def hiding(visible):
    return torch.randn(visible.shape).masked_fill(~visible, -math.inf)


EXPRESSIBLE = {
    "plain": dict,
    "causal": lambda: {"causal": True},
    "window": lambda: {"window": (4, 2)},
    "wide-window": lambda: {"window": (32, 32)},
    "nearly-wide-window": lambda: {"window": (31, 31)},
    "shifted-window": lambda: {"window": (None, 3), "query_offset": -3},
    "mask": lambda: {"mask": with_empty_rows()},
    "causal-padding": lambda: {"mask": torch.arange(33) > 6, "causal": True},
    "padding": lambda: {"mask": torch.arange(33) < torch.tensor([0, 20])[:, None, None, None]},
    "whole-rows": lambda: {"mask": torch.arange(33)[:, None] > 6},
    "sparse": lambda: {"mask": SparseMask.longformer(33, 2, [5])},
    "alibi": lambda: {"alibi_slopes": torch.rand(4) / 4, "causal": True},
    "negative-scale": lambda: {"scale": -0.3, "causal": True},
    "zero-scale": lambda: {"scale": 0.0, "causal": True},
}


@pytest.mark.parametrize(
    ("key_heads", "dtype"), list(zip([2, 4, 1, 4], DTYPES, strict=True)), ids=str
)
@pytest.mark.parametrize("name", EXPRESSIBLE)
def test_options_run_on_torchs_fused_kernel(no_kernel, name, key_heads, dtype):
    inputs = operands(33, batch=2, heads=4, key_heads=key_heads, dtype=dtype)
    with running(FUSED):
        check(*inputs, **EXPRESSIBLE[name]())


@pytest.mark.parametrize(("queries", "keys"), [(1, 20), (2, 20), (7, 20), (20, 7)])
@pytest.mark.parametrize("alignment", ["top-left", "bottom-right", "before"])
def test_causal_alignment(no_kernel, queries, keys, alignment):
    offset = {"top-left": 0, "bottom-right": keys - queries, "before": -2}[alignment]
    inputs = operands(queries, keys, key_heads=1, dtype=torch.float64)

    def run(backend):
        options = {"causal": True, "query_offset": offset, "backend": backend}
        return with_grads(lambda *x: attention(*x, **options), *inputs)

    with running(FUSED):
        assert_close(run(None), run("reference"), rtol=0, atol=1e-13)


@pytest.mark.parametrize("bias_dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_a_bias_of_any_dtype(no_kernel, dtype, bias_dtype):
    # On the CPU, only torch's math backend gives a bias its gradient.
    with running(FUSED, MATH):
        bias = hiding(with_empty_rows()).to(bias_dtype)
        check(*operands(33, dtype=dtype), bias=bias, window=(9, 9))


def test_a_wide_bias_is_not_rounded_to_the_operands_dtype(no_kernel):
    inputs, bias = operands(9, dtype=torch.float16), 1e5 + torch.randn(9, 9)
    expected = attention(*inputs, bias=bias, backend="reference")
    assert_close(attention(*inputs, bias=bias), expected, atol=2e-2, rtol=0)


@pytest.mark.parametrize("bias", [torch.finfo(torch.float32).min, -1e9])
def test_a_very_negative_bias_is_an_ordinary_number(no_kernel, bias):
    query, key, value = operands(1, 130, heads=1)
    with running(FUSED):
        output = attention(query, key, value.requires_grad_(), bias=torch.full((130,), bias))
    assert_close(output, value.mean(2, keepdim=True))
    assert_close(torch.autograd.grad(output.sum(), value)[0], torch.full_like(value, 1 / 130))
    check(*operands(9, 40), bias=torch.zeros(40).masked_fill(torch.arange(40) < 30, bias))


@pytest.mark.parametrize("how", ["mask", "bias"])
def test_a_row_that_sees_nothing_does_not_rely_on_torch(no_kernel, how, monkeypatch):
    def gives_nan(query, key, value, mask, dropout_p, causal, scale):
        bias = torch.where(mask, 0, -math.inf) if mask.dtype is torch.bool else mask
        return (query @ key.mT * scale + bias).softmax(-1) @ value

    monkeypatch.setattr(sdpa, "_torch_attention", gives_nan)
    visible = with_empty_rows()
    options = {how: visible if how == "mask" else hiding(visible)}
    output, *grads = with_grads(lambda *x: attention(*x, **options), *operands(33))
    assert not output[:, :, ::3].any() and not grads[0][:, :, ::3].any()
    assert all(grad.isfinite().all() for grad in grads)


def test_packed_sequences(no_kernel):
    with running(FUSED):
        check(*operands(30, 40), cu_seqlens=(offsets(9, 0, 18), offsets(4, 6, 30)), causal=True)


@pytest.mark.parametrize(("size", "value_size"), [(5, 3), (300, 300)])
def test_head_sizes_and_strides_that_torch_would_not_fuse(no_kernel, size, value_size):
    with running(FUSED):
        check(*(with_gaps(x) for x in operands(20, size=size, value_size=value_size)))


@pytest.mark.parametrize("empty", ["queries", "keys", "batch", "heads", "size", "value_size"])
def test_empty_sizes(no_kernel, empty):
    inputs = operands(**{"queries": 3, "keys": 4, "value_size": 2, empty: 0})
    expected = with_grads(lambda *x: attention(*x, backend="cpu"), *inputs)
    assert_close(with_grads(attention, *inputs), expected)


@pytest.mark.parametrize("leading", [(), (3,), (2, 3, 2)], ids=str)
def test_other_ranks(no_kernel, leading):
    inputs, mask = torch.randn(3, *leading, 9, 8).double(), with_empty_rows(9, 9)
    with running(FUSED):
        ours = with_grads(lambda *x: attention(*x, mask=mask), *inputs)
    assert_close(ours, with_grads(lambda *x: attention(*x, mask=mask, backend="cpu"), *inputs))


@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_the_output_is_laid_out_as_a_kernels(no_kernel, order, backend):
    query = torch.randn(2, 4, 6, 5).permute(*order, 3)
    key = torch.randn(len(query), 2, 7, 5)
    for given in (query, query[:, :1].expand_as(query)):
        problem = _verify._describe({"query": given, "key": key, "value": key})
        assert (
            attention(given, key, key, backend=backend).stride() == empty_output(problem).stride()
        )


def test_autocast(no_kernel):
    inputs, bias = operands(), torch.randn(70, 70)
    with torch.autocast("cpu", torch.bfloat16), running(FUSED):
        output = attention(*inputs, bias=bias)
    assert torch.equal(output, attention(*(x.bfloat16() for x in inputs), bias=bias))


def test_dropout_is_torchs_and_follows_the_seed(no_kernel):
    query, key, _ = operands(64)
    weights = fasterattn.attention_weights(query, key, backend="reference")

    def dropped(seed):
        torch.manual_seed(seed)
        return attention(query, key, torch.eye(64), dropout_p=0.25)

    with running(MATH):
        output = dropped(1)
    assert_close(output, weights * (output != 0) / 0.75)
    assert 0.22 < (output == 0).float().mean() < 0.28
    assert torch.equal(output, dropped(1)) and not torch.equal(output, dropped(2))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"top_k": 3}, "top_k"),
        ({"softcap": 2.0}, "softcap"),
        ({"sinks": torch.ones(2)}, "sinks"),
        ({"return_lse": True}, "the lse"),
        ({"dropout_p": 1.0}, "dropout_p=1"),
    ],
)
def test_the_rest_runs_on_the_reference(no_kernel, options, reason):
    inputs = operands(9)
    with pytest.warns(match=f"cannot give {reason}, so it uses its unfused reference"), running():
        ours = attention(*inputs, **options)
    assert_close(ours, attention(*inputs, **options, backend="reference"), rtol=0, atol=0)


def test_weights_run_on_the_reference(no_kernel):
    with pytest.warns(match="cannot give the weights"), running():
        assert fasterattn.attention_weights(*operands(9)[:2]).shape == (1, 2, 9, 9)


def test_a_field_is_lacked_unless_its_role_says_otherwise():
    problem = Problem(*operands(3), *[None] * 12)
    lacked = {sdpa.lacks(problem._replace(**{name: 0.5})) for name in Problem._fields[3:]}
    assert lacked == {None, "sinks", "top_k", "softcap"}


def test_vmap_of_gradients(no_kernel):
    def mapped(backend):
        def loss(query, mask):
            return attention(query, key, value, mask=mask, backend=backend).square().sum()

        return torch.vmap(torch.func.grad_and_value(loss), (None, 0))(query, masks)

    query, key, value = operands(9, dtype=torch.float64)
    masks = torch.stack([with_empty_rows(9, 9) for _ in range(3)])
    with running(FUSED):
        assert_close(mapped(None), mapped("reference"))


@pytest.fixture(params=[False, True], ids=["inactive", "activated"])
def either_activation(request):
    if request.param:
        fasterattn.activate()
    yield
    fasterattn.deactivate()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_torchs_function_does_not_recurse(no_kernel, either_activation, mode):
    inputs = operands(9)
    expected = attention(*inputs, causal=True, backend="reference")
    with mode(), running(FUSED):
        function = torch.nn.functional.scaled_dot_product_attention
        assert_close(function(*inputs, is_causal=True), expected)
        assert_close(
            torch.vmap(lambda q: function(q, *inputs[1:], is_causal=True))(inputs[0][None]),
            expected[None],
        )
        assert_close(attention(*inputs, causal=True), expected)


TRACED = {
    "causal": lambda q, k, v: attention(q, k, v, causal=True, scale=-0.5),
    "grouped": lambda q, k, v: attention(q, k[:, :1], v[:, :1], mask=k[:, :1, None, :, 0] > 0),
    "bias": lambda q, k, v: attention(q, k, v, bias=k[:, :, None, :, 0].detach(), window=(2, 1)),
}


@pytest.mark.parametrize(
    ("name", "compiler"), [*((name, "aot_eager") for name in TRACED), ("causal", "inductor")]
)
@pytest.mark.slow
def test_one_graph(no_kernel, either_activation, name, compiler):
    torch.compiler.reset()
    compiled = torch.compile(TRACED[name], fullgraph=True, dynamic=True, backend=compiler)
    inputs = torch.randn(3, 2, 9, 4, 6).transpose(2, 3)
    with pytest.warns(match="uses torch's scaled_dot_product_attention"):
        with_grads(compiled, *inputs)
    inputs = torch.randn(3, 3, 12, 4, 6).transpose(2, 3)
    with torch.compiler.set_stance("fail_on_recompile"), running(FUSED):
        ours = with_grads(compiled, *inputs)
    expected = with_grads(TRACED[name], *inputs)
    assert_close(ours, expected, atol=1e-4, rtol=1e-5)
    assert ours[0].stride() == expected[0].stride()


@pytest.mark.parametrize("backend", [None, "reference"])
def test_packed_offsets_are_checked_in_a_graph(no_kernel, backend):
    def function(tokens, starts):
        arguments = tokens, tokens, tokens, starts, starts
        return fasterattn.varlen_attention(*arguments, max_seqlen_k=6, causal=True, backend=backend)

    torch.compiler.reset()
    compiled, tokens = (
        torch.compile(function, fullgraph=True, backend="aot_eager"),
        torch.randn(9, 2, 8),
    )
    assert_close(compiled(tokens, offsets(4, 5)), function(tokens, offsets(4, 5)))
    for bad in ([1, 4, 9], [0, 5, 4], [0, 5, 10], [0, 2, 9]):
        with pytest.raises(RuntimeError, match="cu_seqlens_. must rise from 0"):
            compiled(tokens, torch.tensor(bad).int())


@pytest.fixture
def gpus(monkeypatch):
    """GPU 0 has capability 7.5 and GPU 1 has 8.0. Gives the indices that torch is asked about."""
    asked = []

    def capability(index):
        asked.append(index)
        return [(7, 5), (8, 0)][index]

    monkeypatch.setattr(backends, "_gpu_obstacles", {})
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
    return asked


def problem_on(device, dtype=torch.float16, size=8, **fields):
    with FakeTensorMode():
        query = torch.empty(1, 1, 3, size, dtype=dtype, device=device)
    return Problem(query, query, query, *[None] * 12)._replace(**fields)


@pytest.mark.parametrize(
    ("arguments", "obstacle"),
    [
        (["cuda:0"], "NVIDIA GPUs below compute capability 8.0"),
        (["cuda:1", torch.float64], "float64"),
        (["cuda:1", torch.float16, 257], "head sizes past 256"),
        (["mps"], "mps tensors"),
    ],
)
def test_the_default_warns_once_and_says_which_and_why(gpus, arguments, obstacle, recwarn):
    warnings.simplefilter("always")
    problems = problem_on(*arguments), problem_on(*arguments, top_k=2)
    assert [backends.choose(None, each) for each in problems * 2] == ["sdpa", "reference"] * 2
    first, second = (str(warning.message) for warning in recwarn)
    assert f"no kernel for {obstacle}, so it uses torch's scaled_dot_product_attention" in first
    assert f"no kernel for {obstacle}, and" in second and "unfused reference" in second


def test_dropout_goes_to_torch_on_a_gpu_only(gpus):
    dropout = {"seed": torch.tensor(1), "dropout_p": 0.1}
    assert backends.choose(None, problem_on("cuda:0", **dropout)) == "sdpa"
    assert backends.choose(None, problem_on("mps", **dropout)) == "reference"


@pytest.mark.filterwarnings("error")
def test_a_current_gpu_is_asked_once_and_runs_triton(gpus):
    assert [backends.choose(None, problem_on("cuda:1")) for _ in range(3)] == ["triton"] * 3
    assert gpus == [1]


@pytest.mark.filterwarnings("error")
def test_triton_runs_on_an_old_gpu_if_it_is_named_and_on_rocm(gpus, monkeypatch):
    assert backends.choose("triton", problem_on("cuda:0")) == "triton"
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert backends.choose(None, problem_on("cuda:0")) == "triton"


def test_the_compiler_traces_the_question_about_a_gpu(gpus):
    def function(x):
        return x + 1 if backends.gpu_obstacle(0) and not backends.gpu_obstacle(1) else x

    torch.compiler.reset()
    assert torch.compile(function, fullgraph=True, backend="eager")(torch.zeros(())) == 1
