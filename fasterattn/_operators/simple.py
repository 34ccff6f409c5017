"""The gradients of a call that took the fast route, with as little Python as autograd allows."""

from typing import Any

import torch
from torch import Tensor

from fasterattn._core.problem import Problem, Saved
from fasterattn._core.torch_internals import SingleLevelFunction, is_unobserved
from fasterattn._operators import autograd, saving
from fasterattn.backends import cpu


class FasterAttentionFastRoute(SingleLevelFunction):
    """Attaches results that exist already. Its last argument is a `cpu.SimpleCall`."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, call: Any) -> Tensor:
        output, statistics, mask, bias, ctx.numbers = call
        operands = query, key, value
        mask = None if mask is None else saving.lasting("mask", mask, operands)
        bias = None if bias is None else saving.lasting("bias", bias, operands)
        ctx.save_for_backward(*operands, mask, bias, saving.watched(ctx, output), statistics)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, was_changed = ctx.saved_tensors, saving.was_changed(ctx)
        if not (was_changed or torch.is_grad_enabled()) and is_unobserved():
            grads = cpu.backward_if_simple(tensors, ctx.numbers, output_grad)
            if grads is not None:
                return *grads, None
        problem = _problem(tensors, *ctx.numbers)
        saved = (
            autograd.saved_again("cpu", problem)
            if was_changed
            else Saved(tensors[5], None, tensors[6])
        )
        return *autograd.operand_grads("cpu", problem, saved, output_grad), None


def _problem(tensors: Any, causal: bool, query_offset: int | None, scale: float | None) -> Problem:
    query, key, value = tensors[:3]
    mask, bias = (None if x is None else x[(None,) * (4 - x.dim())] for x in tensors[3:5])
    return Problem(
        query, key, value, mask, bias, sinks=None, alibi_slopes=None, seed=None, left=None,
        right=0 if causal else None, query_offset=query_offset or 0, top_k=None, scale=scale,
        softcap=None, dropout_p=0.0,
    )  # fmt: skip


with_gradients = FasterAttentionFastRoute.apply
