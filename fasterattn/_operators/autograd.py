"""The derivatives of attention: the kernels' backward pass, and `higher_order` for the others."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fasterattn import backends
from fasterattn._core.eager import is_plain
from fasterattn._core.problem import Problem, Role, Saved, fields_with
from fasterattn._operators import library, saving
from fasterattn._operators.algebra import total_of
from fasterattn._operators.differentiable import (
    Rules,
    constant,
    differentiable,
    may_be_differentiated,
    without_derivative,
)
from fasterattn._operators.higher_order import SHOWN_FIELDS, as_fields, derivative, variables_in
from fasterattn._operators.recompute import FORWARD, REVERSE, Tensors
from fasterattn._operators.sinks import changes_like, sink_grads

_OPERANDS = 3  # query, key and value are a problem's first fields
_DIFFERENTIABLE = [Problem._fields.index(name) for name in fields_with(Role.DIFFERENTIABLE)]
# Among the arguments of the backward operator.
_RESULT_GRADS, _WITH_BIAS_GRAD, _BACKWARD_FIELDS = slice(3, 5), 5, 6


def is_learned(problem: Any) -> bool:
    """Whether any field of a `Problem` needs a gradient."""
    if torch.is_grad_enabled():
        for place in _DIFFERENTIABLE:
            if (field := problem[place]) is not None and field.requires_grad:
                return True
    return False


def _save(ctx: Any, inputs: Sequence[Any], results: tuple[Tensor, ...]) -> None:
    # The argument checks miss learned slopes under vmap, whose tensors never say that they are.
    ctx.backend, ctx.learned = inputs[0], variables_in(ctx.needs_input_grad[1:], absent=False)
    kept, residual, statistics = library.saved_of(results)
    if kept is results[0]:  # only plain tensors come with no lse
        kept = (saving.watched if results[1] is None else saving.watched_or_copied)(ctx, kept)
    problem = Problem(*inputs[1:])
    if problem.top_k is not None:
        # Hooks may save floats in 16 bits, which would change the kept keys and the thresholds.
        ctx.dtype, statistics = statistics.dtype, statistics.view(torch.int32)
    saving.save(ctx, problem, kept, residual, statistics)


def _restore(ctx: Any) -> tuple[Problem, Saved]:
    problem, (kept, residual, statistics) = saving.restore(ctx)
    if problem.top_k is not None:
        statistics = statistics.contiguous().view(ctx.dtype)
    return problem, unless_changed(ctx, ctx.backend, problem, Saved(kept, residual, statistics))


def unless_changed(ctx: Any, backend: str, problem: Problem, saved: Saved) -> Saved:
    """If the caller has changed the output in place, the forward pass runs again."""
    if not saving.was_changed(ctx):
        return saved
    with torch.no_grad():
        return library.saved_of(attention(backend, *problem))


def kernel_grads(backend: str, problem: Problem, saved: Saved, *rest: Any) -> Tensors:
    """The backend's `backward`, and so with its arguments."""
    if torch.is_grad_enabled() or not is_plain(problem + saved + rest):
        return _backward(backend, *library.backward_arguments(problem, saved, *rest))
    return backends.kernels(backend).backward(problem, saved, *rest)


def _grads(
    ctx: Any, output_grad: Tensor | None, lse_grad: Tensor | None = None, *_: Any
) -> Tensors:
    problem, saved = _restore(ctx)
    statistics, (learns_bias, learns_sinks) = saved.statistics, ctx.learned[_OPERANDS:]
    if output_grad is None:
        output_grad = torch.zeros_like(saved.output, dtype=problem.query.dtype)
    bias = problem.bias if learns_bias else None
    shifts_rows = bias is not None and bias.shape[3] == 1
    from_kernel = bias is not None and not shifts_rows
    *of_operands, bias_grad = kernel_grads(
        ctx.backend, problem, saved, output_grad, lse_grad, from_kernel
    )
    bias_grad, sinks_grad = bias_grad if from_kernel else None, None
    if shifts_rows or learns_sinks:
        # The gradients of a row's logits add up to its lse's; the keys have what the sink leaves.
        keys_grad = torch.zeros_like(statistics[:, :, 0]) if lse_grad is None else lse_grad
        if problem.sinks is not None:
            by_row = _sink_grads(ctx.backend, problem, saved, output_grad, keys_grad)
            sinks_grad, keys_grad = by_row.sum((0, 2)), keys_grad - by_row
        if bias is not None and shifts_rows:
            row_sum = statistics[:, :, 1]
            keys_grad = torch.where(row_sum > 0, keys_grad, row_sum)  # 0 if empty; NaN stays
            bias_grad = keys_grad[..., None].sum_to_size(bias.shape).to(bias.dtype)
    return None, *as_fields([*of_operands, bias_grad, sinks_grad])


def _sink_grads(
    backend: str, problem: Problem, saved: Saved, output_grad: Tensor, lse_grad: Tensor
) -> Tensor:
    output, lse = saved.unrounded(), None
    if may_be_differentiated():  # what was saved has no derivative
        again, lse, *_ = attention(backend, *problem)
        output = changes_like(output, again)
    row_grad = lse_grad - (output_grad.to(lse_grad.dtype) * output).sum(-1)
    return sink_grads(problem, saved.statistics, row_grad, lse)


def _tangents(inputs: Sequence[Any], _: Any, tangents: Tensors) -> Tensors:
    along = variables_in(tangents[1:])
    return *derivative(inputs[0], Problem(*inputs[1:]), FORWARD, along, [True, True]), None, None


# The backward operator is differentiated as a function of the variables and of the results'
# gradients. The output and the statistics follow from those, and so get no derivative of their own.


def _save_backward(ctx: Any, inputs: Sequence[Any], _: Any) -> None:
    ctx.backend = inputs[0]
    saving.save(ctx, library.read_backward(*inputs[1:])[0], *inputs[_RESULT_GRADS])


def _backward_grads(ctx: Any, *grads: Tensor | None) -> Tensors:
    problem, result_grads = saving.restore(ctx)
    needed = ctx.needs_input_grad
    wanted = [*variables_in(needed[_BACKWARD_FIELDS:], absent=False), *needed[_RESULT_GRADS]]
    *of_variables, of_output_grad, of_lse_grad = derivative(
        ctx.backend, problem, REVERSE * 2, [*result_grads, *grads, None], wanted
    )
    return None, None, None, of_output_grad, of_lse_grad, None, *as_fields(of_variables)


def _backward_tangents(inputs: Sequence[Any], _: Any, tangents: Tensors) -> Tensors:
    backend, *arguments = inputs
    problem, saved, output_grad, lse_grad, with_bias_grad = library.read_backward(*arguments)
    along, wanted = variables_in(tangents[_BACKWARD_FIELDS:]), [True] * _OPERANDS + [with_bias_grad]
    terms = []
    if any(tangent is not None for tangent in along):
        # A Hessian is symmetric, so pushing a tangent through it is pulling it back.
        directions = [output_grad, lse_grad, *along]
        terms.append(derivative(backend, problem, REVERSE * 2, directions, wanted + [False] * 3))
    of_output_grad, of_lse_grad = tangents[_RESULT_GRADS]
    if of_output_grad is not None or of_lse_grad is not None or not terms:
        of_output_grad = torch.zeros_like(output_grad) if of_output_grad is None else of_output_grad
        linear = problem, saved, of_output_grad, of_lse_grad, with_bias_grad
        terms.append(_backward(backend, *library.backward_arguments(*linear)))
    by_result = zip(wanted, *terms, strict=False)
    return tuple(total_of(*parts) if is_wanted else None for is_wanted, *parts in by_result)


attention = differentiable(
    "FasterAttention",
    library.attention,
    library.run_attention,
    Rules(
        1 + SHOWN_FIELDS,
        _save,
        _grads,
        _tangents,
        constants=lambda _, results: results[2:],
        for_onnx=library.attention_for_onnx,
    ),
)
_backward = differentiable(
    "FasterAttentionGrad",
    library.attention_backward,
    library.run_backward,
    Rules(
        _BACKWARD_FIELDS + SHOWN_FIELDS,
        _save_backward,
        _backward_grads,
        _backward_tangents,
        constants=lambda inputs, results: () if inputs[_WITH_BIAS_GRAD] else results[3:],
    ),
)
without_derivative(library.inference, lambda *inputs: library.attention(*inputs)[0])
constant(library.top_k_indices, library.top_k_indices_for_onnx)
