"""Attaches a derivative to an operator, so that it behaves as torch's own do.

`torch.library.register_autograd` is not enough: torch.func cannot see through it, and forward mode
silently takes the derivative for zero.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from fasterattn._eager import is_plain

_library = torch.library.Library("fasterattn", "IMPL")


def _refuse(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(
            f'fasterattn\'s kernels do not compute {what}; pass backend="reference" for them'
        )

    return refuse


refuse_second_order = _refuse("second derivatives")
_refuse_forward_mode = _refuse("forward-mode derivatives")


def differentiable(
    name: str,
    op: Any,
    kernel: Callable[..., Any],
    save: Callable[..., None] | None,
    grads: Callable[..., Any],
) -> Callable[..., Any]:
    """Registers `grads` for `op`. Returns a function that calls `op`, or its `kernel` if it may."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, run = arguments
        results = run(*inputs)
        if save is not None:
            save(ctx, inputs, results)
        return results

    # One that records at its own level of torch.func only, as a kernel for the Autograd key must.
    function: Any = type(
        name,
        (_SingleLevelFunction,),
        {
            "forward": staticmethod(forward),
            "backward": staticmethod(lambda *arguments: (*grads(*arguments), None)),
            "jvp": staticmethod(_refuse_forward_mode),
        },
    )

    def autograd_kernel(keys: Any, *inputs: Any) -> Any:
        grad_mode, forward_mode = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def run_below(*inputs: Any) -> Any:
            # A Function's forward turns both modes off, but the levels below still need them.
            with (
                torch.set_grad_enabled(grad_mode),
                forward_ad._set_fwd_grad_enabled(forward_mode),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                return op.redispatch(keys & torch._C._after_autograd_keyset, *inputs)

        with enable_single_level_autograd_function():
            return function.apply(*inputs, run_below)

    _library.impl(op, autograd_kernel, "Autograd", with_keyset=True)

    def call(*inputs: Any) -> Any:
        if not is_plain(inputs):
            return op(*inputs)
        return function.apply(*inputs, kernel) if torch.is_grad_enabled() else kernel(*inputs)

    return call


def without_derivative(op: Any, otherwise: Callable[..., Any]) -> None:
    """Has `op` give way to its differentiable twin wherever a derivative may be wanted."""

    def autograd_kernel(keys: Any, *inputs: Any) -> Any:
        records = torch.is_grad_enabled() and any(getattr(x, "requires_grad", 0) for x in inputs)
        if records or forward_ad._current_level >= 0:
            return otherwise(*inputs)
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *inputs)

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
