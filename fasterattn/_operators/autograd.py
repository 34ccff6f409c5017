"""The operators' derivatives."""

from typing import Any

import torch
from torch import Tensor

from fasterattn import backends
from fasterattn._core.checks import LEARNED_SLOPES
from fasterattn._core.eager import is_plain
from fasterattn._core.problem import Problem, Role, Saved, fields_with, score_dtype
from fasterattn._core.torch_internals import SingleLevelFunction
from fasterattn._operators import library, saving
from fasterattn._operators.differentiable import (
    differentiable,
    first_order_only,
    refuse_second_order,
    without_derivative,
)
from fasterattn.backends.reference import per_query_head, without_autocast

OPERANDS = 3  # query, key and value are a problem's first fields
_DIFFERENTIABLE = [Problem._fields.index(name) for name in fields_with(Role.DIFFERENTIABLE)][::-1]
# Among an operator's arguments.
_BIAS, _SINKS, _ALIBI_SLOPES = (
    1 + Problem._fields.index(name) for name in ("bias", "sinks", "alibi_slopes")
)


def last_learned(problem: Any) -> int | None:
    """The place of the last field of a `Problem` that needs a gradient, if any does."""
    if torch.is_grad_enabled():
        for place in _DIFFERENTIABLE:
            if (field := problem[place]) is not None and field.requires_grad:
                return place
    return None


def of_operands(backend: str, problem: Problem) -> tuple[Tensor]:
    """The output, for plain tensors of which only operands are learned."""
    return (_apply(problem[0], problem[1], problem[2], backend, problem),)


class FasterAttention(SingleLevelFunction):
    """The usual training call, at half the operator's overhead: three gradients and one result."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _, _, _, ctx.backend, problem = arguments  # autograd is shown the three operands
        output, saved = backends.kernels(ctx.backend).forward(problem, True)
        assert saved is not None
        saving.save(ctx, problem, saved)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        problem, saved = saving.restore(ctx)
        given = problem, saved, output_grad, None, False
        if torch.is_grad_enabled() or not is_plain((output_grad, *saved, *problem)):
            return *_call_backward(ctx.backend, *library.backward_arguments(*given))[:3], None, None
        return *backends.kernels(ctx.backend).backward(*given)[:3], None, None


def _save(ctx: Any, inputs: tuple[Any, ...], saved: Saved) -> None:
    # The argument checks miss this under vmap, whose tensors never say that they need a gradient.
    if ctx.needs_input_grad[_ALIBI_SLOPES]:
        raise ValueError(LEARNED_SLOPES)
    ctx.backend = inputs[0]
    saving.save(ctx, Problem(*inputs[1:]), saved)
    ctx.set_materialize_grads(False)


def _save_attention(ctx: Any, inputs: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
    _save(ctx, inputs, library.saved_of(results))
    ctx.mark_non_differentiable(*results[2:])


def _save_weights(ctx: Any, inputs: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
    _save(ctx, inputs, Saved(results[0], None, results[1]))
    ctx.mark_non_differentiable(results[1])


def _call_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return (_backward.directly if is_plain(arguments) else _backward.operator)(*arguments)


def _input_grads(**grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return None, *(grads.get(name) for name in Problem._fields)


def _sink_grads(problem: Problem, statistics: Tensor, row_grad: Tensor) -> Tensor:
    """[B, H, L]. `row_grad` is the gradient of the log of each row's denominator."""
    assert problem.sinks is not None
    row_max, row_sum = statistics[:, :, 0], statistics[:, :, 1]
    share = (problem.sinks[:, None] - row_max).exp() / row_sum
    return first_order_only((share * row_grad).masked_fill(row_sum == 0, 0))


def _attention_grads(
    ctx: Any, output_grad: Tensor | None, lse_grad: Tensor | None, *_: Tensor | None
) -> tuple[Tensor | None, ...]:
    problem, saved = saving.restore(ctx)
    statistics = saved.statistics
    if output_grad is None:
        output_grad = torch.zeros_like(saved.output, dtype=problem.query.dtype)
    bias = problem.bias if ctx.needs_input_grad[_BIAS] else None
    shifts_rows = bias is not None and bias.shape[3] == 1
    from_kernel = bias is not None and not shifts_rows
    query, key, value, bias_grad = _call_backward(
        ctx.backend, *library.backward_arguments(problem, saved, output_grad, lse_grad, from_kernel)
    )
    grads = {"query": query, "key": key, "value": value, "bias": bias_grad if from_kernel else None}
    if not shifts_rows and not ctx.needs_input_grad[_SINKS]:
        return _input_grads(**grads)

    # The gradients of a row's logits add up to that of its lse; the keys have what the sink leaves.
    keys_grad = lse_grad = torch.zeros_like(statistics[:, :, 0]) if lse_grad is None else lse_grad
    if problem.sinks is not None:
        row_grad = lse_grad - (output_grad.to(statistics.dtype) * saved.unrounded()).sum(-1)
        sink_grads = _sink_grads(problem, statistics, row_grad)
        grads["sinks"], keys_grad = sink_grads.sum((0, 2)), lse_grad - sink_grads
    if bias is not None and shifts_rows:
        row_sum = statistics[:, :, 1]
        keys_grad = torch.where(row_sum > 0, keys_grad, row_sum)  # 0 for an empty row; NaN stays
        grads["bias"] = keys_grad[..., None].sum_to_size(bias.shape).to(bias.dtype)
    return _input_grads(**grads)


def _weights_grads(ctx: Any, weights_grad: Tensor | None, _: Tensor | None) -> tuple[Any, ...]:
    """In plain torch: the weights are in memory, so there is nothing to recompute."""
    if weights_grad is None:
        return _input_grads()
    problem, (weights, _, statistics) = saving.restore(ctx)
    dtype = score_dtype(weights.dtype)
    weighted = weights.to(dtype) * weights_grad
    row_grad = -weighted.sum(-1, keepdim=True)
    scores_grad = torch.addcmul(weighted, weights, row_grad)

    grads = {}
    if problem.bias is not None and ctx.needs_input_grad[_BIAS]:
        grads["bias"] = scores_grad.sum_to_size(problem.bias.shape).to(problem.bias.dtype)
    if ctx.needs_input_grad[_SINKS]:
        grads["sinks"] = _sink_grads(problem, statistics, row_grad[..., 0]).sum((0, 2))
    query, key = problem.query.to(dtype) * problem.score_scale, per_query_head(problem.key, problem)
    with without_autocast(query):
        if problem.softcap is not None:
            scores_grad = scores_grad * (1 - torch.tanh(query @ key.mT / problem.softcap).square())
        batch, key_heads, keys, features = problem.key.shape
        group = query.shape[1] // max(key_heads, 1)
        key_grad = (scores_grad.mT @ query).reshape(batch, key_heads, group, keys, features).sum(2)
        query_grad = (scores_grad @ key) * problem.score_scale
    return _input_grads(query=query_grad.to(weights.dtype), key=key_grad.to(weights.dtype), **grads)


_apply = FasterAttention.apply
attention = differentiable(
    "FasterAttentionOperator",
    library.attention,
    library.run_attention,
    _save_attention,
    _attention_grads,
)
weights = differentiable(
    "FasterAttentionWeights", library.weights, library.run_weights, _save_weights, _weights_grads
)
_backward = differentiable(
    "FasterAttentionGrad",
    library.attention_backward,
    library.run_backward,
    lambda *_: None,
    refuse_second_order,
)
without_derivative(library.inference, lambda *inputs: library.attention(*inputs)[0])
