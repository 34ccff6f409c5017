"""Attaches derivatives to an operator, so that it behaves as torch's own do.

`torch.library.register_autograd` is not enough: torch.func cannot see through it, and forward mode
silently takes the derivative for zero.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import UnpackedDualTensor, unpack_dual

from fasterattn._core import torch_internals
from fasterattn._core.eager import is_plain
from fasterattn._operators import flops

_library = torch.library.Library("fasterattn", "IMPL")


class Rules(NamedTuple):
    """An operator's derivatives. A gradient or a tangent that is zero may be None."""

    # How many inputs come first that may have a derivative. Autograd is shown only those.
    shown: int
    # (ctx, inputs, results): keeps what `grads` needs.
    save: Callable[..., None]
    # (ctx, *gradients of the results): those of the inputs.
    grads: Callable[..., Sequence[Tensor | None]]
    # (inputs, results, tangents of the inputs): those of the results.
    tangents: Callable[..., Any]
    # (inputs, results): the results that have no derivative.
    constants: Callable[..., Sequence[Tensor]] = lambda *_: ()
    # (*inputs): the results in operators that ONNX has, for a program that was exported before.
    for_onnx: Callable[..., Any] | None = None


class Differentiable(NamedTuple):
    """One autograd function, and the two ways into it."""

    operator: Callable[..., Any]
    apply: Callable[..., Any]
    shown: int
    kernel: Callable[..., Any]

    def __call__(self, *inputs: Any) -> Any:
        if not is_plain(inputs):
            return self.operator(*inputs)
        return self.directly(inputs, None) if torch.is_grad_enabled() else self.kernel(*inputs)

    def directly(self, inputs: Sequence[Any], count: int | None) -> Any:
        """Past the dispatcher, for what `is_plain`: all results, or the first `count`, which must
        have derivatives."""
        return self.apply(*inputs[: self.shown], (inputs, self.kernel, count))


def may_be_differentiated() -> bool:
    """Whether a derivative of what is computed here may be taken."""
    return torch.is_grad_enabled() or torch_internals.may_be_in_forward_mode()


def differentiable(name: str, op: Any, kernel: Callable[..., Any], rules: Rules) -> Differentiable:
    """Registers `rules` for `op`, which runs `kernel`."""
    shown = rules.shown

    def forward(ctx: Any, *arguments: Any) -> Any:
        inputs, run, count = arguments[-1]
        results = run(*inputs)
        ctx.set_materialize_grads(False)
        if True in ctx.needs_input_grad:
            rules.save(ctx, inputs, results)
        if count is not None:
            return results[:count]
        ctx.mark_non_differentiable(*rules.constants(inputs, results))
        if run is not kernel:  # which is never given a tangent
            _save_call(ctx, inputs, results)
        return results

    def backward(ctx: Any, *result_grads: Tensor | None) -> Any:
        return *rules.grads(ctx, *result_grads)[:shown], None

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        # torch turns forward mode off here, which would hide the tangents of outer transforms.
        with torch_internals.forward_mode_enabled():
            return rules.tangents(*_restore_call(ctx), tangents[:-1])

    methods = {each.__name__: staticmethod(each) for each in (forward, backward, jvp)}
    function: Any = type(name, (torch_internals.SingleLevelFunction,), methods)

    def through_function(inputs: Sequence[Any], run: Callable[..., Any]) -> Any:
        with torch_internals.allow_single_level():
            return function.apply(*inputs[:shown], (inputs, run, None))

    _on_autograd(op, through_function, rules.for_onnx)
    return Differentiable(op, function.apply, shown, kernel)


def without_derivative(op: Any, twin: Callable[..., Any]) -> None:
    """Has `op` give way to its differentiable `twin` wherever a derivative may be wanted."""
    _on_autograd(op, lambda inputs, _: twin(*inputs), twin)


def constant(op: Any, for_onnx: Callable[..., Any]) -> None:
    """For an operator whose result has no derivative. `for_onnx` is as in `Rules`."""
    _on_autograd(op, lambda inputs, run: run(*inputs), for_onnx)


def _on_autograd(
    op: Any, with_derivative: Callable[..., Any], for_onnx: Callable[..., Any] | None
) -> None:
    def autograd_kernel(keys: Any, *inputs: Any) -> Any:
        flops.tell_counters()
        if for_onnx is not None and torch_internals.is_exporting_to_onnx():
            return for_onnx(*inputs)
        run = torch_internals.below_autograd(op, keys)
        return with_derivative(inputs, run) if _needs_derivative(inputs) else run(*inputs)

    _library.impl(op, autograd_kernel, "Autograd", with_keyset=True)


def _needs_derivative(inputs: Sequence[Any]) -> bool:
    tensors = [x for x in inputs if isinstance(x, Tensor) and x.is_floating_point()]
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return True
    return any(_unpacked(x).tangent is not None for x in tensors)


def _unpacked(tensor: Tensor) -> UnpackedDualTensor:
    # There is only one level, and a compiled graph enters it without telling Python.
    return unpack_dual(tensor, level=0)


def _save_call(ctx: Any, inputs: Sequence[Any], results: Any) -> None:
    ctx.numbers = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.save_for_forward(
        *(x if isinstance(x, Tensor) else None for x in inputs),
        *([results] if isinstance(results, Tensor) else results),
    )


def _restore_call(ctx: Any) -> tuple[list[Any], Sequence[Tensor]]:
    """The inputs, without the tangents that are being pushed forward, and the results."""
    tensors, numbers = ctx.saved_tensors, ctx.numbers
    given = zip(tensors, numbers, strict=False)
    inputs = [number if x is None else _unpacked(x).primal for x, number in given]
    return inputs, tensors[len(numbers) :]
