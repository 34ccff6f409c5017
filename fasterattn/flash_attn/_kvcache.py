"""A step of generation: append to a KV cache, then attend to it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fasterattn._core import checks
from fasterattn._core.cache_step import Step
from fasterattn._core.fx import leaf
from fasterattn._core.problem import features_of
from fasterattn._core.settings import Precision, Settings
from fasterattn._functional.normalise import Cache, describe
from fasterattn._operators.forward_only import refusing_gradients
from fasterattn.flash_attn import _arguments, _pages, _rotary, _step
from fasterattn.flash_attn._arguments import BATCHED, PAGED


@leaf
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    top_k: int | None = None,
    precision: Precision = "highest",
    sinks: Tensor | None = None,
) -> Any:
    """Appends `k` and `v` to the caches in place, then attends to each sequence's keys there.

    The options are those of `flash_attn_func`. A backward pass raises.

    Args:
        q: `[B, L, H, E]`. Each sequence's last query is at the position of its last key.
        k_cache: `[rows, slots, Hkv, E]`; with `block_table`, `[pages, page size, Hkv, E]`.
        v_cache: Likewise. Unused slots of either may hold anything. Each may be rows of
            `fasterattn.quantize`, or in a 16-bit dtype under a float32 `q`.
        k: `[B, n, Hkv, E]`, in the dtype of `q`, to be rounded to the cache's form and written
            from slot `cache_seqlens` on.
        v: Likewise.
        rotary_cos: `[positions, rotary_dim / 2]`. Rotates `k` for the slots that it goes to, and
            `q` from the same position on; with no `causal` or window, all of `q` for that one.
        rotary_sin: Likewise.
        cache_seqlens: An int or `[B]`: where each sequence ends before the append, left padding
            included. It is not updated. None is the whole cache.
        cache_batch_idx: `[B]`: each sequence's row of the caches; by default its own index.
        cache_leftpad: `[B]`: each sequence's first slot.
        block_table: `[B, n]`: each sequence's pages, in order. Unused entries may hold anything.
        rotary_interleaved: Pair neighbouring features, as GPT-J does; or else halves, as Llama.
        num_splits: Has no effect: the kernels choose how to split the keys.
        return_softmax_lse: Also return the lse.

    Returns:
        The output `[B, L, H, Ev]`; or that and the lse `[B, H, L]`.
    """
    options = _arguments.score_options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, sinks, Settings(top_k, precision)
    )
    checks.integer("num_splits", num_splits, 0)
    interleaved = checks.flag("rotary_interleaved", rotary_interleaved)
    with_lse = checks.flag("return_softmax_lse", return_softmax_lse)
    _arguments.check_layout("q", q, BATCHED)
    layout = BATCHED if block_table is None else PAGED
    _pages.check_cache(q, k_cache, v_cache, layout, ("k_cache", "v_cache"))
    step = _placed(q, k_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    if k is not None or v is not None:
        _check_new(q, k_cache, v_cache, k, v, cache_seqlens)
        step = step._replace(key_cache=k_cache, value_cache=v_cache, key=k, value=v)
    if rotary_cos is not None or rotary_sin is not None:
        _rotary.check_tables(rotary_cos, rotary_sin, q, ("rotary_cos", "rotary_sin"))
        if k is None:
            raise ValueError("rotary_cos and rotary_sin apply only when k and v are appended")
        step = step._replace(
            query=q,
            cos=rotary_cos,
            sin=rotary_sin,
            interleaved=interleaved,
            queries_advance=options["causal"] or options["window"] is not None,
        )
    if options["window"] is not None and (left := options["window"][0]) is not None:
        behind = torch.sym_max(q.shape[1] + left - step.appended, 0)
        step = step._replace(behind=behind)
    query, keys, values = (x.transpose(1, 2) for x in (q, k_cache, v_cache))
    problem = describe(query, keys, values, **options, cache=Cache())
    names = "cache_batch_idx" if block_table is None else "block_table", "cache_seqlens"
    results = refusing_gradients(
        partial(_step.attend, problem, step, names, with_lse),
        (q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, problem.sinks, problem.alibi_slopes),
    )
    output = results[0].transpose(1, 2)
    return (output, _arguments.softmax_lse(results[1])) if with_lse else output


def _placed(q: Tensor, k_cache: Tensor, lengths: Any, rows: Any, leftpad: Any, table: Any) -> Step:
    """A step that only reads. A cache with no `block_table` has one page for each sequence."""
    batch, (pages, page_size) = q.shape[0], k_cache.shape[:2]
    if table is not None:
        if rows is not None:
            raise ValueError("cache_batch_idx cannot be combined with a block_table: index that")
        _pages.check_block_table(table, batch, "k_cache", k_cache)
    elif rows is not None:
        table = _per_sequence("cache_batch_idx", rows, q).unsqueeze(1)
    elif pages < batch:
        raise ValueError(f"k_cache has a batch of {pages}, expected at least that of q, {batch}")
    length = 0
    if isinstance(lengths, Tensor):
        lengths = _per_sequence("cache_seqlens", lengths, q)
    elif lengths is None:
        length = page_size if table is None else table.shape[1] * page_size
    else:
        lengths, length = None, checks.count("cache_seqlens", lengths, 0)
    leftpad = None if leftpad is None else _per_sequence("cache_leftpad", leftpad, q)
    return Step(pages, page_size, table, lengths, leftpad, length)


def _per_sequence(name: str, tensor: Any, q: Tensor) -> Tensor:
    checks.check_integers(name, tensor, q.device)
    if tensor.shape != q.shape[:1]:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, expected one value for each sequence of q, "
            f"[{q.shape[0]}]"
        )
    return tensor


def _check_new(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Any, v: Any, lengths: Any) -> None:
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        _arguments.check_layout(name, new, BATCHED, q)
        if new.dtype is not q.dtype:
            raise TypeError(f"{name} is {new.dtype}, expected the dtype of q, {q.dtype}")
        _pages.check_writable(f"{name}_cache", cache)
        expected = (q.shape[0], k.shape[1], cache.shape[2], features_of(cache))
        if new.shape != expected:
            raise ValueError(
                f"{name} has shape {list(new.shape)}, expected {list(expected)}: the batch of q, "
                f"the new tokens, and the nheads and headdim of {name}_cache"
            )
    if k_cache is v_cache and k is not v:
        raise ValueError("k_cache is v_cache, so k and v would be appended to the same slots")
    if lengths is None:
        raise ValueError("cache_seqlens must be given with k and v: it says where they go")
