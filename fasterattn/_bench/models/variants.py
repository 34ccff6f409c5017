"""The ways in which a model can run on fasterattn."""

import copy
from functools import partial
from typing import Any, NamedTuple

import torch

from fasterattn._bench.errors import CommandError
from fasterattn._bench.models.request import Request
from fasterattn._bench.models.task import Task
from fasterattn._convert import convert
from fasterattn._core.settings import EXACT, Settings


class Variant(NamedTuple):
    settings: Settings = EXACT
    unpad: bool = False
    cache: str | None = None  # the dtype that our `Cache` stores; None for the model's own cache

    def applied(self, request: Request, task: Task) -> Task:
        """The task on a converted copy of its model, which shares the weights."""
        from fasterattn.huggingface import Cache

        model = _converted_copy(request.model, task.model, self.settings, self.unpad)
        if self.cache is None:
            return task._replace(model=model)
        dtype = None if self.cache == request.dtype_name else getattr(torch, self.cache)
        return task._replace(model=model, new_cache=partial(Cache, model.config, dtype))


def on_each_cache(request: Request, task: Task) -> list[Variant]:
    """In the model's dtype and each narrower one, if the model takes our cache."""
    from fasterattn.huggingface import Cache

    if task.kind != "decoder" or task.prompt is None:
        return []
    try:
        Cache(task.model.config)
    except ValueError:
        return []
    narrower = [
        x for x in ("bfloat16", "int8") if getattr(torch, x).itemsize < request.dtype.itemsize
    ]
    names = [request.dtype_name, *narrower] * task.model._supports_default_dynamic_cache()
    return [Variant(cache=name) for name in names]


def _converted_copy(name: str, model: Any, settings: Settings, unpad: bool) -> Any:
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    try:
        return convert(copy.deepcopy(model, shared), **settings._asdict(), unpad=unpad)
    except ValueError as error:
        classes = [type(module).__name__.lower() for module in model.modules()]
        if any("attention" in each or "attn" in each for each in classes):
            raise CommandError(str(error)) from None
        raise CommandError(
            f"{name} has no attention layers, so fasterattn cannot speed it up"
        ) from None
