"""A method of one module, run within a function of ours. The module's class does not change.

Hooks would not do: peft calls `forward` itself, and other hooks would see what ours had changed.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch.nn import Module

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Within = Callable[[Any, Any, Arguments, Keywords], Any]  # of the stand-in, and of its module

_REPLICATE = "_replicate_for_data_parallel"


class StandIn:
    """Unlike a bound method it survives pickling, and lets `del` free the module."""

    def __init__(self, module: Module, name: str, within: Within) -> None:
        self.__name__, self.within = name, within
        self.inner = vars(module).get(name)  # what other code had set there
        self._refer_to(module)
        parameters = self.__signature__.parameters.values()
        self.names = tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"reference": self.__self__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._refer_to(state["reference"])

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.within(self, self.__self__, arguments, keywords)

    def __getattr__(self, name: str) -> Any:
        """Tools read a method's other attributes too, but must not unwrap this one."""
        if name == "__wrapped__" or not name.startswith("__") or "reference" not in vars(self):
            raise AttributeError(name)
        return getattr(getattr(type(self.__self__), self.__name__), name)

    @property
    def __self__(self) -> Any:
        module = self.reference()
        if module is None:
            raise ReferenceError(
                "this forward's model is gone: keep the model, not only its forward"
            )
        return module

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.method(self.__self__))

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps this, and binds it again."""

        def unbound(module: Module, /, *arguments: Any, **keywords: Any) -> Any:
            return self.within(self, module, arguments, keywords)

        functools.update_wrapper(unbound, getattr(type(self.__self__), self.__name__))
        vars(unbound)["__signature__"] = inspect.signature(vars(unbound).pop("__wrapped__"))
        return unbound

    def method(self, module: Module) -> Any:
        return self.inner or functools.partial(getattr(type(module), self.__name__), module)

    def by_name(self, arguments: Arguments, keywords: Keywords) -> Keywords:
        return dict(zip(self.names, arguments, strict=False)) | keywords

    def run(
        self, module: Module, arguments: Arguments, keywords: Keywords, changes: Keywords
    ) -> Any:
        """The method, with `changes` in the place of the arguments that have those names."""
        names = self.names[: len(arguments)]
        changed = [changes.get(name, x) for name, x in zip(names, arguments, strict=False)]
        keywords = keywords | {name: x for name, x in changes.items() if name not in names}
        return self.method(module)(*changed, *arguments[len(names) :], **keywords)

    def _refer_to(self, module: Module) -> None:
        self.reference = weakref.ref(module)


def attach(module: Module, name: str, within: Within, kind: type[StandIn] = StandIn) -> Any:
    """Returns the stand-in, which may have been there already."""
    if not isinstance(vars(module).get(_REPLICATE), StandIn):
        vars(module)[_REPLICATE] = StandIn(module, _REPLICATE, _replicate)
    if not isinstance(vars(module).get(name), StandIn):
        vars(module)[name] = kind(module, name, within)
    return vars(module)[name]


def detach(module: Module) -> None:
    """One that a later wrapper holds out of reach stays, and must know to only call through."""
    for name, held in list(vars(module).items()):
        if isinstance(held, StandIn) and name == held.__name__ and held.inner is None:
            del vars(module)[name]
        elif isinstance(held, StandIn):
            vars(module)[name] = held.inner or getattr(type(module), held.__name__).__get__(module)


def _replicate(stand_in: StandIn, module: Module, arguments: Arguments, keywords: Keywords) -> Any:
    """DataParallel copies a module's attributes, which would lead back to the original."""
    replica = stand_in.method(module)(*arguments, **keywords)
    copied = [x for x in vars(replica).values() if isinstance(x, StandIn)]
    detach(replica)
    for each in copied:
        attach(replica, each.__name__, each.within, type(each))
    return replica
