"""The simplest calls, whose checks and allocations are one C++ function in each direction.

Python would be most of their time. Whatever is unusual goes the ordinary way, before or after.
"""

from typing import Any

import torch
from torch import Tensor

from fasterattn._core.problem import Problem, Saved
from fasterattn._core.settings import HIGHEST
from fasterattn._core.torch_internals import (
    SingleLevelFunction,
    is_in_function_forward,
    is_profiling,
    is_unobserved,
    may_autocast,
)
from fasterattn._operators import autograd, saving
from fasterattn.backends import cpu


def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    bias: Any,
    causal: Any,
    offset: Any,
    scale: Any,
    precision: Any,
) -> Tensor | None:
    """The output of a call with no other option; None if its arguments need a closer look."""
    if not is_unobserved() or may_autocast() or is_profiling():
        return None
    if precision is not HIGHEST and is_in_function_forward():
        return None
    result = cpu.forward_if_simple(query, key, value, mask, bias, causal, offset, scale, precision)
    if not isinstance(result, tuple):
        return result
    return _attach(query, key, value, (*result, mask, bias, (causal, offset, scale)))


class FasterAttentionShortCut(SingleLevelFunction):
    """Attaches results that exist already."""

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
        *given, output, statistics = ctx.saved_tensors
        if not (saving.was_changed(ctx) or torch.is_grad_enabled()) and is_unobserved():
            grads = cpu.backward_if_simple(*given, *ctx.numbers, output, statistics, output_grad)
            if grads is not None:
                return *grads, None
        causal, offset, scale = ctx.numbers
        at_rank_4: Any = [None if x is None else x[(None,) * (4 - x.dim())] for x in given]
        problem = Problem(*at_rank_4)._replace(
            right=0 if causal else None, query_offset=offset or 0, scale=scale
        )
        saved = autograd.unless_changed(ctx, "cpu", problem, Saved(output, None, statistics))
        return *autograd.kernel_grads("cpu", problem, saved, output_grad, None, False)[:3], None


_attach = FasterAttentionShortCut.apply
