"""Attaches a derivative to an operator, so that it behaves as torch's own do.

`torch.library.register_autograd` is not enough: torch.func cannot see through it, and forward mode
silently takes the derivative for zero. It serves only on a torch that lacks the internals for more.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fasterattn._core import torch_internals

_library = torch.library.Library("fasterattn", "IMPL")


def _refuse(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(
            f'fasterattn\'s kernels do not compute {what}; pass backend="reference" for them'
        )

    return refuse


refuse_second_order = _refuse("second derivatives")
_refuse_forward_mode = _refuse("forward-mode derivatives")


class Differentiable(NamedTuple):
    """Two ways to make one call. Both take the operator's arguments."""

    operator: Callable[..., Any]
    directly: Callable[..., Any]  # past the dispatcher, and so only for what `is_plain`


def differentiable(
    name: str,
    op: Any,
    kernel: Callable[..., Any],
    save: Callable[..., None],
    grads: Callable[..., Any],
) -> Differentiable:
    """Registers `grads` for `op`, which runs `kernel`."""
    if not torch_internals.HAS_DISPATCH_INTERNALS:
        call = _with_public_derivative(name, op, save, grads)
        return Differentiable(call, call)

    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, run = arguments
        results = run(*inputs)
        save(ctx, inputs, results)
        return results

    function = _function(
        name,
        torch_internals.SingleLevelFunction,
        forward=forward,
        backward=lambda *arguments: (*grads(*arguments), None),
    )

    def autograd_kernel(keys: Any, *inputs: Any) -> Any:
        run = torch_internals.below_autograd(op, keys)
        with torch_internals.allow_single_level():
            return function.apply(*inputs, run)

    def directly(*inputs: Any) -> Any:
        return function.apply(*inputs, kernel) if torch.is_grad_enabled() else kernel(*inputs)

    _library.impl(op, autograd_kernel, "Autograd", with_keyset=True)
    return Differentiable(op, directly)


def _with_public_derivative(
    name: str, op: Any, save: Callable[..., None], grads: Callable[..., Any]
) -> Callable[..., Any]:
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        save(ctx, inputs, output)

    def given_grads(ctx: Any, *result_grads: Any) -> Any:
        return grads(ctx, *result_grads)[: len(ctx.needs_input_grad)]

    torch.library.register_autograd(op, given_grads, setup_context=setup_context)
    function = _function(
        name,
        torch.autograd.Function,
        forward=lambda *inputs: op(*inputs),
        setup_context=setup_context,
        backward=grads,
    )
    function.generate_vmap_rule = True
    # The compiler takes no function that has a `jvp`.
    return lambda *inputs: (op if torch.compiler.is_compiling() else function.apply)(*inputs)


def _function(name: str, base: type, **methods: Callable[..., Any]) -> Any:
    methods["jvp"] = _refuse_forward_mode
    return type(name, (base,), {key: staticmethod(method) for key, method in methods.items()})


def without_derivative(op: Any, otherwise: Callable[..., Any]) -> None:
    """Has `op` give way to its differentiable twin wherever a derivative may be wanted."""

    def autograd_kernel(keys: Any, *inputs: Any) -> Any:
        records = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in inputs)
        is_known = torch_internals.HAS_DISPATCH_INTERNALS
        if records or not is_known or torch_internals.is_in_forward_mode():
            return otherwise(*inputs)
        return torch_internals.below_autograd(op, keys)(*inputs)

    _library.impl(op, autograd_kernel, "Autograd", with_keyset=True)


class _FirstOrderOnly(torch.autograd.Function):
    generate_vmap_rule = True
    backward = staticmethod(refuse_second_order)
    jvp = staticmethod(_refuse_forward_mode)

    @staticmethod
    def forward(gradient: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        return None


def first_order_only(gradient: Tensor) -> Tensor:
    """Guards a gradient made from the statistics, whose own derivative autograd cannot see."""
    return _FirstOrderOnly.apply(gradient) if torch.is_grad_enabled() else gradient
