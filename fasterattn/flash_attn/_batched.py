"""The functions for a batch of sequences of one length."""

from typing import Any

from torch import Tensor

from fasterattn._core.fx import leaf
from fasterattn._core.settings import Precision, Settings
from fasterattn._functional.attention import attention
from fasterattn.flash_attn import _arguments
from fasterattn.flash_attn._arguments import BATCHED, score_options, training_options


@leaf
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    """Attention in FlashAttention's layout. The last query is at the position of the last key.

    Args:
        q: `[B, L, H, E]`.
        k: `[B, S, Hkv, E]`; `Hkv` divides `H`.
        v: `[B, S, Hkv, Ev]`.
        dropout_p: The probability of dropping a weight. Applies whenever it is not 0.
        softmax_scale: Multiplies the dot products; `1 / sqrt(E)` by default.
        causal: Hide the keys after each query's position.
        window_size: How many keys are visible on each side of that position; -1 is unbounded.
        softcap: Squash scores to `softcap * tanh(score / softcap)`; 0 leaves them.
        alibi_slopes: `[H]` or `[B, H]`. Subtract `slope * distance` from each score.
        deterministic: Has no effect, as the gradients always are.
        return_attn_probs: Also return the lse, and an empty tensor. Not with dropout.
        top_k: Keep only each query's best keys, as `fasterattn.attention` does.
        precision: `"high"` or `"low"` lets inference round, as in `fasterattn.attention`.
        sinks: `[H]`. One more logit in each softmax denominator, with no value.

    Returns:
        The output `[B, L, H, Ev]`; or that, the lse `[B, H, L]` and an empty tensor. A query that
        sees no key gives zeros, and an lse of `+inf`.
    """
    options = score_options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, sinks, Settings(top_k, precision)
    )
    options |= training_options(dropout_p, deterministic, return_attn_probs)
    return _attend(q, k, v, ("k", "v"), options)


@leaf
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
    """`flash_attn_func` with the keys and values in one tensor, `[B, S, 2, Hkv, E]`."""
    options = score_options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, sinks, Settings(top_k, precision)
    )
    options |= training_options(dropout_p, deterministic, return_attn_probs)
    k, v = _arguments.unstacked("kv", kv, 2, BATCHED)
    return _attend(q, k, v, ("k in kv", "v in kv"), options)


@leaf
def flash_attn_qkvpacked_func(
    qkv: Tensor,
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
    """`flash_attn_func` with the queries, keys and values in one tensor, `[B, L, 3, H, E]`."""
    options = score_options(
        softmax_scale, causal, window_size, softcap, alibi_slopes, sinks, Settings(top_k, precision)
    )
    options |= training_options(dropout_p, deterministic, return_attn_probs)
    q, k, v = _arguments.unstacked("qkv", qkv, 3, BATCHED)
    return _attend(q, k, v, ("k in qkv", "v in qkv"), options)


def _attend(q: Any, k: Any, v: Any, names: tuple[str, str], options: dict[str, Any]) -> Any:
    q, k, v = _arguments.operands(q, k, v, BATCHED, names)
    _arguments.check_batch(names[0], k, q)
    # An offset that nothing reads would keep the call off the short cut.
    if options["causal"] or options["window"] or options["alibi_slopes"] is not None:
        options["query_offset"] = k.shape[1] - q.shape[1]
    results = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)
    if options["return_lse"]:
        return _arguments.with_attn_probs(results[0].transpose(1, 2), results[1])
    return results.transpose(1, 2)
