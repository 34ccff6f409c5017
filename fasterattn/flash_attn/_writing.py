"""Writes rows to a cache that may be a view of a larger pool.

Inductor copies the whole pool for each write to such a view, but none for a write to the pool.
"""

import torch
from torch import Tensor

from fasterattn._core.torch_internals import base_of, example_of, is_always, run_while_tracing

Slots = tuple[Tensor, Tensor]  # the page of each row, and its place there


def put(cache: Tensor, slots: Slots, rows: Tensor) -> None:
    if torch.compiler.is_dynamo_compiling() and _is_one_node():
        _put_through_pool(cache, slots, rows)
    else:
        cache.index_put_(slots, rows)


@run_while_tracing
def _is_one_node() -> bool:
    """Dynamo cannot trace a view's offset, so it is told to leave that to the next stage."""
    torch.compiler.allow_in_graph(_put_through_pool)
    return not torch.compiler.is_exporting()


def _put_through_pool(cache: Tensor, slots: Slots, rows: Tensor) -> None:
    pool = base_of(cache)
    start = None if pool is None else _start_in(pool, cache)
    if pool is None or start is None:
        cache.index_put_(slots, rows)
        return
    heads, features = (torch.arange(n, device=cache.device) for n in cache.shape[2:])
    places = start + slots[0].long() * cache.stride(0) + slots[1].long() * cache.stride(1)
    places = places[..., None, None] + heads[:, None] * cache.stride(2) + features
    axes = zip(pool.stride(), pool.shape, strict=True)
    pool.index_put_(tuple(places // stride % size for stride, size in axes), rows)


def _start_in(pool: Tensor, cache: Tensor) -> int | None:
    """The cache's offset, made from the pool's strides: Inductor takes a symbolic one for 0."""
    offset = cache.storage_offset() - pool.storage_offset()
    if pool.dtype is not cache.dtype or not pool.is_contiguous() or example_of(pool.numel()) == 0:
        return None
    rest, start = example_of(offset), 0
    for stride in pool.stride():
        index, rest = divmod(rest, example_of(stride))
        start += index * stride
    return start if is_always(start == offset) else None
