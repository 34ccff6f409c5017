"""Lets attention on a KV cache run where gradients are enabled, and has its backward pass raise.

The refusal is an operator, because a compiler traces the backward pass even if it never runs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from fasterattn._core.checks import NO_CACHE_DERIVATIVE
from fasterattn._core.torch_internals import is_transforming, may_be_in_forward_mode
from fasterattn._operators.library import register


def refusing_gradients(
    run: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """The results of `run`, which reads `inputs`, and may change those that are caches."""
    # Now, before anything is appended: the Triton kernel that does so would drop a tangent.
    if may_be_in_forward_mode() and any(
        x is not None and unpack_dual(x).tangent is not None for x in inputs
    ):
        raise NotImplementedError(NO_CACHE_DERIVATIVE)
    learned = [x for x in inputs if x is not None and x.requires_grad]
    if not (learned and torch.is_grad_enabled()):
        return run()
    if is_transforming():  # torch.func.grad, which will not leave the backward pass out
        raise NotImplementedError(NO_CACHE_DERIVATIVE)
    with torch.no_grad():
        results = run()
    return [_tie(result, learned) for result in results]


def _copy(result: Tensor, inputs: list[Tensor]) -> Tensor:
    return result.clone()


def _save_shapes(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.kinds = [(x.shape, x.dtype) for x in inputs[1]]


def _grads(ctx: Any, grad: Tensor) -> tuple[None, list[Tensor]]:
    return None, [_refusal(grad, shape).to(dtype) for shape, dtype in ctx.kinds]


def _refuse(grad: Tensor, shape: list[int]) -> NoReturn:
    raise NotImplementedError(NO_CACHE_DERIVATIVE)


_tie = register("forward_only", "Tensor result, Tensor[] inputs", _copy, _copy)
_refusal = register("refuse_gradient", "Tensor grad, SymInt[] shape", _refuse, Tensor.new_empty)
torch.library.register_autograd(_tie, _grads, setup_context=_save_shapes)
