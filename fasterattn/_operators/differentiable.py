"""Attaches derivatives to an operator, so that it behaves as torch's own do.

`torch.library.register_autograd` is not enough: torch.func cannot see through it, and forward mode
silently takes the derivative for zero. It serves only on a torch that lacks the internals for more.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.forward_ad import UnpackedDualTensor, unpack_dual

from fasterattn._core import torch_internals
from fasterattn._core.eager import is_plain

_library = torch.library.Library("fasterattn", "IMPL")


class Rules(NamedTuple):
    """An operator's derivatives. A gradient or a tangent that is zero may be None."""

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
    """Two ways to make one call. Both take the operator's arguments."""

    operator: Callable[..., Any]
    directly: Callable[..., Any]  # past the dispatcher, and so only for what `is_plain`

    def __call__(self, *inputs: Any) -> Any:
        return (self.directly if is_plain(inputs) else self.operator)(*inputs)


def may_be_differentiated() -> bool:
    """Whether a derivative of what is computed here may be taken."""
    return torch.is_grad_enabled() or torch_internals.may_be_in_forward_mode()


def differentiable(name: str, op: Any, kernel: Callable[..., Any], rules: Rules) -> Differentiable:
    """Registers `rules` for `op`, which runs `kernel`."""
    if not torch_internals.HAS_DISPATCH_INTERNALS:
        call = _with_public_derivative(name, op, rules)
        return Differentiable(call, call)

    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, run = arguments
        results = run(*inputs)
        _record(ctx, rules, inputs, results)
        if run is not kernel:  # which is never given a tangent
            _save_call(ctx, inputs, results)
        return results

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        # torch turns forward mode off here, which would hide the tangents of outer transforms.
        with torch_internals.forward_mode_enabled():
            return rules.tangents(*_restore_call(ctx), tangents[:-1])

    function = _function(
        name,
        torch_internals.SingleLevelFunction,
        forward=forward,
        backward=lambda *arguments: (*rules.grads(*arguments), None),
        jvp=jvp,
    )

    def autograd_kernel(keys: Any, *inputs: Any) -> Any:
        if rules.for_onnx is not None and torch_internals.is_exporting_to_onnx():
            return rules.for_onnx(*inputs)
        run = torch_internals.below_autograd(op, keys)
        if not _needs_derivative(inputs):
            return run(*inputs)
        with torch_internals.allow_single_level():
            return function.apply(*inputs, run)

    def directly(*inputs: Any) -> Any:
        return function.apply(*inputs, kernel) if torch.is_grad_enabled() else kernel(*inputs)

    _library.impl(op, autograd_kernel, "Autograd", with_keyset=True)
    return Differentiable(op, directly)


def without_derivative(op: Any, otherwise: Callable[..., Any]) -> None:
    """Has `op` give way to its differentiable twin wherever a derivative may be wanted."""

    def autograd_kernel(keys: Any, *inputs: Any) -> Any:
        if _needs_derivative(inputs) or not torch_internals.HAS_DISPATCH_INTERNALS:
            return otherwise(*inputs)
        return torch_internals.below_autograd(op, keys)(*inputs)

    _library.impl(op, autograd_kernel, "Autograd", with_keyset=True)


def constant(op: Any, for_onnx: Callable[..., Any]) -> None:
    """For an operator whose result has no derivative. `for_onnx` is as in `Rules`."""

    def autograd_kernel(keys: Any, *inputs: Any) -> Any:
        if torch_internals.is_exporting_to_onnx():
            return for_onnx(*inputs)
        return torch_internals.below_autograd(op, keys)(*inputs)

    if torch_internals.HAS_DISPATCH_INTERNALS:
        _library.impl(op, autograd_kernel, "Autograd", with_keyset=True)


def _needs_derivative(inputs: Sequence[Any]) -> bool:
    tensors = [x for x in inputs if isinstance(x, Tensor) and x.is_floating_point()]
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return True
    return any(_unpacked(x).tangent is not None for x in tensors)


def _unpacked(tensor: Tensor) -> UnpackedDualTensor:
    # There is only one level, and a compiled graph enters it without telling Python.
    return unpack_dual(tensor, level=0)


def _record(ctx: Any, rules: Rules, inputs: Sequence[Any], results: Any) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*rules.constants(inputs, results))
    if any(ctx.needs_input_grad):
        rules.save(ctx, inputs, results)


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


def _with_public_derivative(name: str, op: Any, rules: Rules) -> Callable[..., Any]:
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _record(ctx, rules, inputs, output)

    def given_grads(ctx: Any, *result_grads: Any) -> Any:
        return rules.grads(ctx, *result_grads)[: len(ctx.needs_input_grad)]

    torch.library.register_autograd(op, given_grads, setup_context=setup_context)
    function = _function(
        name,
        torch.autograd.Function,
        forward=lambda *inputs: op(*inputs),
        setup_context=setup_context,
        backward=rules.grads,
        jvp=_refuse_forward_mode,
    )
    function.generate_vmap_rule = True
    # The compiler takes no function that has a `jvp`.
    return lambda *inputs: (op if torch.compiler.is_compiling() else function.apply)(*inputs)


def _refuse_forward_mode(*_: Any) -> NoReturn:
    raise NotImplementedError(
        f"fasterattn has no forward-mode derivatives on torch {torch.__version__}, which lacks "
        f'{", ".join(torch_internals.MISSING)}; use another release, or backend="reference"'
    )


def _function(name: str, base: type, **methods: Callable[..., Any]) -> Any:
    return type(name, (base,), {key: staticmethod(method) for key, method in methods.items()})
