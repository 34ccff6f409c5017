"""The operators under autograd, compilation, autocast, checkpointing, vmap and tracing."""

import warnings

import pytest
import torch
from support.inputs import DTYPES, offsets, operands, some_indices
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fasterattn
from fasterattn import attention, top_k_indices
from fasterattn._core.problem import Problem, Saved
from fasterattn._operators import higher_order, library
from fasterattn.backends import cpu
from fasterattn.testing import _verify

assert_close = torch.testing.assert_close


def leaves(*tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def with_grads(function, *inputs):
    inputs = leaves(*inputs)
    torch.manual_seed(1)
    output = function(*inputs)
    return output, *torch.autograd.grad(output.square().sum(), inputs)


def transposed(length, batch=2):
    return [torch.randn(batch, length, 3, 8).transpose(1, 2) for _ in "qkv"]


def problem_of(**options):
    query, key, value = leaves(*transposed(9))
    return _verify._describe({"query": query, "key": key, "value": value, **options})


OPTIONS = {
    "plain": dict,
    "everything": lambda: {
        "mask": torch.rand(9, 9) < 0.8,
        "bias": torch.randn(3, 9, 9, requires_grad=True),
        "sinks": torch.randn(3, requires_grad=True),
        "alibi_slopes": torch.rand(3),
        "window": (5, 1),
        "top_k": 3,
        "softcap": 2.0,
    },
    "dropout": lambda: {"dropout_p": 0.5},
    "sparse": lambda: {"mask": fasterattn.SparseMask.documents([4, 5])},
    "indices": lambda: {"indices": some_indices(3, 9, 3, blocks=5), "index_block_size": 2},
    "saved-keys": lambda: {"top_k": 3, "causal": True},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_opcheck(name):
    problem = problem_of(**OPTIONS[name]())
    if name == "saved-keys":
        problem = cpu.with_room_for_kept_keys(problem)
    if problem.seed is None:
        ranked = problem._replace(value=problem.key, top_k=4, sinks=None, saved_keys=None)
        torch.library.opcheck(library.top_k_indices, ("cpu", *ranked))
    torch.library.opcheck(library.attention, ("cpu", *problem))
    if problem.seed is None:
        weighed = problem._replace(value=problem.key.detach(), saved_keys=None)
        torch.library.opcheck(library.weights, ("cpu", *weighed))
    fields = [field.detach() if isinstance(field, torch.Tensor) else field for field in problem]
    output, lse, _, statistics = library.attention("cpu", *fields)
    grads = torch.randn_like(output), torch.randn_like(lse), problem.bias is not None
    arguments = library.backward_arguments(
        Problem(*fields), Saved(output, None, statistics), *grads
    )
    torch.library.opcheck(library.attention_backward, ("cpu", *arguments))
    torch.library.opcheck(library.inference, ("cpu", *fields))


def test_opcheck_of_the_higher_derivatives():
    problem = problem_of(top_k=3, indices=some_indices(9, 4, blocks=9))
    direction = torch.randn(problem.query.numel(), requires_grad=True)
    flags = [True, False, False, False, False], [True, True]
    torch.library.opcheck(higher_order.operator, ("cpu", "f", direction, *flags, *problem))


LAYOUTS = {
    "transposed": lambda x: x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "strided-features": lambda x: x.mT.contiguous().mT,
    "expanded": lambda x: x[:1].expand(x.shape),
    "sliced": lambda x: x[:, :, ::2],
}


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [*zip(LAYOUTS, DTYPES[::-1], strict=True), ("transposed", torch.bfloat16)],
    ids=str,
)
def test_fake_results_are_laid_out_as_the_real_ones(target, layout, dtype):
    target.require(dtype=dtype)

    def results(query, key, value, bias):
        given = {"query": query, "key": key, "value": value, "bias": bias}
        problem, backend = _verify._describe(given), target.backend
        forward = library.attention(backend, *problem)
        arguments = problem, library.saved_of(forward), forward[0], None, True
        return [
            (
                x.shape,
                x.dtype,
                [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1],
            )
            for x in (
                *forward,
                *library.attention_backward(backend, *library.backward_arguments(*arguments)),
                *library.weights(backend, *problem._replace(value=key)),
                library.inference(backend, *problem),
            )
        ]

    inputs = operands(3, 5, batch=2, key_heads=1, value_size=8, dtype=dtype)
    inputs = target.place(tuple(map(LAYOUTS[layout], inputs)))
    inputs += (target.place(torch.randn(inputs[1].shape[2], dtype=torch.float16)),)
    with FakeTensorMode() as mode:
        fake = results(*map(mode.from_tensor, inputs))
    assert fake == results(*inputs)


@pytest.mark.parametrize("top_k", [None, 3])
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_gradcheck(top_k, dropout_p):
    inputs = operands(5, 6, key_heads=1, size=3, dtype=torch.float64)
    inputs = leaves(*inputs, torch.randn(5, 6).double(), torch.randn(2).double())

    def function(query, key, value, bias, sinks):
        torch.manual_seed(0)
        options = {"bias": bias, "sinks": sinks, "top_k": top_k, "softcap": 2.0}
        return (
            *attention(query, key, value, **options, dropout_p=dropout_p, return_lse=True),
            fasterattn.attention_weights(query, key, **options),
        )

    assert torch.autograd.gradcheck(function, inputs, check_batched_grad=dropout_p == 0)


@pytest.mark.parametrize("top_k", [None, 4])
def test_inductor_with_dynamic_shapes(top_k, kernel_calls):
    def function(query, key, value):
        bias = query[..., :1] * key[..., :1].mT
        return attention(query * 2, key, value, bias=bias, causal=True, top_k=top_k, scale=0.3)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for length, batch in ((9, 2), (70, 5), (4, 7)):
        inputs = transposed(length, batch)
        with torch.compiler.set_stance("default" if length == 9 else "fail_on_recompile"):
            ours = with_grads(compiled, *inputs)
        assert [name for name, _ in kernel_calls[-2:]] == ["forward", "backward"]
        assert_close(ours, with_grads(function, *inputs), check_stride=True, rtol=1e-5, atol=1e-4)
        kernel_calls.clear()


def test_inductor_chooses_keys_at_every_length(kernel_calls):
    def function(query, key, value):
        return attention(query, key, value, indices=top_k_indices(query * 2, key, 5, causal=True))

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for length, batch in ((9, 2), (70, 5), (4, 7)):
        inputs = transposed(length, batch)
        with torch.compiler.set_stance("default" if length == 9 else "fail_on_recompile"):
            ours = with_grads(compiled, *inputs)
        assert [name for name, _ in kernel_calls[-3:]] == ["top_k_indices", "forward", "backward"]
        assert_close(ours, with_grads(function, *inputs), check_stride=True)
        kernel_calls.clear()


SPARSE = fasterattn.SparseMask.longformer(9, 2)
LISTED = some_indices(9, 3, blocks=5)
TRACED = {
    "dropout": lambda q, k, v: attention(q, k, v, dropout_p=0.4),
    "lse-and-sinks": lambda q, k, v: sum(
        x.sum() for x in attention(q, k, v, sinks=v[0, :, 0, 0], softcap=2.0, return_lse=True)
    ),
    "rank-2": lambda q, k, v: attention(q[0, 0], k[0, 0], v[0, 0], window=(2, None)),
    "rank-5": lambda q, k, v: attention(q[:, None], k, v, mask=k[:, :1, None, :, 0] > -1),
    "grouped": lambda q, k, v: attention(q, k[:, :1], v[:, :1]),
    "sparse": lambda q, k, v: attention(q, k, v, mask=SPARSE),
    "weights": lambda q, k, v: fasterattn.attention_weights(q, k, causal=True, top_k=3) @ v,
    "weight-rows": lambda q, k, v: fasterattn.attention_weights(q, k, rows=slice(2, 4)) @ v,
    "indices": lambda q, k, v: attention(q, k, v, indices=LISTED, index_block_size=2, top_k=3),
    "listed-weights": lambda q, k, v: fasterattn.attention_weights(q, k, indices=LISTED) @ v,
    "chosen": lambda q, k, v: attention(q, k, v, indices=top_k_indices(q, k, 3, causal=True)),
    "chosen-on-the-reference": lambda q, k, v: attention(
        q, k, v, indices=top_k_indices(q, k, 3, backend="reference"), backend="reference"
    ),
    "packed": lambda q, k, v: fasterattn.varlen_attention(
        *(x[0].transpose(0, 1) for x in (q, k, v)), offsets(4, 5), offsets(6, 3), causal=True
    ),
    "reference": lambda q, k, v: attention(q, k, v, causal=True, top_k=3, backend="reference"),
}


@pytest.mark.parametrize("name", TRACED)
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_graph(name, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(TRACED[name], fullgraph=True, dynamic=dynamic, backend="aot_eager")
    inputs = transposed(9)
    assert_close(with_grads(compiled, *inputs), with_grads(TRACED[name], *inputs))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_autocast(backend):
    query, key, value = operands()
    bias = torch.randn(70, 70)
    with torch.autocast("cpu", torch.bfloat16):
        output = attention(query, key.half(), value, bias=bias, backend=backend)
        wide = attention(query.double(), key.double(), value.double(), backend=backend)
    narrow = [x.bfloat16() for x in (query, key.half(), value)]
    assert torch.equal(output, attention(*narrow, bias=bias, backend=backend))
    assert wide.dtype is torch.float64


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(reentrant):
    def function(*inputs):
        return attention(*inputs, dropout_p=0.5, top_k=20)

    inputs = leaves(*operands())
    torch.manual_seed(1)
    checkpoint(function, *inputs, use_reentrant=reentrant).square().sum().backward()
    assert_close([x.grad for x in inputs], with_grads(function, *inputs)[1:], rtol=0, atol=0)


@pytest.mark.parametrize(
    "in_dims",
    [(0, 0, 0, 0), (0, None, None, None), (None, 1, 2, None), (None, None, None, 0)],
    ids=str,
)
@pytest.mark.parametrize("bias_batch", [1, 2])
@pytest.mark.parametrize("argnums", [(0, 1, 2), (0, 3)])
def test_vmap_of_values_and_gradients(in_dims, bias_batch, argnums, kernel_calls):
    def loss(backend, query, key, value, bias):
        options = {"bias": bias, "causal": True, "top_k": 4, "backend": backend}
        weights = fasterattn.attention_weights(query, key, **options)
        return attention(query, key, value, **options).square().sum() + weights.square().sum()

    shapes = [(2, 3, 9, 8)] * 3 + [(bias_batch, 1, 9, 9)]
    inputs = [
        torch.randn(shape).double()
        if dim is None
        else torch.randn(4, *shape).double().movedim(0, dim)
        for shape, dim in zip(shapes, in_dims, strict=True)
    ]
    function = torch.func.grad_and_value(loss, tuple(n + 1 for n in argnums))
    mapped = torch.vmap(function, (None, *in_dims))
    assert_close(mapped("cpu", *inputs), mapped("reference", *inputs))
    assert {name for name, _ in kernel_calls} == {"forward", "backward", "weights"}


@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 1)], ids=str)
@pytest.mark.parametrize("list_batch", [1, 2])
def test_vmap_over_lists_of_keys(in_dims, list_batch, kernel_calls):
    def loss(backend, x, indices):
        chosen = top_k_indices(x, x.cos(), 2, indices=indices, backend=backend)
        weights = fasterattn.attention_weights(x, x, indices=indices, backend=backend)
        output = attention(x, x, x, indices=chosen, backend=backend)
        return output.square().sum() + weights.square().sum(), chosen

    samples = torch.randn(4, 2, 3, 9, 8).double(), some_indices(4, list_batch, 1, 9, 4, blocks=9)
    inputs = [x[0] if d is None else x.movedim(0, d) for x, d in zip(samples, in_dims, strict=True)]
    mapped = torch.vmap(torch.func.grad(loss, 1, has_aux=True), (None, *in_dims))
    assert_close(mapped("cpu", *inputs), mapped("reference", *inputs))
    assert {name for name, _ in kernel_calls} == {"forward", "backward", "weights", "top_k_indices"}


def test_vmap_randomness():
    query, key, value = operands(9)

    def mapped(randomness):
        function = torch.vmap(
            lambda q: attention(q, key, value, dropout_p=0.5), randomness=randomness
        )
        return function(query.expand(2, *query.shape))

    assert torch.equal(*mapped("same"))
    assert not torch.equal(*mapped("different"))


def test_jacobians():
    query, key, value = operands(3, size=2)

    def function(backend):
        return lambda x: attention(x, key, value, sinks=x[0, :, 0, 0], backend=backend)

    expected = torch.func.jacrev(function("reference"))(query)
    assert_close(torch.func.jacrev(function("cpu"))(query), expected)
    assert_close(
        torch.autograd.functional.jacobian(function("cpu"), query, vectorize=True), expected
    )


@pytest.mark.parametrize("backend", [None, "reference"])
def test_meta_tensors(backend):
    inputs = leaves(*(x.to("meta") for x in operands(5, 7, value_size=3)))
    output, lse = attention(*inputs, dropout_p=0.1, return_lse=True, backend=backend)
    assert (output.shape, lse.shape, output.device.type) == ((1, 2, 5, 3), (1, 2, 5), "meta")
    assert [g.shape for g in torch.autograd.grad(output.sum(), inputs)] == [x.shape for x in inputs]
    chosen = top_k_indices(*inputs[:2], 4, backend=backend)
    assert (chosen.shape, chosen.dtype) == ((1, 2, 5, 4), torch.int32)
    assert attention(*inputs, indices=chosen, backend=backend).shape == output.shape


@pytest.mark.parametrize("name", ["query", "key", "value", "bias", "output_grad"])
def test_lazily_negated_views(name):
    query, key, value = operands(9)
    given = {"query": query, "key": key, "value": value, "bias": torch.randn(9, 9)}
    given["output_grad"] = torch.randn_like(query)

    def results(output_grad, **given):
        output = attention(**given | {"query": (query := leaves(given["query"])[0])})
        return attention(**given), torch.autograd.grad(output, query, output_grad)

    negated = torch._neg_view(given[name])
    assert_close(results(**given | {name: negated}), results(**given | {name: -given[name]}))


def test_zero_tensors():
    query, key, value = operands(9)
    zeros = torch._efficientzerotensor(query.shape)
    assert_close(attention(zeros, key, value), attention(query * 0, key, value))


def test_a_wrapper_subclass_is_dispatched():
    query, key, value = operands(9)
    output = attention(TwoTensor(query, 2 * query), key, value)
    assert_close([output.a, output.b], [attention(q, key, value) for q in (query, 2 * query)])


def test_a_dispatch_mode_sees_the_operator():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    inputs = operands(9)
    with Watch():
        attention(*inputs)
    assert library.attention in seen


class Causal(torch.nn.Module):
    def forward(self, query, key, value):
        return attention(query, key, value, causal=True)


class Chosen(torch.nn.Module):
    def forward(self, query, key, value):
        return attention(query, key, value, indices=top_k_indices(query, key, 3))


TRACERS = {
    "make_fx": lambda module, inputs: make_fx(module)(*inputs),
    "make_fx-fake": lambda module, inputs: make_fx(module, tracing_mode="fake")(*inputs),
    "make_fx-pre-dispatch": lambda module, inputs: make_fx(module, pre_dispatch=True)(*inputs),
    "jit": lambda module, inputs: torch.jit.trace(module, inputs),
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
    "functionalize": lambda module, inputs: torch.func.functionalize(module),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("module", [Causal(), Chosen()], ids=["causal", "chosen"])
def test_a_trace_records_the_call_and_not_its_result(tracer, module):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced = TRACERS[tracer](module, operands(9))
    others = operands(9)
    assert torch.equal(traced(*others), module(*others))


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_keeps_the_operator_that_can_be_trained(strict):
    program = torch.export.export(Causal(), operands(9), strict=strict)
    assert library.attention in [node.target for node in program.graph.nodes]


def test_the_inference_operator_gives_way_to_gradients_and_vmap():
    def inference(query, key, value):
        return library.inference("cpu", *problem_of()._replace(query=query, key=key, value=value))

    inputs = transposed(9)
    assert_close(with_grads(inference, *inputs), with_grads(attention, *inputs))
    fields, stacked = problem_of()[3:], torch.stack(inputs)
    mapped = torch.vmap(lambda query: library.inference("cpu", query, *inputs[1:], *fields))
    assert_close(mapped(stacked), attention(stacked, *inputs[1:]))


def test_inference_mode_and_a_default_device():
    inputs = operands(9)
    expected = attention(*inputs, top_k=3)
    with torch.inference_mode():
        assert torch.equal(attention(*inputs, top_k=3, return_lse=True)[0], expected)
    with torch.device("meta"):
        assert torch.equal(attention(*inputs, top_k=3), expected)


@pytest.mark.parametrize("shape", [(9, 8), (2, 9, 8), (1, 2, 9, 8)], ids=str)
def test_changing_an_input_in_place_before_backward_is_an_error(shape):
    query, key = torch.randn(shape, requires_grad=True), torch.randn(shape)
    output = attention(query, key, key)
    key.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_the_kernels_call_nothing_of_torchs_attention():
    inputs = leaves(*operands())
    with torch.profiler.profile() as profile:
        attention(*inputs, top_k=5).sum().backward()
    names = " ".join(event.name for event in profile.events())
    assert "FasterAttentionBackward" in names
    assert not any(word in names for word in ("scaled_dot", "softmax", "mm", "topk"))


def test_opcheck_in_half_precision():
    query, key, value = leaves(*(x.bfloat16() for x in transposed(9)))
    problem = _verify._describe({"query": query, "key": key, "value": value})
    torch.library.opcheck(library.attention, ("cpu", *problem))


def test_transforms_inside_a_compiled_function():
    query, key, value = operands(9)

    def loss(x):
        return attention(x, key, value).square().sum()

    def compiled(function):
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    assert_close(compiled(torch.func.grad(loss))(query), torch.func.grad(loss)(query))


def test_learned_slopes_are_refused_under_vmap():
    inputs = operands(9)
    mapped = torch.vmap(lambda slopes: attention(*inputs, alibi_slopes=slopes))
    with pytest.raises(ValueError, match="alibi_slopes requires a gradient"):
        mapped(torch.rand(3, 2, requires_grad=True))
    with pytest.raises(ValueError, match="alibi_slopes requires a gradient"):
        torch.func.grad(lambda slopes: mapped(slopes).sum())(torch.rand(3, 2))


def test_vmap_over_nothing():
    inputs = operands(9)
    mapped = torch.vmap(lambda sinks: attention(*inputs, sinks=sinks))
    assert mapped(torch.zeros(0, 2)).shape == (0, 1, 2, 9, 16)
