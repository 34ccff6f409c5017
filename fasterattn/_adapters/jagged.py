"""Attention on jagged nested tensors, whose values and offsets already are a packed batch."""

from typing import Any

import torch
from torch import Tensor

from fasterattn._adapters.common import require
from fasterattn._core import checks
from fasterattn._core.torch_internals import is_ragged, known_lengths
from fasterattn._functional.attention import varlen_attention


def jagged_attention(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, enable_gqa: bool, **options: Any
) -> Tensor:
    """Operands are `[B, H, ragged, E]` or `[B, ragged, E]`. The result is ragged like `query`."""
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

    shortest, longest = known_lengths(queries)
    output = varlen_attention(
        packed[0], packed[1], packed[2], queries.offsets(), keys.offsets(),
        max_seqlen_q=longest, max_seqlen_k=known_lengths(keys)[1],
        causal=is_causal, **options,
    )  # fmt: skip
    # The same offsets give the same ragged dimension, so that a residual can be added.
    nested = torch.nested.nested_tensor_from_jagged(
        output if query.dim() == 4 else output[:, 0],
        queries.offsets(),
        min_seqlen=shortest,
        max_seqlen=longest,
    )
    return nested.transpose(1, 2) if query.dim() == 4 else nested


def _tokens_first(name: str, operand: Any, query: Tensor) -> Any:
    """`[B, ragged, H, E]` or `[B, ragged, E]`, with no holes between the sequences."""
    if not isinstance(operand, Tensor) or operand.layout is not torch.jagged:
        raise TypeError(
            f"{name} is not a jagged nested tensor: if one of query, key and value is nested, all "
            "three must be, with layout=torch.jagged"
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
