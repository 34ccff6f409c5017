"""Remembers which attention implementation each config of a model named, and puts it back.

The name lives in the config, which several models may share, and nothing may be added to a config,
as it would be saved. So the memory lives on the models, and can be searched from here.
"""

import copy
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

_ATTRIBUTE = "_fasterattn_memory"


@dataclass(eq=False)
class Memory:
    """Each model has one. Those of a model and of the models within it share their list."""

    names: list[tuple[PreTrainedConfig, str | None]]

    def __post_init__(self) -> None:
        _ALIVE.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _ALIVE.add(self)


_ALIVE: weakref.WeakSet[Memory] = weakref.WeakSet()


def remember(model: PreTrainedModel, ours: str) -> None:
    """Before a switch to `ours`. A config that is switched already keeps its earlier name."""
    configs = {id(config): config for module in model.modules() for config in _configs(module)}
    earlier = {id(config): name for memory in _ALIVE for config, name in memory.names}
    names = vars(model)[_ATTRIBUTE].names if is_remembered(model) else []
    names[:] = [entry for entry in names if id(entry[0]) not in configs]
    for key, config in configs.items():
        name = config._attn_implementation
        names.append((config, earlier.get(key, name) if name == ours else name))
    _keep(model, names)


def remember_defaults(model: PreTrainedModel) -> None:
    """For a model that was switched with no memory: what transformers would choose for it."""
    names: dict[int, tuple[PreTrainedConfig, str | None]] = {}
    for each in _models(model):  # the innermost model that holds a config has the last word
        name = each.get_correct_attn_implementation(None)
        names |= {id(c): (c, name) for module in each.modules() for c in _configs(module)}
    _keep(model, list(names.values()))


def is_remembered(model: PreTrainedModel) -> bool:
    return _ATTRIBUTE in vars(model)


def is_part(model: PreTrainedModel, root: Module) -> bool:
    """Whether it was switched as a part of a model that `root` does not hold."""
    return is_remembered(model) and any(
        memory.names is vars(model)[_ATTRIBUTE].names for memory in _outside(root)
    )


def restore(model: PreTrainedModel, root: Module, ours: str) -> None:
    """Leaves alone a config that has left `ours` since, or that a switched model still needs."""
    memories = [vars(each).pop(_ATTRIBUTE) for each in _models(model) if is_remembered(each)]
    _ALIVE.difference_update(memories)
    names = [entry for memory in memories for entry in memory.names]
    needed = {id(config) for memory in _outside(root) for config, _ in memory.names}
    if any(id(config) in needed for config, _ in names):
        copies: dict[int, Any] = {}
        names = [(copy.deepcopy(config, copies), name) for config, name in names]
        for attributes in map(vars, model.modules()):
            for key, value in attributes.items():
                if isinstance(value, PreTrainedConfig):
                    attributes[key] = copies.get(id(value), value)
    for config, name in names:
        if config._attn_implementation == ours:
            config._attn_implementation_internal = name


def _keep(model: PreTrainedModel, names: list[tuple[PreTrainedConfig, str | None]]) -> None:
    for each in _models(model):
        vars(each)[_ATTRIBUTE] = Memory(names)


def _outside(root: Module) -> set[Memory]:
    return set(_ALIVE) - {vars(model).get(_ATTRIBUTE) for model in _models(root)}


def _models(root: Module) -> list[PreTrainedModel]:
    return [module for module in root.modules() if isinstance(module, PreTrainedModel)]


def _configs(holder: object) -> Iterator[PreTrainedConfig]:
    """Those among its attributes, and theirs."""
    for value in vars(holder).values():
        if isinstance(value, PreTrainedConfig):
            yield value
            yield from _configs(value)
