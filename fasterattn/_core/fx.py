"""Has `torch.fx.symbolic_trace` record a call as one node, as it does for torch's own functions.

A proxy stands for any value, and so fails the check of its argument. Proxies are looked for only
after such a failure, which costs other calls nothing. `torch.fx.wrap` would cover only the calls
from the module that asks for it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.fx import Proxy
from torch.fx.node import map_aggregate

_Function = TypeVar("_Function", bound=Callable[..., object])

REFUSALS = (TypeError, ValueError)


def recorded(function: Callable[..., object], *arguments: Any, **keywords: Any) -> Any:
    """A proxy for the result of a call that was refused; None if no argument is a proxy."""
    given: list[Any] = []
    map_aggregate((arguments, keywords), given.append)
    for argument in given:
        if isinstance(argument, Proxy):
            return argument.tracer.create_proxy("call_function", function, arguments, keywords)
    return None


def leaf(function: _Function) -> _Function:
    """For a module-level function that checks each of its arguments."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except REFUSALS:
            if (proxy := recorded(call, *arguments, **keywords)) is None:
                raise
            return proxy

    return cast(_Function, call)
