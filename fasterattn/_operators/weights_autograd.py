"""The derivatives of the weights, in plain PyTorch: they are in memory, and need no blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fasterattn._core import hidden
from fasterattn._core.eager import is_readable
from fasterattn._core.problem import Problem, score_dtype
from fasterattn._operators import formulas, library, saving
from fasterattn._operators.differentiable import Rules, differentiable, may_be_differentiated
from fasterattn._operators.higher_order import SHOWN_FIELDS, as_fields, variables_in
from fasterattn._operators.recompute import VARIABLES, Tensors
from fasterattn._operators.sinks import changes_like, sink_grads
from fasterattn.backends.reference import per_query_head, without_autocast


def _save(ctx: Any, inputs: Sequence[Any], results: tuple[Tensor, Tensor]) -> None:
    ctx.backend, ctx.learned = inputs[0], variables_in(ctx.needs_input_grad[1:], absent=False)
    saving.save(ctx, Problem(*inputs[1:]), saving.watched_or_copied(ctx, results[0]), results[1])


def _grads(ctx: Any, weights_grad: Tensor | None, *_: Any) -> Tensors:
    if weights_grad is None:
        return (None,) * len(ctx.needs_input_grad)
    problem, (result, statistics) = saving.restore(ctx)
    if may_be_differentiated() or saving.was_changed(ctx):  # what was saved has no derivative
        result, _ = weights(ctx.backend, *problem)
    given = result, statistics, ctx.learned
    if is_readable(result):
        grads = _variable_grads(problem, weights_grad, *given)
        if hidden.are_known_finite(*grads):
            return None, *as_fields(grads)
    # A weight of 0 passes nothing on. Any other of a key or a query that is not finite is NaN.
    return None, *as_fields(
        _variable_grads(_finite(problem), weights_grad, *given, is_careful=True)
    )


def _finite(problem: Problem) -> Problem:
    query, key = map(hidden.finite_part, problem[:2])
    return problem._replace(query=query, key=key)


def _variable_grads(
    problem: Problem,
    weights_grad: Tensor,
    result: Tensor,
    statistics: Tensor,
    learned: Sequence[bool],
    is_careful: bool = False,
) -> Tensors:
    (*_, learns_bias, learns_sinks), dtype = learned, score_dtype(result.dtype)
    weights_grad = weights_grad.masked_fill(result == 0, 0) if is_careful else weights_grad
    weighted = result.to(dtype) * weights_grad
    row_grad = -weighted.sum(-1, keepdim=True)
    scores_grad = torch.addcmul(weighted, result, row_grad)

    bias_grad = sinks_grad = None
    if problem.bias is not None and learns_bias:
        bias_grad = scores_grad.sum_to_size(problem.bias.shape).to(problem.bias.dtype)
    if learns_sinks:
        by_row = sink_grads(problem, statistics, row_grad[..., 0])
        if may_be_differentiated():  # a sink has the weight that the keys leave
            by_row = changes_like(by_row, (1 - result.sum(-1, dtype=dtype)) * row_grad[..., 0])
        sinks_grad = by_row.sum((0, 2))
    query, key = problem.query.to(dtype) * problem.score_scale, per_query_head(problem.key, problem)
    with without_autocast(query):
        if problem.softcap is not None:
            scores_grad = scores_grad * formulas.softcap_derivative(problem, query @ key.mT)
        scores_grad = scores_grad.masked_fill(result == 0, 0) if is_careful else scores_grad
        batch, key_heads, keys, features = problem.key.shape
        group = query.shape[1] // max(key_heads, 1)
        key_grad = (scores_grad.mT @ query).reshape(batch, key_heads, group, keys, features).sum(2)
        query_grad = (scores_grad @ key) * problem.score_scale
    query_grad, key_grad = query_grad.to(result.dtype), key_grad.to(result.dtype)
    return query_grad, key_grad, None, bias_grad, sinks_grad


def _tangents(inputs: Sequence[Any], results: Sequence[Tensor], tangents: Tensors) -> Tensors:
    problem, result = Problem(*inputs[1:]), results[0]
    dtype = score_dtype(result.dtype)

    def widened(tensors: Tensors) -> list[Any]:
        return [None if x is None else x.to(dtype) for x in tensors]

    at = formulas.Variables(*widened([getattr(problem, name) for name in VARIABLES]))
    along = formulas.Tangents(*widened(variables_in(tangents[1:])))
    with without_autocast(result):
        of_scores = formulas.scores_tangent(problem, at, along)
    of_scores = None if of_scores is None else of_scores.where(result != 0, 0)
    tangent, _ = formulas.softmax_tangents(result.to(dtype), of_scores, along.sinks)
    return torch.zeros_like(result) if tangent is None else tangent.to(result.dtype), None


weights = differentiable(
    "FasterAttentionWeights",
    library.weights,
    library.run_weights,
    Rules(
        1 + SHOWN_FIELDS,
        _save,
        _grads,
        _tangents,
        lambda _, results: results[1:],
        library.weights_for_onnx,
    ),
)
