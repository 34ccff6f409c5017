"""Gradients of the query, key and value.

One kernel owns rows and one owns keys. Each recomputes the weights, and neither uses atomics,
so gradients repeat bit for bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fasterattn.kernels import softmax
from fasterattn.kernels.arguments import Call, Region, Spec, View, open_region
from fasterattn.kernels.blocks import Keys, Rows, keys_at, own_keys, own_rows, rows_at
from fasterattn.kernels.dropout import survives
from fasterattn.kernels.memory import line_pointers, load_tile, matrix_number, store_tile
from fasterattn.kernels.scores import Tile, add_product, pair_products, per_row, score
from fasterattn.kernels.softmax import Normaliser
from fasterattn.kernels.walk import key_walk, row_walk, step_at

# A row's terms are its normaliser and these two, side by side so that one load fetches them.
CENTRE, LSE_GRAD, TERMS = tl.constexpr(2), tl.constexpr(3), 4


class Upstream(NamedTuple):
    output: View
    output_grad: View
    terms: View  # float32 [B, H, L, TERMS], which `query_grad` writes for the other kernels
    end: None = None


class RowSide(NamedTuple):
    """All that a tile's gradients need from its rows."""

    query: tl.tensor
    output_grad: tl.tensor
    normaliser: Normaliser
    centre: tl.tensor  # the weighted mean of the weights' gradients
    lse_grad: tl.tensor


class TileGrads(NamedTuple):
    weights: tl.tensor  # after dropout, but not yet scaled for it
    scores: tl.tensor  # the gradient of the scores, and so of the bias
    products: tl.tensor  # the gradient of the scaled dot products


@triton.jit
def tile_grads(
    call: Call, region: Region, tile: Tile, side: RowSide, pair: tl.tuple, spec: Spec
) -> TileGrads:
    """`pair` is the tile's keys and values."""
    scores, cap_slope = score(call, region, tile, side.query, pair[0], spec)
    weights = softmax.weights_of(call, scores, side.normaliser, spec)
    weights_grad = pair_products(side.output_grad, pair[1], spec)
    used = weights
    if call.dropout is not None:
        kept = survives(call, tile, spec)
        weights_grad = tl.where(kept, weights_grad * call.dropout.keep_scale, 0.0)
        used = tl.where(kept, weights, 0.0)
    weights_grad -= per_row(side.centre, spec)
    if call.lse_grad is not None:
        weights_grad += per_row(side.lse_grad, spec)
    scores_grad = weights * weights_grad
    return TileGrads(used, scores_grad, scores_grad * cap_slope)


@triton.jit
def load_row_side(call: Call, upstream: Upstream, rows: Rows, spec: Spec) -> RowSide:
    """For the kernels that run after `query_grad`."""
    evens, odds = tl.split(tl.reshape(load_tile(upstream.terms, rows), [spec.rows, 2, 2]))
    peak, centre = tl.split(evens)
    reciprocal, lse_grad = tl.split(odds)
    query, output_grad = load_tile(call.query, rows), load_tile(upstream.output_grad, rows)
    return RowSide(query, output_grad, Normaliser(peak, reciprocal), centre, lse_grad)


@triton.jit
def _make_row_side(
    call: Call, region: Region, upstream: Upstream, rows: Rows, spec: Spec
) -> RowSide:
    normaliser, empty = softmax.restore(call, region, rows, spec)
    output_grad = load_tile(upstream.output_grad, rows)
    # The diagonal of a product, so that it rounds as the weights' gradients do. They then cancel
    # exactly in a row that has all its weight on one key.
    products = pair_products(output_grad, load_tile(upstream.output, rows), spec)
    lanes = tl.arange(0, spec.rows)
    centre = tl.sum(tl.where(lanes[:, None] == lanes[None, :], products, 0.0), 1)
    lse_grad = tl.zeros_like(centre)
    if call.lse_grad is not None:
        pointers = call.lse_grad + matrix_number(region, rows) * region.queries + rows.index
        lse_grad = tl.load(pointers, rows.valid, other=0.0)
    centre, lse_grad = tl.where(empty, 0.0, centre), tl.where(empty, 0.0, lse_grad)

    terms = line_pointers(upstream.terms, rows.batch, rows.heads, rows.index)
    tl.store(terms, normaliser.peak, rows.valid)
    tl.store(terms + 1, normaliser.reciprocal, rows.valid)
    tl.store(terms + CENTRE, centre, rows.valid)
    tl.store(terms + LSE_GRAD, lse_grad, rows.valid)
    return RowSide(load_tile(call.query, rows), output_grad, normaliser, centre, lse_grad)


@triton.jit
def query_grad(
    call: Call, sealed: Region, spec: tl.constexpr, upstream: Upstream, result: View
) -> None:
    region = open_region(sealed)
    area, rows = own_rows(call, region, spec)
    if rows.last < rows.first:
        return
    side = _make_row_side(call, region, upstream, rows, spec)
    total = tl.zeros([spec.rows, call.query.lanes], tl.float32)

    walk = key_walk(call, region, area, rows, spec)
    key_head = rows.head // region.group
    for step in range(walk.first, walk.stop):
        start, kind = step_at(call, walk, step, spec)
        keys = keys_at(area, key_head, start, spec)
        key, value = load_tile(call.key, keys), load_tile(call.value, keys)
        grads = tile_grads(call, region, Tile(area, rows, keys, kind), side, (key, value), spec)
        total = add_product(total, grads.products, key, spec)
    store_tile(result, rows, total * call.scale, False)


@triton.jit
def key_grad(
    call: Call,
    sealed: Region,
    spec: tl.constexpr,
    upstream: Upstream,
    key_result: View,
    value_result: View,
    add: tl.constexpr,
) -> None:
    """Tiles are [keys, rows] here, so that no product needs a transposed tile of weights."""
    region = open_region(sealed)
    area, keys = own_keys(call, region, spec)
    if keys.start >= area.stop_key:
        return
    pair = load_tile(call.key, keys), load_tile(call.value, keys)
    totals = (
        tl.zeros([spec.keys, call.key.lanes], tl.float32),
        tl.zeros([spec.keys, call.value.lanes], tl.float32),
    )
    # With no mask the group's heads have one walk, and one loop keeps the pipeline full for all.
    for member in range(region.group if spec.has_tiles else 1):
        head = keys.heads * region.group + member
        walk = row_walk(call, region, area, keys, head, spec)
        step, turns = walk.first, (walk.stop - walk.first) * (1 if spec.has_tiles else region.group)
        # If the loop might not run, ptxas waits for each wgmma before it starts the next.
        if turns > 0:
            for _ in tl.range(turns, disable_licm=True):  # hoisting would spill registers
                start, kind = step_at(call, walk, step, spec)
                tile = Tile(area, rows_at(area, region, head, start, spec), keys, kind)
                side = load_row_side(call, upstream, tile.rows, spec)
                grads = tile_grads(call, region, tile, side, pair, spec)
                value_total = add_product(totals[1], grads.weights, side.output_grad, spec)
                totals = add_product(totals[0], grads.products, side.query, spec), value_total
                step += 1
                if not spec.has_tiles:
                    head += tl.where(step == walk.stop, 1, 0)
                    step = tl.where(step == walk.stop, walk.first, step)

    # The same test in another form, or the prologue's predicates are spilled for the whole loop.
    valid = keys.index < area.stop_key
    keys = Keys(keys.batch, keys.heads, keys.start, keys.steps, keys.index, valid)
    keep_scale = 1.0 if call.dropout is None else call.dropout.keep_scale
    store_tile(key_result, keys, totals[0] * call.scale, add)
    store_tile(value_result, keys, totals[1] * keep_scale, add)
