"""What the files that earlier releases wrote need in order to open."""

import functools
import gc
import importlib
import sys
from typing import Any

import torch
from torch.nn import Module

from fasterattn._adapters import activate, sdpa, textbook
from fasterattn._core import sparse_mask
from fasterattn._functional import attention

_MOVED = {
    "_activate": activate,
    "_attention": attention,
    "_sdpa": sdpa,
    "_sparse_mask": sparse_mask,
    "_textbook": textbook,
    "huggingface._configs": sys.modules[__name__],
    "huggingface._switching": sys.modules[__name__],
}
_SELECTION, _MEMORY = "_fasterattn_top_k", "_fasterattn_memory"


def keep_module_names() -> None:
    sys.modules.update({f"fasterattn.{name}": module for name, module in _MOVED.items()})
    # `torch.serialization.safe_globals` admits a class only under the name that a file gives it.
    sparse_mask.SparseMask.__module__ = "fasterattn._sparse_mask"
    # With its name, so that leaving a caller's own `safe_globals([SparseMask])` does not remove it.
    named = (sparse_mask.SparseMask, "fasterattn._sparse_mask.SparseMask")
    torch.serialization.add_safe_globals([named])


def __getattr__(name: str) -> Any:
    if name == "register":
        return importlib.import_module("fasterattn.huggingface").register
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class Memory:
    """On each Hugging Face model of a pickle: `names` has each config's earlier implementation."""


class Selection:
    """On each module of a pickled Hugging Face model: its `top_k`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Nothing in the pickle leads from here to the model. But the modules that hold this one
        exist already, and are the only ones that still lack their state."""
        vars(self).update(state)
        modules = [each for each in gc.get_objects() if issubclass(type(each), Module)]
        unfinished = [module for module in modules if _is_unfinished(module)]
        for module in unfinished:
            vars(module)["__setstate__"] = functools.partial(_finish, module, unfinished)


def _is_unfinished(module: Module) -> bool:
    return vars(module).keys() <= {"__setstate__"}


def _finish(module: Module, holders: list[Module], state: dict[str, Any]) -> None:
    from transformers import PreTrainedModel

    from fasterattn.huggingface import _adoption, _places

    del vars(module)["__setstate__"]
    module.__setstate__(state)
    _adoption.register()
    was_converted = _SELECTION in state
    for each in module.modules():
        if (selection := vars(each).pop(_SELECTION, None)) is not None:
            settings = {"top_k": selection.top_k}
            vars(each)[_places.PLACE] = _places.Place(_places.Family([]), settings, True)
    models = [each for each in holders if isinstance(each, PreTrainedModel)]
    if module in models and not any(map(_is_unfinished, models)):
        _adopt(module, was_converted)


def _adopt(model: Any, was_converted: bool) -> None:
    from fasterattn.huggingface import _adoption, _ownership, _places

    if not any(map(_places.place_of, model.modules())):  # another thread was loading it
        return
    memories = [vars(each).pop(_MEMORY) for each in model.modules() if _MEMORY in vars(each)]
    earlier = [pair for memory in memories for pair in memory.names]
    if was_converted and not memories:  # the first release kept no record
        default = model.get_correct_attn_implementation(None)
        earlier = [(config, default) for config in _ownership.within(model)]
    _adoption.adopt_as_it_is(model, earlier)
