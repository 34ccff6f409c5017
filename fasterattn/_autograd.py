"""Derivatives of the operators, and the route that a call takes to its kernel."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from fasterattn import _ops, backends
from fasterattn._eager import is_differentiated_by_transform, is_plain
from fasterattn._problem import Problem, score_dtype
from fasterattn.backends.reference import per_query_head

_BIAS, _SINKS = (1 + Problem._fields.index(name) for name in ("bias", "sinks"))


def attention(backend: str, problem: Problem, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    if not with_lse and not _needs_grad(problem) and is_plain(problem):
        return backends.kernels(backend).forward(problem, False)
    output, lse, _ = _call_attention(backend, *problem)
    return output, lse if with_lse else None


def weights(backend: str, problem: Problem) -> Tensor:
    if not _needs_grad(problem) and is_plain(problem):
        return backends.kernels(backend).weights(problem)[0]
    return _call_weights(backend, *problem)[0]


def _needs_grad(problem: Problem) -> bool:
    return torch.is_grad_enabled() and (
        problem.query.requires_grad
        or problem.key.requires_grad
        or problem.value.requires_grad
        or (problem.bias is not None and problem.bias.requires_grad)
        or (problem.sinks is not None and problem.sinks.requires_grad)
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    """Keeps the problem, the first result and the statistics, which are the last."""
    ctx.backend, *fields = inputs
    ctx.scalars = [None if isinstance(field, Tensor) else field for field in fields]
    tensors = [field if isinstance(field, Tensor) else None for field in fields]
    ctx.save_for_backward(output[0], output[-1], *tensors)
    ctx.mark_non_differentiable(output[-1])
    ctx.set_materialize_grads(False)


def _saved(ctx: Any) -> tuple[Problem, Tensor, Tensor]:
    result, statistics, *tensors = ctx.saved_tensors
    fields = [s if t is None else t for t, s in zip(tensors, ctx.scalars, strict=True)]
    return Problem(*fields), result, statistics


def _input_grads(**grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return None, *(grads.get(name) for name in Problem._fields)


def _sink_grads(problem: Problem, statistics: Tensor, row_grad: Tensor) -> Tensor:
    """[B, H, L]. `row_grad` is the gradient of the log of each row's denominator."""
    assert problem.sinks is not None
    largest, total = statistics[:, :, 0], statistics[:, :, 1]
    share = (problem.sinks[:, None] - largest).exp() / total
    return _first_order_only((share * row_grad).masked_fill(total == 0, 0))


def _attention_grads(
    ctx: Any, output_grad: Tensor | None, lse_grad: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    problem, output, statistics = _saved(ctx)
    if output_grad is None:
        output_grad = torch.zeros_like(output)
    bias = problem.bias if ctx.needs_input_grad[_BIAS] else None
    shifts_rows = bias is not None and bias.shape[3] == 1
    from_kernel = bias is not None and not shifts_rows
    query, key, value, bias_grad = _call_backward(
        ctx.backend, output, statistics, output_grad, lse_grad, from_kernel, *problem
    )
    grads = {"query": query, "key": key, "value": value, "bias": bias_grad if from_kernel else None}
    if not shifts_rows and not ctx.needs_input_grad[_SINKS]:
        return _input_grads(**grads)

    # The gradients of a row's logits add up to that of its lse; the keys have what the sink leaves.
    keys_grad = lse_grad = torch.zeros_like(statistics[:, :, 0]) if lse_grad is None else lse_grad
    if problem.sinks is not None:
        row_grad = lse_grad - (output_grad.to(statistics.dtype) * output).sum(-1)
        sink_grads = _sink_grads(problem, statistics, row_grad)
        grads["sinks"], keys_grad = sink_grads.sum((0, 2)), lse_grad - sink_grads
    if bias is not None and shifts_rows:
        keys_grad = keys_grad.masked_fill(statistics[:, :, 1] == 0, 0)
        grads["bias"] = keys_grad[..., None].sum_to_size(bias.shape).to(bias.dtype)
    return _input_grads(**grads)


def _weights_grads(ctx: Any, weights_grad: Tensor | None, _: Tensor | None) -> tuple[Any, ...]:
    """In plain torch: the weights are in memory, so there is nothing to recompute."""
    if weights_grad is None:
        return _input_grads()
    problem, weights, statistics = _saved(ctx)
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
    if problem.softcap is not None:
        scores_grad = scores_grad * (1 - torch.tanh(query @ key.mT / problem.softcap).square())
    batch, key_heads, keys, features = problem.key.shape
    group = query.shape[1] // max(key_heads, 1)
    key_grad = (scores_grad.mT @ query).reshape(batch, key_heads, group, keys, features).sum(2)
    query_grad = (scores_grad @ key) * problem.score_scale
    return _input_grads(query=query_grad.to(weights.dtype), key=key_grad.to(weights.dtype), **grads)


def _refuse(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(
            f'fasterattn\'s kernels do not compute {what}; pass backend="reference" for them'
        )

    return refuse


_refuse_forward_mode = _refuse("forward-mode derivatives")
_refuse_second_order = _refuse("second derivatives")


def _save_nothing(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    return None


def _function(name: str, generate_vmap_rule: bool, **methods: Callable[..., Any]) -> Any:
    members = {key: staticmethod(method) for key, method in methods.items()}
    return type(
        name, (torch.autograd.Function,), {**members, "generate_vmap_rule": generate_vmap_rule}
    )


def _differentiable(
    name: str,
    op: Any,
    kernel: Callable[..., Any],
    save: Callable[..., None],
    grads: Callable[..., Any],
) -> Callable[..., Any]:
    """Gives `op` its derivative, and returns a function that calls it by the right route."""
    torch.library.register_autograd(op, grads, setup_context=save)

    def run_and_save(ctx: Any, *inputs: Any) -> Any:
        output = kernel(*inputs)
        save(ctx, inputs, output)
        return output

    direct = _function(name, False, forward=run_and_save, backward=grads)
    # torch.func cannot see through an operator's registered derivative, and forward mode would
    # silently take it for zero.
    transformed = _function(
        name,
        True,
        forward=lambda *inputs: op(*inputs),
        setup_context=save,
        backward=grads,
        jvp=_refuse_forward_mode,
    )

    def call(*inputs: Any) -> Any:
        if is_plain(inputs):
            return direct.apply(*inputs) if torch.is_grad_enabled() else kernel(*inputs)
        if not torch.compiler.is_compiling() and is_differentiated_by_transform():
            return transformed.apply(*inputs)
        return op(*inputs)

    return call


_call_attention = _differentiable(
    "FasterAttention", _ops.attention, _ops.run_attention, _save, _attention_grads
)
_call_weights = _differentiable(
    "FasterAttentionWeights", _ops.weights, _ops.run_weights, _save, _weights_grads
)
_call_backward = _differentiable(
    "FasterAttentionGrad",
    _ops.attention_backward,
    _ops.run_backward,
    _save_nothing,
    _refuse_second_order,
)
_FirstOrderOnly = _function(
    "FirstOrderOnly",
    True,
    forward=lambda gradient: gradient.clone(),
    setup_context=_save_nothing,
    backward=_refuse_second_order,
    jvp=_refuse_forward_mode,
)


def _first_order_only(gradient: Tensor) -> Tensor:
    """Guards a gradient made from the statistics, whose own derivative autograd cannot see."""
    return _FirstOrderOnly.apply(gradient) if torch.is_grad_enabled() else gradient
