"""Attention on nested tensors. The values and offsets of jagged ones already are a packed batch."""

from typing import Any

import torch
from torch import Tensor

from fasterattn._adapters.common import check_ungrouped, require
from fasterattn._core import checks
from fasterattn._core.torch_internals import is_ragged, jagged_like, known_lengths
from fasterattn._functional.attention import attention, varlen_attention


def jagged_attention(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, enable_gqa: bool, **options: Any
) -> Tensor:
    """Operands are `[B, H, ragged, E]` or `[B, ragged, E]`. The result is ragged like `query`."""
    if all(_is_nested(x, torch.strided) for x in (query, key, value)):
        return _one_by_one(query, key, value, is_causal, enable_gqa, options)
    if all(
        _is_nested(x, torch.jagged) and x.dim() > 3 and is_ragged(x, 1) for x in (query, key, value)
    ):
        return _within_each_token(query, key, value, is_causal, options)
    queries = _tokens_first("query", query, query)
    keys, values = _tokens_first("key", key, query), _tokens_first("value", value, query)
    _require_same_lengths(keys, values, "key and value must hold sequences of the same lengths")
    if checks.flag("is_causal", is_causal):
        # torch's own kernels disagree on the alignment when the lengths differ.
        _require_same_lengths(
            queries, keys, "is_causal needs each nested query to be as long as its key"
        )
    packed = [x.values() if x.dim() == 4 else x.values()[:, None] for x in (queries, keys, values)]
    heads, key_heads = packed[0].shape[1], max(packed[1].shape[1], packed[2].shape[1])
    if not enable_gqa and heads != key_heads and heads != 1 and key_heads != 1:
        raise ValueError(
            f"key and value have {key_heads} heads, expected the query's {heads} or 1; pass "
            "enable_gqa=True for grouped heads"
        )

    if not query.is_cpu:  # these go stale if the offsets are edited, and a CPU has no use for them
        options.update(max_seqlen_q=known_lengths(queries)[1], max_seqlen_k=known_lengths(keys)[1])
    starts = queries.offsets(), keys.offsets()
    output = varlen_attention(
        packed[0], packed[1], packed[2], *starts, causal=is_causal, **options
    ).contiguous()
    # The same offsets give the same ragged dimension, so that a residual can be added.
    nested = jagged_like(queries, output if query.dim() == 4 else output[:, 0])
    return nested.transpose(1, 2) if query.dim() == 4 else nested


def _one_by_one(
    query: Any, key: Any, value: Any, is_causal: bool, enable_gqa: bool, options: dict[str, Any]
) -> Tensor:
    """The strided layout, whose tensors may differ in any size."""
    counts = [x.size(0) for x in (query, key, value)]
    if len(set(counts)) != 1:
        raise ValueError(f"query, key and value hold {counts} tensors, expected the same number")
    outputs = []
    for q, k, v in zip(query.unbind(), key.unbind(), value.unbind(), strict=True):
        if not enable_gqa:
            check_ungrouped(q, k, v, "pass enable_gqa=True for grouped heads")
        q, k, v = q[None], k[None], v[None]  # `attention` groups heads only from rank 4
        outputs.append(attention(q, k, v, causal=is_causal, query_offset=0, **options).squeeze(0))
    return torch.nested.as_nested_tensor(outputs)


def _within_each_token(
    query: Any, key: Any, value: Any, is_causal: bool, options: dict[str, Any]
) -> Tensor:
    """In `[B, ragged, ..., L, E]`, the ragged axis is only one more batch axis."""
    dense = query.values(), key.values(), value.values()
    check_ungrouped(*dense, "these are ragged in a batch axis, and not in their length")
    return jagged_like(query, attention(*dense, causal=is_causal, query_offset=0, **options))


def _is_nested(operand: Any, layout: torch.layout) -> bool:
    return isinstance(operand, Tensor) and operand.is_nested and operand.layout is layout


def _tokens_first(name: str, operand: Any, query: Tensor) -> Any:
    """`[B, ragged, H, E]` or `[B, ragged, E]`, with no holes between the sequences."""
    if not _is_nested(operand, torch.jagged):
        raise TypeError(
            f"{name} is not a jagged nested tensor: if one of query, key and value is nested, all "
            "three must be, with one layout"
        )
    nested: Any = operand
    rank = nested.dim()
    if rank not in (3, 4) or not is_ragged(nested, rank - 2):
        raise ValueError(
            f"{name} has shape {list(nested.shape)}, expected [batch, heads, ragged length, "
            "features] or [batch, ragged length, features]"
        )
    if rank != query.dim() or nested.shape[0] != query.shape[0]:
        raise ValueError(
            f"{name} has shape {list(nested.shape)}, expected the rank and the batch size of the "
            f"query, {list(query.shape)}"
        )
    nested = nested.transpose(1, 2) if rank == 4 else nested
    return nested if nested.lengths() is None else nested.contiguous()


def _require_same_lengths(first: Any, second: Any, message: str) -> None:
    if first.offsets() is not second.offsets():
        require(first.offsets() == second.offsets(), message)
