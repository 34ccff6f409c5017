"""A converted model's own copies of its configs, and what each named before."""

import copy
import gc
import weakref
from collections.abc import Iterator
from typing import Any

from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from fasterattn.huggingface._calls import NAME
from fasterattn.huggingface._places import place_of

Earlier = list[tuple[PreTrainedConfig, str | None]]  # see `Family`

# By their ids: those that a model was built on, and that its builder therefore holds too.
_handed_in = weakref.WeakValueDictionary[int, PreTrainedConfig]()


def note_use(config: PreTrainedConfig) -> None:
    _handed_in[id(config)] = config


def own(model: PreTrainedModel, known: Earlier | None = None) -> Earlier:
    """Copies the configs, unless they are copies that nothing else was built on."""
    earlier, copies = names_before(model, known), dict[int, Any]()
    place = place_of(model)
    kept = {id(config) for config, _ in place.family.earlier} if place else set()
    if all(id(config) in kept and id(config) not in _handed_in for config, _ in earlier):
        return earlier
    earlier = [(copy.deepcopy(config, copies), name) for config, name in earlier]
    for attributes in map(vars, model.modules()):
        for key, value in attributes.items():
            if isinstance(value, PreTrainedConfig):
                attributes[key] = copies[id(value)]
    return earlier


def names_before(model: PreTrainedModel, known: Earlier | None = None) -> Earlier:
    """A config that is ours already keeps the name that it had before."""
    families = {place.family for module in model.modules() if (place := place_of(module))}
    known = known or [pair for family in families for pair in family.earlier]
    names = {id(config): name for config, name in known}
    now = [(config, config._attn_implementation) for config in within(model)]
    return [(x, names.get(id(x), name) if name == NAME else name) for x, name in now]


def within(part: Module) -> list[PreTrainedConfig]:
    def held_by(holder: object) -> Iterator[PreTrainedConfig]:
        for value in vars(holder).values():
            if isinstance(value, PreTrainedConfig):
                yield value
                yield from held_by(value)

    return [*{id(x): x for module in part.modules() for x in held_by(module)}.values()]


def outermost_model(model: Any) -> Any:
    """The one that holds it, whose config must go on leading to its own; or else itself.

    No module knows its parent, so this looks at every model that is alive.
    """

    def holds(outer: Any, inner: Module) -> bool:
        children = [*vars(outer).get("_modules", {}).values()]  # another thread may be building it
        return any(x is inner or (x is not None and holds(x, inner)) for x in children)

    for each in [x for x in gc.get_objects() if issubclass(type(x), PreTrainedModel)]:
        model = each if holds(each, model) else model
    return model
