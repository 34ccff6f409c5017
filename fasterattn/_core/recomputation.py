"""Lets code that activation checkpointing runs again see what its first run saw.

The second run comes in the backward pass, when a `with` block or a model's call may have ended and
a setting may have changed. It is known by what starts it: the backward of an autograd function in
the reentrant kind, and the unpacking of a saved tensor in the other.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fasterattn._core import torch_internals

_Value = TypeVar("_Value")
_KEY = "fasterattn"  # in the metadata of an autograd node


class Region:
    """Some code under one checkpoint."""

    def __init__(self) -> None:
        self.values: dict[int, list[Any]] = {}  # by their owner's id, in the order of the calls
        self.turns = Counter[int]()
        # What to run it again within. It may change only torch's own state of the thread, which
        # autograd puts back after each node.
        self.context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    def before_node(self, _: object) -> None:
        self.turns.clear()
        self.context().__enter__()


class _Unpacking(threading.local):
    region: Region | None = None


_unpacking = _Unpacking()


class _Unpack:
    """Takes the place of a checkpoint's unpack hook, until the checkpoint removes it."""

    def __init__(self, hook: Callable[[Any], Any]) -> None:
        self.hook, self.region = hook, Region()

    def __call__(self, packed: Any) -> Any:
        before, _unpacking.region = _unpacking.region, self.region
        self.region.turns.clear()
        try:
            with self.region.context():
                return self.hook(packed)
        finally:
            _unpacking.region = before


def as_in_first_run(owner: object, value: _Value) -> _Value:
    """`value`; or, while a checkpoint runs this call of `owner` again, the one that it had then."""
    if torch.compiler.is_compiling():  # a graph is repeated, not the Python
        return value
    key, node = id(owner), torch_internals.running_node()
    if node is not None:
        repeated = _unpacking.region or node.metadata.get(_KEY)
        if repeated is not None and (values := repeated.values.get(key)):
            value = values[repeated.turns[key] % len(values)]
            repeated.turns[key] += 1
    for region in enclosing_regions():
        region.values.setdefault(key, []).append(value)
    return value


def enclosing_regions() -> list[Region]:
    regions = [_region_of(node) for node in torch_internals.functions_in_forward()]
    if hooks := torch_internals.saving_hooks():
        hooks = [(pack, _Unpack(x) if _is_of_checkpoint(x) else x) for pack, x in hooks]
        torch_internals.replace_saving_hooks(hooks)
        regions += [unpack.region for _, unpack in hooks if isinstance(unpack, _Unpack)]
    return regions


def _is_of_checkpoint(hook: object) -> bool:
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"


def _region_of(node: Any) -> Region:
    if _KEY not in node.metadata:
        node.metadata[_KEY] = region = Region()
        node.register_prehook(region.before_node)
    return node.metadata[_KEY]
