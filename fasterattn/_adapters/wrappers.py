"""What other code has put round a module's `forward`, as far as that code declares it.

Libraries wrap a module in two ways: they give it a generated subclass, or set `forward` on the
instance. Whether a wrapper calls what it wraps is for `witness` to see.
"""

import functools
import inspect
from types import MethodType
from typing import Any

from torch.nn import Module


def wrapped_forward(module: Module) -> Any:
    """What `module.forward` stands for, by `functools.wraps` and `functools.partial`."""
    forward = module.forward
    while not inspect.ismethod(forward):
        inner = getattr(forward, "__wrapped__", None)
        if inner is None and not isinstance(forward, functools.partial):
            break
        forward = inner or forward.func  # type: ignore[attr-defined]
    return forward


def is_forward_of(function: Any, module: Module, cls: type[Module]) -> bool:
    is_bound = inspect.ismethod(function) and function.__self__ is module
    return is_bound and function.__func__ is cls.forward


def runs_another_module(module: Module) -> bool:
    """As does a deep copy of one whose wrapper is a closure."""
    owner = getattr(wrapped_forward(module), "__self__", module)
    return isinstance(owner, Module) and owner is not module


def follows_its_class(module: Module) -> bool:
    """Whether `swap_base` reaches what `forward` runs: a wrapper must keep that on the module."""
    forward = wrapped_forward(module)
    is_kept = "forward" not in vars(module) or any(x is forward for x in vars(module).values())
    return is_kept and is_forward_of(forward, module, type(module))


def keeps_forward_of(parent: Module, child: Module, cls: type[Module]) -> bool:
    """Whether an attribute of `parent` is `cls.forward`, bound to `child`."""
    held = (x.func if isinstance(x, functools.partial) else x for x in vars(parent).values())
    return any(is_forward_of(function, child, cls) for function in held)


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
        if is_forward_of(value, module, old):
            vars(module)[name] = MethodType(new.forward, module)
    if (wrapper := vars(module).get("forward")) is not None and not inspect.ismethod(wrapper):
        for value in vars(module).values():
            if is_forward_of(value, module, new):
                wrapper.__wrapped__ = value


def _rebased(cls: type, old: type, new: type) -> type:
    """A copy, as other modules share the class. torch finds the original by its place in it."""
    if cls is old:
        return new
    if not issubclass(cls, old):
        return cls
    bases = tuple(_rebased(base, old, new) for base in cls.__bases__)
    return type(cls.__name__, bases, dict(vars(cls)))
