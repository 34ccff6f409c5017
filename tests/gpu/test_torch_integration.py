"""The Triton backend under torch.compile, vmap and opcheck."""

import importlib

import pytest
import torch
from support.inputs import dtype_name, offsets
from torch.utils._python_dispatch import TorchDispatchMode

import fasterattn
from fasterattn._operators import library
from fasterattn.testing import _verify

assert_close = torch.testing.assert_close
LENGTH = 9


@pytest.fixture
def ran(target, monkeypatch):
    """The name of each function of the Triton backend that is called during the test."""
    names, backend = [], importlib.import_module("fasterattn.backends.triton")

    def spy_on(name, function):
        def spy(*arguments):
            names.append(name)
            return function(*arguments)

        monkeypatch.setattr(backend, name, spy)

    for name in ("forward", "backward", "weights", "top_k_indices"):
        spy_on(name, getattr(backend, name))
    return names


def projected(target, length=LENGTH, dtype=torch.float32):
    """Query, key and value, transposed as a model's are. Two query heads share the others."""
    shapes = [(1, length, heads, 16) for heads in (2, 1, 1)]
    return [torch.randn(shape).to(target.device, dtype).transpose(1, 2) for shape in shapes]


def with_grads(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = function(*leaves)
    return output, *torch.autograd.grad(output, leaves, output.detach())


def compiled(function, compiler, **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=compiler, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_inference_and_training(target, ran, compiler, dtype):
    def function(*inputs):
        return fasterattn.attention(*inputs, causal=True, backend="triton")

    inputs, graph = projected(target, dtype=dtype), compiled(function, compiler)
    with torch.no_grad():
        output = graph(*inputs)
    trained = with_grads(graph, inputs)
    assert ran == ["forward", "forward", "backward"]
    assert_close(output, function(*inputs), check_stride=True)
    assert_close(trained, with_grads(function, inputs), check_stride=True)
    given = dict(zip(("query", "key", "value"), inputs, strict=True))
    rows = torch.arange(LENGTH, device=target.device)
    assert _verify.check_rows({"output": output}, rows, **given, causal=True)[0].passes


def test_one_graph_serves_every_length(target, ran):
    def function(query, key, value, backend="triton"):
        options = {"bias": query[..., :1] * key[..., :1].mT, "top_k": 4, "backend": backend}
        output, lse = fasterattn.attention(query, key, value, **options, return_lse=True)
        return output + lse[..., None]

    graph = compiled(function, "aot_eager", dynamic=True)
    for length, stance in ((LENGTH, "default"), (20, "fail_on_recompile")):
        inputs = projected(target, length)
        with torch.compiler.set_stance(stance):
            ours = with_grads(graph, inputs)
        expected = with_grads(lambda *x: function(*x, "reference"), inputs)
        assert_close(ours, expected, rtol=1e-5, atol=1e-4)
    assert ran == ["forward", "backward"] * 2


def test_compiled_weights_packing_and_dropout(target, ran):
    starts = target.place(offsets(4, 5))

    def function(query, key, value, backend="triton"):
        packed = [x[0].transpose(0, 1) for x in (query, key, value)]
        output = fasterattn.varlen_attention(
            *packed, starts, starts, dropout_p=0.3, backend=backend
        )
        return fasterattn.attention_weights(query, key, backend=backend) @ output.transpose(0, 1)

    inputs = projected(target)
    torch.manual_seed(1)
    ours = with_grads(compiled(function, "aot_eager"), inputs)
    assert ran == ["forward", "weights", "backward"]
    torch.manual_seed(1)
    assert_close(ours, with_grads(lambda *x: function(*x, "reference"), inputs))


def test_compiled_choosing_and_attending(target, ran):
    def function(query, key, value, backend="triton"):
        chosen = fasterattn.top_k_indices(query, key, 3, causal=True, backend=backend)
        return fasterattn.attention(query, key, value, indices=chosen, backend=backend)

    inputs = projected(target)
    ours = with_grads(compiled(function, "aot_eager"), inputs)
    assert ran == ["top_k_indices", "forward", "backward"]
    expected = with_grads(lambda *x: function(*x, "reference"), inputs)
    assert_close(ours, expected, rtol=1e-5, atol=1e-4)


# The first two fold the mapped axis into the batch. A bias's gradient takes a call for each sample.
@pytest.mark.parametrize(
    ("in_dims", "argnums", "backward_calls"),
    [
        ((0, 0, 0, 0), (0, 1, 2), 1),
        ((None, 1, 2, None), (0, 1, 2), 1),
        ((0, None, None, 0), (0, 3), 2),
    ],
    ids=str,
)
def test_vmap_of_values_and_gradients(target, ran, in_dims, argnums, backward_calls):
    def mapped(backend):
        def loss(query, key, value, bias):
            options = {"bias": bias, "causal": True, "backend": backend}
            output = fasterattn.attention(query, key, value, **options)
            weights = fasterattn.attention_weights(query, key, **options)
            return output.square().sum() + weights.square().sum(), (output, weights)

        return torch.vmap(torch.func.grad(loss, argnums, has_aux=True), in_dims)(*inputs)

    samples = [*projected(target), torch.randn(LENGTH, LENGTH, device=target.device)]
    inputs = [
        x if dim is None else torch.stack([x, torch.randn_like(x)], dim)
        for x, dim in zip(samples, in_dims, strict=True)
    ]
    assert_close(mapped("triton"), mapped("reference"), rtol=1e-5, atol=1e-4)
    # torch.func.grad keeps its backward pass differentiable, so the weights are computed again.
    assert ran == ["forward", "weights", "weights"] + ["backward"] * backward_calls


def test_vmap_in_16_bits_gives_each_samples_own_results(target, ran):
    def function(query):
        return fasterattn.attention(query, key, value, backend="triton")

    query, key, value = projected(target, dtype=torch.bfloat16)
    queries = torch.stack([query, -query])
    ours = with_grads(torch.vmap(function), [queries])
    assert ran == ["forward", "backward"]
    assert_close(ours, with_grads(lambda x: torch.stack([*map(function, x)]), [queries]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
def test_opcheck(target, ran, dtype):
    leaves = [x.requires_grad_() for x in projected(target, dtype=dtype)]
    bias = torch.randn(LENGTH, LENGTH, device=target.device, requires_grad=True)
    given = dict(zip(("query", "key", "value"), leaves, strict=True))
    problem = _verify._describe(given | {"bias": bias, "causal": True})
    torch.library.opcheck(library.attention, ("triton", *problem))
    assert set(ran) == {"forward", "backward"}

    ran.clear()
    torch.library.opcheck(
        library.weights, ("triton", *problem._replace(value=problem.key.detach()))
    )
    assert set(ran) == {"weights"}

    # What forward leaves for backward is the backend's own affair, so a real call supplies it.
    arguments = backward_arguments(library.attention("triton", *problem)[0])
    ran.clear()
    torch.library.opcheck(library.attention_backward, arguments)
    assert set(ran) == {"backward"}


def backward_arguments(output):
    """Those that the backward operator gets when autograd differentiates `output`."""
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is library.attention_backward:
                seen.append(args)
            return func(*args, **kwargs or {})

    with Watch():
        output.backward(torch.randn_like(output))
    [arguments] = seen
    return tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in arguments)
