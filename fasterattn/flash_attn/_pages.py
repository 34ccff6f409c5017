"""Checks a KV cache `[pages, page size, Hkv, E]`, and appends to it."""

from typing import Any

import torch
from torch import Tensor

from fasterattn._core import checks
from fasterattn._core.cache_step import Step
from fasterattn._core.eager import is_plain
from fasterattn._core.quantised import stored_as
from fasterattn._core.strides import unexpanded
from fasterattn._core.torch_internals import is_exporting_to_onnx
from fasterattn._functional import sharding
from fasterattn._operators import cache_ranges
from fasterattn.flash_attn import _arguments
from fasterattn.flash_attn._writing import put

_SMALLEST_PAGE = 16


def check_cache(
    q: Tensor, keys: Any, values: Any, layout: _arguments.Layout, names: tuple[str, str]
) -> None:
    _arguments.check_keys(q, keys, values, layout, names)
    for name, cache in zip(names, (keys, values), strict=True):
        if cache.stride(3) != 1 and cache.shape[3] > 1 and cache.numel() > 0:
            raise ValueError(
                f"{name} is read in place, so its last axis must be contiguous; got a stride of "
                f"{cache.stride(3)}"
            )
    if sharding.is_sharded((q, keys, values)):
        raise TypeError(f"with a KV cache, q, {names[0]} and {names[1]} cannot be DTensors")
    if is_exporting_to_onnx():
        raise NotImplementedError(
            "a KV cache cannot be exported to ONNX, which changes no input in place: pass the past "
            "keys and values to fasterattn.attention"
        )


def check_writable(name: str, cache: Tensor) -> None:
    """torch would refuse these too, but only after the other cache had changed."""
    if torch.compiler.is_compiling():
        return
    if cache.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{name} was made under inference_mode, and can be appended to only there")
    if 0 in cache.stride() and unexpanded(cache).shape != cache.shape:
        raise ValueError(
            f"{name} is expanded, so several of its slots are one in memory; clone it to append"
        )


def check_block_table(table: Any, sequences: int, cache_name: str, cache: Tensor) -> None:
    checks.check_integers("block_table", table, cache.device)
    if table.dim() != 2 or table.shape[0] != sequences:
        raise ValueError(
            f"block_table has shape {list(table.shape)}, expected a row of pages for each "
            f"sequence, ({sequences}, max_num_blocks_per_seq)"
        )
    if cache.shape[1] < _SMALLEST_PAGE:
        raise ValueError(
            f"{cache_name} has shape {list(cache.shape)}, expected ({', '.join(_arguments.PAGED)}) "
            f"with a page_block_size of at least {_SMALLEST_PAGE}"
        )


def append(step: Step, table: Tensor, places: Tensor) -> None:
    """Writes the step's keys and values at `places`, int64 `[B, n]`, along each row's pages.

    Where `cache_ranges.of` cannot raise, a token with a bad place or page is left out.
    """
    k_cache, v_cache, k, v = step.key_cache, step.value_cache, step.key, step.value
    assert k_cache is not None and v_cache is not None and k is not None and v is not None
    k, v = _as_rows_of(k_cache, k, step), _as_rows_of(v_cache, v, step)
    pages, page_size = step.pages, step.page_size
    if cache_ranges.are_checked(table):
        slots = table.gather(1, places // page_size), places % page_size
        put(k_cache, slots, k)
        put(v_cache, slots, v)
        return
    room = table.shape[1] * page_size
    if places.numel() == 0 or pages == 0 or room == 0:
        return
    inside = places.clamp(0, room - 1)
    page = table.gather(1, inside // page_size).flatten()
    real_page = page.clamp(0, pages - 1)
    is_good = (inside == places).flatten() & (real_page == page)
    # A scatter writes every token somewhere. So a bad one repeats a good one's write; and if there
    # is no good one, they all put back what one slot holds.
    tokens = torch.arange(is_good.shape[0], device=is_good.device)
    source = torch.where(is_good, tokens, is_good.int().argmax())
    slots = real_page[source], (inside % page_size).flatten()[source]
    has_good = is_good.any()
    for cache, new in ((k_cache, k), (v_cache, v)):
        put(cache, slots, torch.where(has_good, new.flatten(0, 1)[source], cache[slots]))


def _as_rows_of(cache: Tensor, new: Tensor, step: Step) -> Tensor:
    """In the cache's form, and in memory that the append does not change."""
    rows = stored_as(new, cache.dtype)
    return step.apart_from_caches(rows) if is_plain((rows,)) else rows
