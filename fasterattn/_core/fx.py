"""Has `torch.fx.symbolic_trace` record a call as one node, as it does for torch's own functions.

Its proxies stand for any value, so no check of an argument can be traced. `torch.fx.wrap` would
cover only calls from the module that asks for it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.fx import Proxy
from torch.fx.node import map_aggregate

from fasterattn._core.sparse_mask import SparseMask

_Function = TypeVar("_Function", bound=Callable[..., object])


def has_proxy(*arguments: object) -> bool:
    return any(isinstance(argument, Proxy) for argument in arguments)


def record(function: Callable[..., object], *arguments: Any, **keywords: Any) -> Any:
    """A proxy for the result of a call that `has_proxy`."""
    tracer = next(x for x in (*arguments, *keywords.values()) if isinstance(x, Proxy)).tracer

    def storable(argument: Any) -> Any:
        if not isinstance(argument, SparseMask):
            return argument
        parts = tuple(argument.shape), argument._tiles(), argument._lines
        return tracer.create_proxy("call_function", SparseMask, parts, {})

    arguments, keywords = map_aggregate((arguments, keywords), storable)
    return tracer.create_proxy("call_function", function, arguments, keywords)


def leaf(function: _Function) -> _Function:
    """Records the calls of a module-level function that have a proxy among their arguments."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if has_proxy(*arguments, *keywords.values()):
            return record(call, *arguments, **keywords)
        return function(*arguments, **keywords)

    return cast(_Function, call)
