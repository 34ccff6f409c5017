"""The functions for sequences that are packed end to end."""

from functools import partial
from typing import Any

from torch import Tensor

from fasterattn._core import checks
from fasterattn._core.cache_step import Step
from fasterattn._core.fx import leaf
from fasterattn._core.settings import Precision, Settings
from fasterattn._functional.attention import varlen_attention
from fasterattn._functional.normalise import Cache, Packing, describe
from fasterattn._operators.forward_only import refusing_gradients
from fasterattn.flash_attn import _arguments, _pages, _step
from fasterattn.flash_attn._arguments import PACKED, PAGED, score_options, training_options


@leaf
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    top_k: int | None = None,
    precision: Precision = "highest",
    sinks: Tensor | None = None,
) -> Any:
    """`flash_attn_func` within each sequence of a packed batch.

    Args:
        q: `[query tokens, H, E]`.
        k: `[key tokens, Hkv, E]`; with `block_table`, `[pages, page size, Hkv, E]`.
        v: Likewise.
        cu_seqlens_q: `[sequences + 1]`: where each sequence's queries start, from 0, and where the
            last one ends.
        cu_seqlens_k: The same for keys. With `block_table`, only the lengths that it gives matter.
        max_seqlen_q: A bound on one sequence's queries.
        max_seqlen_k: The same for keys.
        alibi_slopes: `[H]` or `[sequences, H]`.
        block_table: `[sequences, n]`: each sequence's pages, in order. There is then no dropout,
            and a backward pass raises.

    Returns:
        The output `[query tokens, H, Ev]`; or that, the lse `[H, query tokens]` and an empty
        tensor.
    """
    options = score_options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, sinks, Settings(top_k, precision)
    )
    options |= training_options(dropout_p, deterministic, return_attn_probs)
    packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is not None:
        return _attend_to_pages(q, k, v, block_table, packing, options)
    return _attend(q, k, v, ("k", "v"), packing, options)


@leaf
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    top_k: int | None = None,
    precision: Precision = "highest",
    sinks: Tensor | None = None,
) -> Any:
    """`flash_attn_varlen_func` with the keys and values in one tensor, `[tokens, 2, Hkv, E]`."""
    options = score_options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, sinks, Settings(top_k, precision)
    )
    options |= training_options(dropout_p, deterministic, return_attn_probs)
    k, v = _arguments.unstacked("kv", kv, 2, PACKED)
    packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _attend(q, k, v, ("k in kv", "v in kv"), packing, options)


@leaf
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    top_k: int | None = None,
    precision: Precision = "highest",
    sinks: Tensor | None = None,
) -> Any:
    """`flash_attn_varlen_func` with all three operands in one tensor, `[tokens, 3, H, E]`."""
    options = score_options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, sinks, Settings(top_k, precision)
    )
    options |= training_options(dropout_p, deterministic, return_attn_probs)
    q, k, v = _arguments.unstacked("qkv", qkv, 3, PACKED)
    checks.check_offsets("cu_seqlens", cu_seqlens, q.device)
    longest = checks.count("max_seqlen", max_seqlen, 0)
    packing = Packing(cu_seqlens, cu_seqlens, longest, longest)
    return _attend(q, k, v, ("k in qkv", "v in qkv"), packing, options)


def _attend(
    q: Any, k: Any, v: Any, names: tuple[str, str], packing: Packing, options: dict[str, Any]
) -> Any:
    q, k, v = _arguments.operands(q, k, v, PACKED, names)
    results = varlen_attention(q, k, v, **packing._asdict(), **options)
    if options["return_lse"]:
        return _arguments.with_attn_probs(results[0], results[1].t())
    return results


def _attend_to_pages(
    q: Any, k: Any, v: Any, block_table: Any, packing: Packing, options: dict[str, Any]
) -> Any:
    if options["dropout_p"] > 0:
        raise ValueError(f"dropout_p must be 0 with a block_table, got {options['dropout_p']}")
    _arguments.check_layout("q", q, PACKED)
    _pages.check_cache(q, k, v, PAGED, ("k", "v"))
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = packing
    checks.check_offset_pair(cu_seqlens_q, cu_seqlens_k, q.device)
    _pages.check_block_table(block_table, cu_seqlens_q.shape[0] - 1, "k", k)
    lengths = cu_seqlens_k.diff()
    step = Step(k.shape[0], k.shape[1], block_table, lengths)
    if options["window"] is not None and (left := options["window"][0]) is not None:
        unseen = lengths.long() - cu_seqlens_q.diff().clamp(min=0) - left
        step = step._replace(leftpad=unseen.clamp(min=0))
    cache = Cache(
        query_starts=cu_seqlens_q.long().contiguous(),
        max_queries=None if max_seqlen_q is None else checks.count("max_seqlen_q", max_seqlen_q, 0),
        max_keys=None if max_seqlen_k is None else checks.count("max_seqlen_k", max_seqlen_k, 0),
    )
    with_lse = options.pop("return_lse")
    query, key, value = q.transpose(0, 1)[None], k.transpose(1, 2), v.transpose(1, 2)
    problem = describe(query, key, value, **options, cache=cache)
    attend = partial(_step.attend, problem, step, ("block_table", "cu_seqlens_k"), with_lse)
    inputs = q, k, v, problem.sinks, problem.alibi_slopes
    output, *lse = (x[0] for x in refusing_gradients(attend, inputs))
    output = output.transpose(0, 1)
    return _arguments.with_attn_probs(output, lse[0]) if lse else output
