"""The reference in operators that ONNX has, and with no branch on a length.

An exported model holds L x S scores for each head, as torch's own attention does in ONNX.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fasterattn._core import hidden
from fasterattn._core.indices import PADDING
from fasterattn._core.problem import FULL_TILE, TILE, TILE_FIELDS, Problem
from fasterattn.backends import reference

_EMPTY_TILE = FULL_TILE - 1
_WORD_BITS = [1 << bit for bit in range(TILE - 1)] + [-(1 << (TILE - 1))]


def attention(problem: Problem) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. Dropout is the runtime's, not our hash."""
    problem = reference.without_cache(problem)
    with reference.without_autocast(problem.query):
        weights, lse = _softmax(_kept_scores(problem), problem.sinks)
        if problem.seed is not None:
            weights = torch.dropout(weights, problem.dropout_p, True)
        output = hidden.weighted(weights, reference.per_query_head(problem.value, problem))
    return reference.in_query_layout(output, problem), lse


def weights(problem: Problem) -> Tensor:
    return _softmax(_kept_scores(problem), problem.sinks)[0].to(problem.query.dtype)


def top_k_indices(problem: Problem) -> Tensor:
    assert problem.top_k is not None
    scores, keys = _scores(problem), problem.key.shape[2]
    ranked = _padded(scores.masked_fill(scores.isnan(), math.inf), problem.top_k)
    best, places = ranked.topk(problem.top_k)  # ONNX gives ties to the lower index
    places = torch.where(best == -math.inf, keys, places)
    rising = places.topk(problem.top_k, largest=False).values
    return rising.masked_fill(rising == keys, PADDING).int()


def _kept_scores(problem: Problem) -> Tensor:
    scores = _scores(problem)
    if problem.top_k is None:
        return scores
    keys: Any = scores.shape[3]  # a tensor, to the TorchScript exporter
    is_traced = isinstance(keys, Tensor)
    kept = keys.clamp(max=problem.top_k) if is_traced else torch.sym_min(keys, problem.top_k)
    threshold = scores.topk(kept).values[..., -1:]
    return scores.masked_fill(scores < threshold, -math.inf)


def _padded(scores: Tensor, keys: int) -> Tensor:
    return torch.cat([scores, scores.new_full((*scores.shape[:3], keys), -math.inf)], 3)


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """As the reference's, but with no column for a sink unless there is one."""
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    # ONNX leaves the largest of a row with a NaN undefined.
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.softmax(-1).masked_fill(is_empty, 0)
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(is_empty, -math.inf)
    return weights if sinks is None else weights[..., :-1], lse.squeeze(-1)


def _scores(problem: Problem) -> Tensor:
    if problem.tile_offsets is not None:
        problem = problem.without(*TILE_FIELDS)._replace(mask=_dense_tiles(problem))
    with reference.without_autocast(problem.query):
        return reference.scores(problem)


def _dense_tiles(problem: Problem) -> Tensor:
    """`tiles_to_dense` in shapes that do not depend on values."""
    offsets, columns, kinds, patterns = problem.tiles()
    device, queries, keys = offsets.device, problem.query.shape[2], problem.key.shape[2]
    tile_columns = torch.arange((keys + TILE - 1) // TILE, device=device)
    # A row of tiles lists at most one for each column. Those past its end go to a spare column.
    places = offsets[..., :-1, None] + tile_columns
    is_listed = places < offsets[..., 1:, None]
    places = torch.where(is_listed, places, columns.shape[0])
    columns = torch.cat([columns.long(), offsets.new_full((1,), tile_columns.shape[0])])
    kinds = torch.cat([kinds.long(), offsets.new_full((1,), _EMPTY_TILE)])
    grid = offsets.new_full((*places.shape[:3], places.shape[3] + 1), _EMPTY_TILE)
    grid = grid.scatter(3, columns[places], kinds[places])[..., :-1]

    uniform = [offsets.new_zeros(1, TILE), offsets.new_full((1, TILE), -1)]
    words = torch.cat([*uniform, patterns])[grid - _EMPTY_TILE].transpose(3, 4)
    visible = (words[..., None] & torch.tensor(_WORD_BITS, device=device)) != 0
    return visible.flatten(4).flatten(2, 3)[..., :queries, :keys]
