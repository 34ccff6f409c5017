"""Attention in plain PyTorch. This is the definition that the kernels are tested against."""

import contextlib
import math

import torch
from torch import Tensor

from fasterattn._checks import check_sequences
from fasterattn._dropout import dropout_factors
from fasterattn._problem import Problem, score_dtype
from fasterattn._tile_bits import tiles_to_dense


def attention(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output [B, H, L, Ev] and the log-sum-exp [B, H, L]."""
    with without_autocast(problem.query):
        weights, lse = softmax(keep_top_k(scores(problem), problem.top_k), problem.sinks)
        if problem.seed is not None:
            weights = weights * dropout_factors(problem.seed, problem.dropout_p, weights)
        output = weights @ per_query_head(problem.value, problem)
    return _in_query_layout(output, problem), lse


def weights(problem: Problem) -> Tensor:
    """The weights [B, H, L, S], before dropout."""
    with without_autocast(problem.query):
        kept = keep_top_k(scores(problem), problem.top_k)
    return softmax(kept, problem.sinks)[0].to(problem.query.dtype)


def scores(problem: Problem) -> Tensor:
    """[B, H, L, S], -inf where the key is hidden."""
    query = problem.query.to(score_dtype(problem.query.dtype))
    result = problem.score_scale * (query @ per_query_head(problem.key, problem).mT)
    if problem.softcap is not None:
        result = problem.softcap * torch.tanh(result / problem.softcap)

    distance, visible = distances(problem)
    if problem.bias is not None:
        bias = problem.bias.to(result.dtype)
        result = result + bias
        visible = visible & (bias != -math.inf)
    if problem.alibi_slopes is not None:
        result = result - problem.alibi_slopes[:, None, None] * distance.abs()

    if problem.mask is not None:
        visible = visible & problem.mask
    if problem.tile_offsets is not None:
        visible = visible & tiles_to_dense(*problem.tiles(), result.shape[-2:])
    if problem.left is not None:
        visible = visible & (distance >= -problem.left)
    if problem.right is not None:
        visible = visible & (distance <= problem.right)
    return result.masked_fill(~visible, -math.inf)


def keep_top_k(scores: Tensor, top_k: int | None) -> Tensor:
    """Hides the scores below each row's k-th largest. Ties stay, and so does NaN."""
    if top_k is None or top_k >= scores.shape[-1]:
        return scores
    threshold = scores.detach().topk(top_k).values[..., -1:]
    return scores.masked_fill(scores < threshold, -math.inf)


def softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Weights and log-sum-exp; zeros and -inf, with no gradient, for a row that sees nothing."""
    sink = scores.new_full((), -math.inf) if sinks is None else sinks[:, None, None]
    logits = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], dim=-1)
    empty = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    shifted = logits - (largest := logits.detach().amax(-1, keepdim=True))
    lse = largest + shifted.logsumexp(-1, keepdim=True)
    return shifted.softmax(-1)[..., :-1].masked_fill(empty, 0), lse.masked_fill(empty, -math.inf)[
        ..., 0
    ]


def per_query_head(tensor: Tensor, problem: Problem) -> Tensor:
    """Keys or values, repeated for each query head of their group, in the scores' dtype."""
    group = problem.query.shape[1] // max(tensor.shape[1], 1)
    return tensor.to(score_dtype(tensor.dtype)).repeat_interleave(group, dim=1)


def distances(problem: Problem) -> tuple[Tensor, Tensor]:
    """[L, S]: how far each key lies after each query's position; whether they share a sequence."""
    rows = torch.arange(problem.query.shape[2], device=problem.query.device)
    keys = torch.arange(problem.key.shape[2], device=problem.query.device)
    if problem.query_starts is None or problem.key_starts is None:
        return keys - (rows[:, None] + problem.query_offset), rows.new_ones((), dtype=torch.bool)
    check_sequences(problem)
    # Counted from 1; tokens past the last sequence get len(starts), and see nothing.
    query_end = torch.searchsorted(problem.query_starts, rows, right=True)[:, None]
    key_end = torch.searchsorted(problem.key_starts, keys, right=True)
    last = len(problem.query_starts) - 1
    offset = (problem.key_starts - problem.query_starts)[query_end.clamp(max=last)]
    return keys - (rows[:, None] + offset), (query_end == key_end) & (query_end <= last)


def _in_query_layout(output: Tensor, problem: Problem) -> Tensor:
    query = problem.query
    if query.stride(2) > query.stride(1) > 0:
        return output.transpose(1, 2).contiguous().transpose(1, 2).to(query.dtype)
    return output.to(query.dtype)


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    if tensor.is_meta:
        return contextlib.nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)
