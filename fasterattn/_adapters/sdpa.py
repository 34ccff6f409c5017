"""`torch.nn.functional.scaled_dot_product_attention`, on fasterattn's kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from fasterattn._adapters.common import check_ungrouped, head_count
from fasterattn._adapters.jagged import jagged_attention
from fasterattn._core import checks
from fasterattn._core.errors import ArgumentError
from fasterattn._core.fx import REFUSALS, recorded
from fasterattn._core.settings import EXACT, HIGHEST, Precision, Settings
from fasterattn._core.sparse_mask import SparseMask
from fasterattn._core.torch_internals import may_autocast
from fasterattn._functional.attention import attention
from fasterattn._functional.normalise import autocast
from fasterattn._operators import short_cut

# What torch calls these arguments of `attention`.
_TORCH_NAMES = {"mask": "attn_mask", "bias": "attn_mask", "causal": "is_causal"}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    top_k: int | None = None,
    precision: Precision = "highest",
) -> Tensor:
    """torch's function of this name, with its arguments and results, plus `top_k` and `precision`.

    Args:
        query: `[..., H, L, E]`, or a jagged nested tensor.
        key: `[..., Hk, S, E]`.
        value: `[..., Hv, S, Ev]`.
        attn_mask: Bool (True = attend) or added to the scores, broadcasting to `[..., H, L, S]`;
            or `causal_lower_right` or `causal_upper_left` of `torch.nn.attention.bias`.
        dropout_p: The probability of dropping a weight. Applies whenever it is not 0.
        is_causal: Query `i` sees keys `0..i`. Combines with `attn_mask`.
        scale: Multiplies the dot products; `1 / sqrt(E)` by default.
        enable_gqa: Let `Hk` and `Hv` be any divisors of `H`.
        top_k: Keep the visible keys that score at least the k-th largest score, ties included.
        precision: `"high"` or `"low"` lets inference round, as in `fasterattn.attention`.
    """
    settings = EXACT if top_k is None and precision is HIGHEST else Settings(top_k, precision)
    given = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    try:
        return run(*given, settings=settings, backend=None)
    except REFUSALS:  # as `leaf` would, but with no call in between
        if (proxy := recorded(scaled_dot_product_attention, *given, **settings._asdict())) is None:
            raise
        return proxy


def run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    settings: Settings,
    backend: str | None,
) -> Tensor:
    """`scaled_dot_product_attention` on a chosen backend."""
    added_batch = False
    if _have_equal_heads(query, key, value):
        is_simple = attn_mask is backend is settings.top_k is None and type(dropout_p) is float
        if is_simple and not dropout_p:
            output = short_cut.attention(
                query, key, value, None, None, is_causal, 0, scale, settings.precision
            )
            if output is not None:
                return output
    else:
        if any(isinstance(x, Tensor) and x.is_nested for x in (query, key, value)):
            if attn_mask is not None:
                raise ValueError("attn_mask must be None with nested tensors, as in torch")
            return jagged_attention(
                query, key, value, is_causal, enable_gqa,
                dropout_p=dropout_p, scale=scale, backend=backend, **settings._asdict(),
            )  # fmt: skip
        if enable_gqa:
            key, value = _grouped(query, key, value)
            # `attention` groups heads only from rank 4.
            if max(query.dim(), key.dim(), value.dim()) == 3:
                query, added_batch = query[None], True
        else:
            check_ungrouped(query, key, value, "pass enable_gqa=True for grouped heads")

    mask, bias, query_offset = None, None, 0
    if attn_mask is not None:
        if not isinstance(attn_mask, Tensor):
            if not isinstance(attn_mask, SparseMask):
                checks.check_tensor("attn_mask", attn_mask)
            mask = attn_mask
        elif type(attn_mask) is not Tensor and hasattr(attn_mask, "seq_len_kv"):
            query_offset, is_causal = _causal_bias_offset(attn_mask, query, key, is_causal), True
        elif attn_mask.dtype is torch.bool:
            mask = attn_mask
        else:
            bias = _additive(attn_mask, query)
    try:
        output = attention(
            query, key, value, mask=mask, bias=bias, causal=is_causal, query_offset=query_offset,
            scale=scale, dropout_p=dropout_p, backend=backend, **settings._asdict(),
        )  # fmt: skip
    except ArgumentError as error:
        error.rename(_TORCH_NAMES)
        raise
    if added_batch:
        return output.squeeze(0).contiguous()
    if output.is_contiguous() is True:  # a proxy of torch.fx has no truth value
        return output
    if _torch_fuses(query, key, value, attn_mask, dropout_p, enable_gqa):
        return output
    return output.contiguous()  # as from torch's math backend: callers `view` it


def _have_equal_heads(query: Any, key: Any, value: Any) -> bool:
    """The common case, told apart as cheaply as can be."""
    if not (type(query) is type(key) is type(value) is Tensor):
        return False
    if query.is_nested or key.is_nested or value.is_nested:
        return False
    q, k, v = query.shape, key.shape, value.shape
    return len(q) == len(k) == len(v) > 2 and q[-3] == k[-3] == v[-3]


def _torch_fuses(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, dropout_p: float, enable_gqa: bool
) -> bool:
    """Whether torch has a fused kernel for the call, and so lays its output out like the query."""
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]):
        return False
    if not (enable_gqa or q[1] == k[1]) or query.stride(3) != 1:
        return False
    if type(attn_mask) is Tensor and (attn_mask.requires_grad or attn_mask.dim() not in (2, 4)):
        return not query.is_cpu
    return (q[3] == v[3] and not dropout_p) or not query.is_cpu


def _grouped(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values with one number of heads. Copied only if they came with two."""
    checks.check_tensor("query", query)
    heads = head_count(query)
    for name, operand in (("key", key), ("value", value)):
        checks.check_tensor(name, operand)
        count = head_count(operand)
        if count != heads and (count == 0 or heads % count != 0):
            raise ValueError(f"{name} has {count} heads, expected a divisor of the query's {heads}")
    key_heads, value_heads = head_count(key), head_count(value)
    if key_heads == value_heads or key_heads == 1 or value_heads == 1:
        return key, value
    common = math.lcm(int(key_heads), int(value_heads))
    if key_heads != common:
        key = key.repeat_interleave(common // key_heads, -3)
    if value_heads != common:
        value = value.repeat_interleave(common // value_heads, -3)
    return key, value


def _additive(attn_mask: Tensor, query: Tensor) -> Tensor:
    dtype = query.dtype
    if may_autocast():
        attn_mask, dtype = autocast(attn_mask), autocast(query.new_empty(0)).dtype
    if attn_mask.dtype is not dtype and attn_mask.dtype is not torch.float32:
        raise TypeError(
            f"attn_mask is {attn_mask.dtype}, expected bool, float32 or the query's dtype, {dtype}"
        )
    return attn_mask


def _causal_bias_offset(attn_mask: Any, query: Tensor, key: Tensor, is_causal: bool) -> int:
    """Reads a `CausalBias`, which is told by its fields: importing its class loads the compiler."""
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
    queries, keys = attn_mask.seq_len_q, attn_mask.seq_len_kv
    lower_right = attn_mask.variant.name == "LOWER_RIGHT"
    # Like torch, take any other for plain `is_causal`, whatever lengths it was made for.
    if not lower_right or queries == keys:
        return 0
    if (queries, keys) != (query.shape[-2], key.shape[-2]):
        raise ValueError(
            f"attn_mask is a CausalBias for {queries} queries and {keys} keys, expected "
            f"{query.shape[-2]} and {key.shape[-2]}"
        )
    return keys - queries
