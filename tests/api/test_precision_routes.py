"""Every route rounds in inference, and none does where gradients will be wanted."""

import io

import pytest
import torch
from support.inputs import operands
from torch.utils.checkpoint import checkpoint

import fasterattn
from fasterattn._core.extension import extension

pytestmark = pytest.mark.skipif(
    extension.instruction_set() == "portable", reason="this processor stays exact"
)


class Attend(torch.nn.Module):
    def __init__(self, precision="low", **options):
        super().__init__()
        self.options = {"precision": precision, **options}

    def forward(self, query, key, value):
        return fasterattn.attention(query, key, value, **self.options)


def stored(module, inputs):
    torch.export.save(torch.export.export(module, inputs), file := io.BytesIO())
    return torch.export.load(file).module()


ROUTES = {
    "short-cut": lambda module, _: module,
    "general": lambda *_: Attend(window=(None, None)),
    "compiled": lambda module, _: torch.compile(module, backend="aot_eager", fullgraph=True),
    "exported": stored,
    "traced": torch.jit.trace,
    "fx": lambda module, _: torch.fx.symbolic_trace(module),
    "reentrant": lambda module, _: lambda *x: checkpoint(module, *x, use_reentrant=True),
    "checkpoint": lambda module, _: lambda *x: checkpoint(module, *x, use_reentrant=False),
}


def with_gradients(function, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    output = function(*leaves)
    output.square().sum().backward()
    return output, *(x.grad for x in leaves)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("route", ROUTES)
def test_one_function_rounds_in_inference_and_trains_exactly(route):
    inputs = operands(200)
    rounded, exact = Attend()(*inputs), with_gradients(Attend("highest"), inputs)
    assert not torch.equal(rounded, exact[0])
    function = ROUTES[route](Attend(), inputs)
    torch.testing.assert_close(with_gradients(function, inputs), exact, rtol=0, atol=0)
    if route != "reentrant":
        with torch.inference_mode():
            assert torch.equal(function(*inputs), rounded)


def test_forward_mode_is_exact():
    inputs = operands(200)
    results = [torch.func.jvp(Attend(each), inputs, inputs) for each in ("low", "highest")]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_weights_and_the_output_that_they_make_are_exact():
    tokens, module = torch.randn(200, 1, 32), fasterattn.nn.MultiheadAttention(32, 2)
    with torch.no_grad():
        exact = module(tokens, tokens, tokens)
        module.precision = "low"
        torch.testing.assert_close(module(tokens, tokens, tokens), exact, rtol=0, atol=0)
        assert not torch.allclose(module(tokens, tokens, tokens, need_weights=False)[0], exact[0])


@pytest.mark.parametrize("given", ["medium", "HIGH", "", None, 8, torch.int8, b"low"], ids=repr)
def test_another_value_is_refused_with_the_choices(given):
    error = ValueError if isinstance(given, str) else TypeError
    with pytest.raises(error, match='precision must be "highest", "high" or "low"'):
        Attend(given)(*operands(4))
