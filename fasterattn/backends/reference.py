"""Attention in plain PyTorch. This is the definition that the kernels are tested against."""

import contextlib
import math

import torch
from torch import Tensor

from fasterattn._core import hidden
from fasterattn._core.checks import check_sequences
from fasterattn._core.dropout import dropout_factors
from fasterattn._core.indices import PADDING, listed_keys
from fasterattn._core.problem import (
    SEQUENCE_FIELDS,
    Problem,
    Role,
    any_is_set,
    fields_with,
    most_keys,
    score_dtype,
)
from fasterattn._core.strides import nesting
from fasterattn._core.tile_bits import tiles_to_dense
from fasterattn._core.torch_internals import assert_on_device, is_exporting_to_onnx

_MAY_HIDE = (*fields_with(Role.HIDES_KEYS), "bias", "top_k")


def attention(problem: Problem, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """The output [B, H, L, Ev] and the log-sum-exp [B, H, L].

    All arithmetic is in `dtype`, by default that of the scores.
    """
    problem = without_cache(problem)
    with without_autocast(problem.query):
        kept = keep_top_k(scores(problem, dtype), problem.top_k)
        sinks = None if problem.sinks is None else problem.sinks.to(kept.dtype)
        weights, lse = softmax(kept, sinks)
        if problem.seed is not None:
            weights = weights * dropout_factors(problem.seed, problem.dropout_p, weights)
        value = per_query_head(problem.value, problem).to(kept.dtype)
        hides = any_is_set(problem, _MAY_HIDE)
        output = _sum_of_seen(weights, kept != -math.inf, value) if hides else weights @ value
    return in_query_layout(output, problem), lse


def weights(problem: Problem) -> Tensor:
    """The weights [B, H, L, S], before dropout."""
    with without_autocast(problem.query):
        kept = keep_top_k(scores(problem), problem.top_k)
    return softmax(kept, problem.sinks)[0].to(problem.query.dtype)


def top_k_indices(problem: Problem) -> Tensor:
    """int32 [B, H, L, top_k]: the best visible keys in rising order, then -1."""
    assert problem.top_k is not None
    with without_autocast(problem.query):
        ranked = scores(problem).detach().nan_to_num(math.inf, math.inf, -math.inf)
    keys = ranked.shape[-1]
    ranked = torch.nn.functional.pad(ranked, (0, problem.top_k), value=-math.inf)
    best, places = (x[..., : problem.top_k] for x in ranked.sort(stable=True, descending=True))
    rising = places.masked_fill(best == -math.inf, keys).sort().values
    return rising.masked_fill(rising == keys, PADDING).int()


def scores(problem: Problem, dtype: torch.dtype | None = None) -> Tensor:
    """[B, H, L, S] in `dtype`, -inf where the key is hidden."""
    dtype = dtype or score_dtype(problem.query.dtype)
    query, key = problem.query.to(dtype), per_query_head(problem.key, problem).to(dtype)
    bias, seen = None if problem.bias is None else problem.bias.to(dtype), visible(problem)
    if bias is not None:
        seen = bias != -math.inf if seen is None else seen & (bias != -math.inf)
    hides = any_is_set(problem, _MAY_HIDE)
    result = problem.score_scale * (
        _dot_products(query, key) if hides else query @ key.transpose(2, 3)
    )
    if seen is not None and problem.softcap is not None:  # whose derivative would pass NaN on
        result = result.masked_fill(~seen, 0)
    result = capped_and_biased(result, problem, bias)
    if problem.alibi_slopes is not None:
        result = result - alibi_penalty(problem).to(dtype)
    return result if seen is None else result.masked_fill(~seen, -math.inf)


def capped_and_biased(products: Tensor, problem: Problem, bias: Tensor | None) -> Tensor:
    """The steps from scaled dot products to scores that a derivative passes through."""
    if problem.softcap is not None:
        products = problem.softcap * torch.tanh(products / problem.softcap)
    return products if bias is None else products + bias


def _dot_products(query: Tensor, key: Tensor) -> Tensor:
    """A product whose gradient is 0 passes no NaN or infinity from one side to the other."""
    products = query @ key.transpose(2, 3)
    if not products.requires_grad or hidden.are_known_finite(query, key) or is_exporting_to_onnx():
        return products
    is_spoiled = hidden.spoiled_rows(query) | hidden.spoiled_rows(key).mT
    finite = hidden.finite_part(query) @ hidden.finite_part(key).mT
    return finite + products.detach().where(is_spoiled, 0)


def _sum_of_seen(weights: Tensor, seen: Tensor, value: Tensor) -> Tensor:
    """`weights @ value`, in which a row reads only the values that it sees."""
    weights = weights.where(seen, 0)
    if hidden.are_known_finite(value):
        return weights @ value
    # NaN counts as both infinities.
    rises, falls = (seen.to(value) @ (~(x < math.inf)).to(value) > 0 for x in (value, -value))
    factors = torch.where(seen & hidden.spoiled_rows(value).mT, math.inf, 0).to(weights)
    infinity = (weights * factors).sum(-1, keepdim=True)
    return weights @ hidden.finite_part(value) + infinity.where(rises, 0) - infinity.where(falls, 0)


def alibi_penalty(problem: Problem) -> Tensor:
    """[H, L, S] or [B, H, L, S]."""
    return slope_of_each_row(problem) * distances(problem)[0].abs()


def slope_of_each_row(problem: Problem) -> Tensor:
    """Broadcasts to the scores."""
    slopes = problem.alibi_slopes
    assert slopes is not None
    if slopes.dim() == 1 or problem.query_starts is None:
        return slopes.movedim(0, -1)[..., None, None]
    return slopes[:, _sequence_of_each_row(problem).clamp(max=slopes.shape[1] - 1)]


def _sequence_of_each_row(problem: Problem) -> Tensor:
    """[L, 1], of packed queries. Those past the last sequence get the number of sequences."""
    assert problem.query_starts is not None
    rows = torch.arange(problem.query.shape[2], device=problem.query.device)
    return (rows[:, None] >= problem.query_starts[1:]).sum(1, keepdim=True)


def without_cache(problem: Problem) -> Problem:
    """The same problem on a copy of each sequence's keys, its positions in the mask and the bias.

    It reads no tensor's values. A sequence with a bad range or page gives NaN.
    """
    if problem.page_table is None:
        return problem
    key, value, counts, is_bad = _gathered(problem)
    sequences, _, longest, _ = key.shape
    rows = torch.arange(problem.query.shape[2], device=key.device)[:, None]
    keys = torch.arange(longest, device=key.device)
    if (starts := problem.query_starts) is None:
        counts, is_bad = counts[:, None, None, None], is_bad[:, None, None, None]
        row_ends, is_own = rows.new_full((), rows.shape[0]), rows.new_ones((), dtype=torch.bool)
    else:
        _assert_offsets("q", starts, rows.shape[0], problem.max_queries)
        key, value = (x.transpose(0, 1).flatten(1, 2)[None] for x in (key, value))
        owner = torch.arange(sequences, device=key.device)[:, None].expand(-1, longest).flatten()
        keys, counts, is_bad = keys.repeat(sequences), counts[owner], is_bad[owner]
        row_ends, is_own = starts[owner + 1], _sequence_of_each_row(problem) == owner
    distance = (keys - counts) - (rows - row_ends)
    seen = is_own & (is_bad | within_window(problem, distance, keys < counts))
    bias = None if problem.alibi_slopes is None else -slope_of_each_row(problem) * distance.abs()
    expressed = "page_table", "key_ranges", "alibi_slopes", "left", "right", *SEQUENCE_FIELDS
    return problem.without(*expressed)._replace(key=key, value=value, mask=seen, bias=bias)


def _gathered(problem: Problem) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Keys and values [sequences, Hkv, S, ...], 0 past their count; the counts; which are bad."""
    table, ranges = problem.page_table, problem.key_ranges
    assert table is not None and ranges is not None
    pages, _, page_size, _ = problem.key.shape
    room, longest = table.shape[1] * page_size, most_keys(problem) if pages else 0
    first, end = ranges.long().unbind(1)
    places = first[:, None] + torch.arange(longest, device=table.device)
    is_used = places < end[:, None]
    places = places.clamp(0, room - 1)
    page = table.gather(1, places // page_size).long()
    is_bad = (first < 0) | (first > end) | (end > room) | (end - first > longest)
    is_bad = is_bad | (is_used & ((page < 0) | (page >= pages))).any(1)
    key, value = (
        x.transpose(1, 2)[page.clamp(0, pages - 1), places % page_size]
        .masked_fill(~is_used[..., None, None] | is_bad[:, None, None, None], 0)
        .transpose(1, 2)
        for x in (problem.key, problem.value)
    )
    return key.masked_fill(is_bad[:, None, None, None], math.nan), value, end - first, is_bad


def visible(problem: Problem) -> Tensor | None:
    """The keys that no option but the bias hides, broadcasting to the scores; None is all."""
    seen = problem.mask
    if problem.indices is not None:
        seen = listed_keys(problem) if seen is None else seen & listed_keys(problem)
    if problem.tile_offsets is not None:
        tiles = tiles_to_dense(*problem.tiles(), (problem.query.shape[2], problem.key.shape[2]))
        seen = tiles if seen is None else seen & tiles
    if problem.left is None and problem.right is None and problem.query_starts is None:
        return seen
    near = within_window(problem, *distances(problem))
    return near if seen is None else seen & near


def within_window(problem: Problem, distance: Tensor, seen: Tensor) -> Tensor:
    if problem.left is not None:
        seen = seen & (distance >= -problem.left)
    return seen if problem.right is None else seen & (distance <= problem.right)


def keep_top_k(scores: Tensor, top_k: int | None) -> Tensor:
    """Hides the scores below each row's k-th largest. Ties stay, and so does NaN."""
    if top_k is None or top_k >= scores.shape[-1]:
        return scores
    threshold = scores.detach().topk(top_k).values[..., -1:]
    return scores.masked_fill(scores < threshold, -math.inf)


def softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Weights and log-sum-exp; zeros and -inf, with no gradient, for a row that sees nothing."""
    sink = scores.new_full((), -math.inf) if sinks is None else sinks[..., None, None]
    logits = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], dim=-1)
    empty = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)
    shifted = logits - (row_max := logits.detach().amax(-1, keepdim=True))
    lse = row_max + shifted.logsumexp(-1, keepdim=True)
    weights = shifted.softmax(-1)[..., :-1].masked_fill(empty, 0)
    return weights, lse.masked_fill(empty, -math.inf)[..., 0]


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
    if torch.compiler.is_compiling():
        _assert_offsets("q", problem.query_starts, rows.shape[0], problem.max_queries)
        _assert_offsets("k", problem.key_starts, keys.shape[0], problem.max_keys)
    else:
        check_sequences(problem)
    # Counted from 1; tokens past the last sequence get len(starts), and see nothing.
    query_end = (rows[:, None] >= problem.query_starts).sum(1, keepdim=True)
    key_end = (keys[:, None] >= problem.key_starts).sum(1)
    last = problem.query_starts.shape[0] - 1
    offset = (problem.key_starts - problem.query_starts)[query_end.clamp(max=last)]
    return keys - (rows[:, None] + offset), (query_end == key_end) & (query_end <= last)


def _assert_offsets(side: str, starts: Tensor, tokens: int, longest: int | None) -> None:
    """`check_sequences` for a graph, which cannot branch on values: it raises when it runs."""
    lengths = starts.diff()
    fit = (lengths >= 0) & (lengths <= (tokens if longest is None else longest))
    assert_on_device(
        (starts[0] == 0) & (starts[-1] <= tokens) & fit.all(),
        f"cu_seqlens_{side} must rise from 0, within the tokens and max_seqlen_{side}",
    )


def in_query_layout(output: Tensor, problem: Problem) -> Tensor:
    """`output` in the query's dtype, with the strides that `empty_output` gives a kernel's."""
    order = nesting(problem.query)
    nested = output.permute(*order, 3).contiguous().to(problem.query.dtype)
    return nested.permute(*[order.index(axis) for axis in range(3)], 3)


def without_autocast(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    if tensor.is_meta:
        return contextlib.nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)
