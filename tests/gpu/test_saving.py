"""What the Triton backend keeps for its backward pass, and what that pass accepts."""

import functools

import pytest
import torch
from support.inputs import operands
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fasterattn
from fasterattn._operators import library
from fasterattn.testing import _verify


def leaves(target):
    return [x.requires_grad_() for x in target.place(operands(20, heads=1, dtype=torch.bfloat16))]


def test_a_16_bit_output_is_saved_with_a_16_bit_residual(target):
    inputs, saved = leaves(target), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        output = fasterattn.attention(*inputs, backend="triton")
    given = {x.data_ptr() for x in (*inputs, output)}
    [residual] = [x for x in saved if x.shape == output.shape and x.data_ptr() not in given]
    assert residual.dtype is torch.bfloat16
    assert 0 < residual.abs().max() <= output.abs().max() / 256


def selectively_checkpointed(function):
    contexts = functools.partial(create_selective_checkpoint_contexts, [])
    return functools.partial(checkpoint, function, use_reentrant=False, context_fn=contexts)


WRAPPERS = {
    "eager": lambda function: function,
    "compiled": functools.partial(torch.compile, fullgraph=True, backend="aot_eager"),
    "checkpointed": selectively_checkpointed,
}


@pytest.mark.parametrize(
    ("wrapper", "return_lse"), [*((x, False) for x in WRAPPERS), ("eager", True)]
)
def test_a_16_bit_output_may_be_changed_in_place(target, wrapper, return_lse):
    inputs = leaves(target)

    def gradients(double):
        def loss(*inputs):
            results = fasterattn.attention(*inputs, return_lse=return_lse, backend="triton")
            return double(results[0] if return_lse else results).square().sum()

        return torch.autograd.grad(WRAPPERS[wrapper](loss)(*inputs), inputs)

    expected = gradients(lambda output: output * 2)
    torch.testing.assert_close(gradients(lambda output: output.mul_(2)), expected, rtol=0, atol=0)


def test_a_backward_graph_with_no_residual_is_refused(target):
    inputs = leaves(target)
    given = dict(zip(("query", "key", "value"), (x.detach() for x in inputs), strict=True))
    fields = _verify._describe(given)[:23]
    output, _, third, statistics = library.attention("triton", *fields)
    with pytest.raises(ValueError, match="residual is missing"):
        library.attention_backward("triton", third, statistics, output, None, False, *fields)


def test_compiled_inference_saves_nothing(target, launches):
    inputs = leaves(target)
    torch.compiler.reset()
    compiled = torch.compile(fasterattn.attention, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        compiled(*inputs, backend="triton")
    [(_, _, plan)] = launches
    assert plan.call.statistics is None


def test_the_gradient_of_a_sum_is_read_by_the_vector(target, monkeypatch):
    from fasterattn.kernels import attention

    strides, new_upstream = [], attention.new_upstream

    def spy(plan, output_grad, lse_grad):
        strides.append(output_grad.strides[2:])
        return new_upstream(plan, output_grad, lse_grad)

    monkeypatch.setattr(attention, "new_upstream", spy)
    inputs = target.place(operands(20, heads=1))
    target.check(*inputs, output_grad=inputs[0].new_ones(()).expand(1, 1, 20, 16))
    assert strides == [(0, 1)]
