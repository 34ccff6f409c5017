"""Sees through what other code has put round a module's `forward`, and swaps the class beneath.

Libraries wrap a module in two ways: they give it a generated subclass, or set `forward` on the
instance. What cannot be followed here counts as not reached, and so ends in a refusal.
"""

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch.nn import Module


class _Call(NamedTuple):
    function: Any
    is_pinned: bool  # held where `swap_base` cannot change it, as in a closure


def names_read(module: Module) -> set[str]:
    """The globals and attributes named in what `module.forward` leads to, torch's code aside."""
    return {
        name
        for function, _ in _calls(module)
        if not function.__globals__.get("__name__", "").startswith("torch.")
        for name in function.__code__.co_names
    }


def runs_forward_of(module: Module, base: type[Module]) -> bool:
    return any(call.function is base.forward for call in _calls(module, base))


def pins_forward_of(module: Module, base: type[Module]) -> bool:
    """Whether a wrapper would go on calling `base.forward` after `swap_base`."""
    return any(call == (base.forward, True) for call in _calls(module, base))


def keeps_forward_of(parent: Module, child: Module, base: type[Module]) -> bool:
    """Whether an attribute of `parent` is `base.forward`, bound to `child`."""
    return any(
        function is base.forward and any(each is child for each in bound)
        for function, bound in map(_unbound, vars(parent).values())
    )


def written_subclass(cls: type, base: type) -> type | None:
    """The first class between `cls` and `base` that is not one of torch's generated ones."""
    for each in cls.__mro__:
        is_generated = each.__module__.startswith("torch.") and "forward" not in vars(each)
        if each is not base and issubclass(each, base) and not is_generated:
            return each
    return None


def swap_base(module: Module, old: type[Module], new: type[Module]) -> None:
    """Puts `new` in the place of `old`, under torch's generated classes and any wrapper."""
    module.__class__ = _rebased(type(module), old, new)
    for name, value in vars(module).items():
        if inspect.ismethod(value) and value.__func__ is old.forward and value.__self__ is module:
            vars(module)[name] = MethodType(new.forward, module)


def _rebased(cls: type, old: type, new: type) -> type:
    """A copy, as other modules share the class. torch finds the original by its place in it."""
    if cls is old:
        return new
    if not issubclass(cls, old):
        return cls
    bases = tuple(_rebased(base, old, new) for base in cls.__bases__)
    return type(cls.__name__, bases, dict(vars(cls)))


def _calls(module: Module, last: type[Module] = Module) -> Iterator[_Call]:
    """The functions that `module.forward` refers to, and so on, as far as `last.forward`."""
    pending, seen = deque([_attribute(module, "forward")]), set()
    while pending:
        target, is_pinned = pending.popleft()
        function, bound = _unbound(target)
        # A deep copy shares a closure with the original, and so would run the original's forward.
        if any(isinstance(each, type(module)) and each is not module for each in bound):
            continue
        if function is not None and (call := _Call(function, is_pinned)) not in seen:
            seen.add(call)
            yield call
            if function is not last.forward:
                pending.extend(_references(function, bound, module))


def _attribute(module: Module, name: str) -> _Call:
    value = inspect.getattr_static(module, name, None)
    return _Call(value, name in vars(module) and not inspect.ismethod(value))


def _unbound(target: Any) -> tuple[FunctionType | None, list[Any]]:
    """The Python function that calling `target` runs, and the arguments that it already holds."""
    bound: list[Any] = []
    while isinstance(target, MethodType | functools.partial):
        if isinstance(target, MethodType):
            bound, target = [*bound, target.__self__], target.__func__
        else:
            bound, target = [*bound, *target.args, *target.keywords.values()], target.func
    if callable(target) and not isinstance(target, FunctionType | Module):
        bound, target = [*bound, target], type(target).__call__
    return (target if isinstance(target, FunctionType) else None), bound


def _references(function: FunctionType, bound: list[Any], module: Module) -> Iterator[_Call]:
    names, closure = function.__code__.co_names, _closure(function)
    if "super" in names and isinstance(module, owner := closure.get("__class__", ())):
        parent = super(owner, module)
        yield from (_Call(getattr(parent, name, None), False) for name in names)
    yield from (_attribute(module, name) for name in names)

    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    held = [*bound, *closure.values(), *defaults, *_globals(function)]
    for value in held:
        if value is not module:
            attributes = getattr(value, "__dict__", {})
            yield _Call(value, True)
            yield from (_Call(attributes[name], True) for name in names if name in attributes)


def _globals(function: FunctionType) -> list[Any]:
    """What it names, with or without dots, but for functions that would lead into a library."""
    names, namespaces, found = function.__code__.co_names, [function.__globals__], []
    for namespace in namespaces:
        for value in [namespace[name] for name in names if name in namespace]:
            if isinstance(value, ModuleType):
                if not any(vars(value) is each for each in namespaces):
                    namespaces.append(vars(value))
            elif (
                not isinstance(value, FunctionType)
                or value.__globals__ is function.__globals__
                or value.__name__ == "forward"
            ):
                found.append(value)
    return found


def _closure(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable is not assigned
            values[name] = cell.cell_contents
    return values
