"""The KV caches that `compare --mode generate` tries."""

from functools import partial
from typing import Any

import torch

from fasterattn.cli._request import Request
from fasterattn.cli._task import Task
from fasterattn.huggingface import Cache

_NARROW = {"bfloat16": torch.bfloat16, "int8": torch.int8}


def tasks_by_cache(request: Request, task: Task) -> dict[str, Task]:
    """By the name of the dtype that each stores, for those that the model takes."""
    if request.mode != "generate" or task.kind != "decoder":
        return {}
    dtypes = {str(request.dtype).removeprefix("torch."): None} | {
        name: dtype for name, dtype in _NARROW.items() if dtype.itemsize < request.dtype.itemsize
    }
    return {
        name: task._replace(new_cache=partial(Cache, task.model.config, dtype))
        for name, dtype in dtypes.items()
        if _is_taken(task.model, dtype)
    }


def bytes_held(output: Any) -> int | None:
    """By the keys and values of the cache in a model's output."""
    cache = output.get("cache", output.get("past_key_values"))
    layers = getattr(cache, "layers", ())
    held = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
    return sum(x.nbytes for x in held if x is not None) or None


def _is_taken(model: Any, dtype: torch.dtype | None) -> bool:
    try:
        Cache(model.config, dtype)
    except ValueError:
        return False
    return bool(model._supports_default_dynamic_cache())
