"""Turns a `Problem` into a `Plan`: the kernels' arguments, and the launches that prepare them."""

import math
from typing import Any

import torch

from fasterattn._core.dropout import drop_threshold, keep_scale
from fasterattn._core.problem import Problem, Role, any_is_set, fields_with, most_keys
from fasterattn.kernels import tile_lists, tuning
from fasterattn.kernels.aligned_bias import aligned_view
from fasterattn.kernels.arguments import (
    ADDED_SEQUENCES,
    LONGEST,
    Call,
    Dropout,
    Region,
    SlopeStrides,
    broadcast_view,
    encode,
    stored_view,
    view,
)
from fasterattn.kernels.cache import checked_cache
from fasterattn.kernels.lists import given_lists, listed_width
from fasterattn.kernels.plan import MOST_DECODED, PROGRAMS_PER_PROCESSOR, Plan
from fasterattn.kernels.program import Buffer, Program
from fasterattn.kernels.sequences import Offsets, checked_sequences

_SMALLEST_FOLDED_SCALE = 2.0**-100  # below this, the scale times log2(e) may round to 0
_NEED_SCALED_SCORES = fields_with(Role.SCALED_SCORES)


def make_plan(program: Program, problem: Problem, statistics: Buffer | None) -> Plan:
    """Also launches the kernels that prepare the problem's mask, offsets and cache."""
    region, longest = whole_region(problem), most_keys(problem)
    most_queries = _at_most(region.queries, problem.max_queries)
    if statistics is None and problem.top_k is not None:  # they hold the thresholds
        statistics = program.scratch(torch.float32, region.batches, region.heads, 3, region.queries)

    sequences = cache = None
    if problem.query_starts is not None:
        of_queries = Offsets(problem.query_starts, region.queries, most_queries)
        of_keys = Offsets(problem.key_starts, region.keys, longest)
        # A cache has ranges in place of the keys' offsets.
        of_keys = of_queries if problem.key_starts is None else of_keys
        sequences = checked_sequences(program, of_queries, of_keys)
    if problem.page_table is not None:
        cache = checked_cache(program, problem, region.batches * region.sequences, longest)
    dropout = None
    if problem.seed is not None:
        chance = problem.dropout_p
        dropout = Dropout(problem.seed, float(drop_threshold(chance)), keep_scale(chance))

    bias = None
    if problem.bias is not None and most_queries > MOST_DECODED and problem.indices is None:
        bias = aligned_view(program, problem.bias, region.keys)
    elif problem.bias is not None:  # too small a share of the reads to be worth a launch
        bias = broadcast_view(problem.bias, region.keys)

    # If no option needs it sooner, the scores' scale joins log2(e): one multiplication fewer each.
    scale = float(problem.score_scale)
    unscaled = scale >= _SMALLEST_FOLDED_SCALE and not any_is_set(problem, _NEED_SCALED_SCORES)
    call = Call(
        query=view(problem.query),
        key=stored_view(problem.key, problem.query),
        value=stored_view(problem.value, problem.query),
        statistics=statistics,
        scale=scale,
        to_log2=math.log2(math.e) * (scale if unscaled else 1),
        softcap=problem.softcap,
        bias=bias,
        alibi_slopes=problem.alibi_slopes,
        slope_strides=_slope_strides(problem.alibi_slopes),
        extra_distance=float(abs(problem.query_offset - region.offset)),
        sinks=problem.sinks,
        dropout=dropout,
        tiles=None,
        sequences=sequences,
        cache=cache,
        lists=None if problem.indices is None else given_lists(problem),
    )
    mask = _mask_to_classify(problem)
    classified = None if mask is None or not region.keys else tile_lists.classify(program, mask)
    plan = Plan(program, problem, call, region, classified, most_queries, longest, unscaled)
    tiles = plan.tiles(by_column=False)
    return plan if tiles is None else plan.with_fields(tiles=tiles)


def _slope_strides(slopes: Any) -> SlopeStrides | None:
    if slopes is None or len(slopes.shape) == 1:
        return None
    return SlopeStrides._make(map(encode, slopes.strides))


def _mask_to_classify(problem: Problem) -> Any:
    """A bias that all heads share may be an additive mask. Any other is too big to read twice."""
    bias: Any = problem.bias
    if problem.indices is not None:  # only the listed keys' elements are read
        return None
    if problem.mask is not None or problem.tile_offsets is not None or bias is None:
        return problem.mask
    return bias if bias.shape[1] == 1 or bias.strides[1] == 0 else None


def without_idle_top_k(problem: Problem) -> Problem:
    """With no top-k if every key is kept anyway."""
    if problem.top_k is None:
        return problem
    most = _at_most(most_keys(problem), None if problem.indices is None else listed_width(problem))
    return problem if problem.top_k < most else problem._replace(top_k=None)


def whole_region(problem: Problem) -> Region:
    batch, heads, queries, _ = problem.query.shape
    _, key_heads, keys, _ = problem.key.shape
    if problem.page_table is not None:
        keys *= problem.page_table.shape[1]
    if max(queries, keys) > LONGEST:
        raise ValueError(
            f'backend="triton" takes up to {LONGEST} tokens, got {queries} queries and {keys} keys'
        )
    # No key is this far from any query, even after a packed sequence's shift.
    reach, offset = queries + keys, problem.query_offset
    lowest = -reach if problem.left is None else offset - problem.left
    highest = reach if problem.right is None else offset + problem.right
    diagonals = (min(max(number, -reach), reach) for number in (lowest, highest, offset))
    starts = problem.query_starts
    sequences = 1 if starts is None else starts.shape[0] - 1 + ADDED_SEQUENCES.value
    sizes = heads, heads // key_heads, queries, keys, sequences
    # Blocks differ in their work if only one side of the band is bounded.
    is_triangle = problem.left is None and problem.right is not None and starts is None
    wave = tuning.architecture().processors * PROGRAMS_PER_PROCESSOR if is_triangle else 0
    return Region._make((*sizes, *diagonals, wave, 0, batch, 0, key_heads, 0, queries))


def _at_most(length: int, bound: int | None) -> int:
    return length if bound is None else min(length, bound)
