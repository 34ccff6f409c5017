"""The gradient of the bias, summed in a fixed order and never expanded to [B, H, L, S].

A program owns one tile of the result, and visits every tile of scores that adds to it.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasterattn._core.problem import Problem
from fasterattn.kernels.arguments import (
    Call,
    Region,
    View,
    broadcast_view,
    ceil_div,
    constant,
    decode_region,
)
from fasterattn.kernels.blocks import keys_at, rows_at, whole_area
from fasterattn.kernels.gradients import Upstream, load_terms, scores_grad
from fasterattn.kernels.memory import line_pointers, load_tile, store
from fasterattn.kernels.plan import Plan
from fasterattn.kernels.program import Buffer
from fasterattn.kernels.scores import HIDDEN, Tile, pair_products, score
from fasterattn.kernels.softmax import weights_of
from fasterattn.kernels.walk import step_at, whole_key_walk


class Summed(NamedTuple):
    """Whether the kernel sums over each of these axes of the scores. Each is a constexpr."""

    batches: Any
    heads: Any
    rows: Any


def new_sums(problem: Problem, bias: Tensor, add: bool) -> Tensor:
    """Where the kernel writes. `sum_to_size` and a cast make the gradient of it."""
    if bias.shape[2] == 1:
        # One row has too few tiles to fill a GPU. Sums for each head take only linear memory.
        return bias.new_zeros(*problem.query.shape[:2], 1, bias.shape[3], dtype=torch.float32)
    return bias.new_zeros(bias.shape, dtype=torch.float32) if add else bias.new_empty(bias.shape)


def sum_region(plan: Plan, upstream: Upstream, sums: Buffer, add: bool) -> None:
    region, tiling = plan.region, plan.tiling("bias_grad")
    counts = region.batches, region.key_heads * region.group, plan.row_blocks(tiling)
    owners = math.prod(n for n, size in zip(counts, sums.shape[:3], strict=True) if size != 1)
    grid = (owners * ceil_div(region.keys, tiling.keys),)
    summed = Summed(*(constant(size == 1) for size in sums.shape[:3]))
    result = broadcast_view(sums, sums.shape[3])
    plan.launch(_bias_grad, grid, tiling, upstream, result, summed, add)


@triton.jit
def _share(
    program: tl.tensor, first: tl.tensor, count: tl.tensor, summed: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Takes one axis off the program id: what is left, and this program's start and count."""
    if summed:
        return program, first, count
    else:
        return program // count, first + program % count, tl.full([], 1, tl.int32)


@triton.jit
def _bias_grad(
    call: Call,
    encoded: Region,
    spec: tl.constexpr,
    upstream: Upstream,
    result: View,
    summed: tl.constexpr,
    add: tl.constexpr,
) -> None:
    region = decode_region(encoded)
    row_block = region.first_row // spec.rows
    row_blocks = tl.cdiv(region.first_row + region.rows, spec.rows) - row_block
    head, heads = region.first_key_head * region.group, region.key_heads * region.group
    key_blocks = tl.cdiv(region.keys, spec.keys)
    rest, first_key = tl.program_id(0) // key_blocks, tl.program_id(0) % key_blocks * spec.keys
    rest, row_block, row_blocks = _share(rest, row_block, row_blocks, summed.rows)
    rest, head, heads = _share(rest, head, heads, summed.heads)
    rest, batch, batches = _share(rest, region.first_batch, region.batches, summed.batches)
    bounds = first_key, tl.minimum(first_key + spec.keys, region.keys)

    total = tl.zeros([spec.rows, spec.keys], tl.float32)
    for member in range(batches * heads * row_blocks):
        matrix, start = member // row_blocks, (row_block + member % row_blocks) * spec.rows
        area = whole_area(region, batch + matrix // heads)
        rows = rows_at(area, region, head + matrix % heads, start, spec)
        query, output_grad = load_tile(call.query, rows), load_tile(upstream.output_grad, rows)
        normaliser, delta = load_terms(call, upstream, rows, True, spec)
        walk = whole_key_walk(call, region, area, rows, bounds, spec)
        for step in tl.range(walk.first, walk.stop, num_stages=1):
            step_key, kind = step_at(call, walk, step, spec)
            # A listed tile may be wider than this program's.
            if step_key == first_key:
                keys = keys_at(area, region, rows, rows.head // region.group, first_key, spec)
                tile = Tile(area, rows, keys, kind)
                scores, _ = score(
                    call, region, tile, (query, load_tile(call.key, keys)), True, spec
                )
                weights = weights_of(call, scores, normaliser, spec)
                used_grad = pair_products(output_grad, load_tile(call.value, keys), spec)
                grad = scores_grad(call, tile, weights, used_grad, delta, spec)
                total += tl.where(rows.valid[:, None] & (scores != HIDDEN), grad, 0.0)

    lines = row_block * spec.rows + tl.arange(0, 1 if summed.rows else spec.rows)
    columns = first_key + tl.arange(0, spec.keys)
    inside = (columns < result.width)[None, :]
    if summed.rows:
        total = tl.sum(total, 0, keep_dims=True)
    else:
        inside &= ((lines >= region.first_row) & (lines < region.first_row + region.rows))[:, None]
    starts = line_pointers(result, batch, head, lines)
    store(starts[:, None] + columns[None, :], total, inside, add)
