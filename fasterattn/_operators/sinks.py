"""The sinks' gradients, which need no kernel: they follow from the row statistics."""

import math

from torch import Tensor

from fasterattn._core.problem import Problem


def sink_grads(
    problem: Problem, statistics: Tensor, row_grad: Tensor, lse: Tensor | None = None
) -> Tensor:
    """[B, H, L]. `row_grad` is the gradient of the log of each row's denominator.

    The statistics have no derivative, so the result has the right one only if `lse` is given.
    """
    assert problem.sinks is not None
    row_max, row_sum = statistics[:, :, 0], statistics[:, :, 1]
    is_empty = row_sum == 0
    if lse is not None:
        row_max = changes_like(row_max, lse.masked_fill(is_empty, 0))
    logits = (problem.sinks[:, None] - row_max).masked_fill(is_empty, -math.inf)
    return (logits.exp() / row_sum.masked_fill(is_empty, 1) * row_grad).masked_fill(is_empty, 0)


def changes_like(precise: Tensor, differentiable: Tensor) -> Tensor:
    """The values of the first, with the derivatives of the second."""
    return precise.detach() + (differentiable - differentiable.detach())
