"""Gradients of the query, key and value.

One kernel owns rows and one owns keys. Each recomputes the weights, and neither uses atomics,
so gradients repeat bit for bit.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fasterattn.kernels import softmax
from fasterattn.kernels.arguments import Call, Region, Spec, View, open_region
from fasterattn.kernels.blocks import Rows, keys_at, own_keys, own_rows, rows_at
from fasterattn.kernels.dropout import survives
from fasterattn.kernels.memory import load_tile, matrix_number, row_slot, store_tile
from fasterattn.kernels.scores import Tile, add_product, pair_products, per_row, score
from fasterattn.kernels.softmax import Normaliser
from fasterattn.kernels.walk import key_walk, row_walk, step_at

_PEAK, _RECIPROCAL, CENTRE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # slots of `terms`


class Upstream(NamedTuple):
    output: View
    output_grad: View
    lse_grad: Any  # float32 [B, H, L], contiguous, or None
    terms: Any  # float32 [B, H, 3, L]: `query_grad` leaves each row's scalars here for the others
    end: None = None


class RowSide(NamedTuple):
    """All that a tile's gradients need from its rows."""

    query: tl.tensor
    output_grad: tl.tensor
    normaliser: Normaliser
    centre: tl.tensor  # the weighted mean of the weights' gradients, less the lse's gradient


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
    scores_grad = weights * (weights_grad - per_row(side.centre, spec))
    return TileGrads(used, scores_grad, scores_grad * cap_slope)


@triton.jit
def load_row_side(call: Call, region: Region, upstream: Upstream, rows: Rows) -> RowSide:
    """For the kernels that run after `query_grad`."""
    peak = tl.load(row_slot(upstream.terms, region, rows, _PEAK), rows.valid, other=0.0)
    reciprocal = tl.load(row_slot(upstream.terms, region, rows, _RECIPROCAL), rows.valid, other=0.0)
    centre = tl.load(row_slot(upstream.terms, region, rows, CENTRE), rows.valid, other=0.0)
    query, output_grad = load_tile(call.query, rows), load_tile(upstream.output_grad, rows)
    return RowSide(query, output_grad, Normaliser(peak, reciprocal), centre)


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
    if upstream.lse_grad is not None:
        pointers = upstream.lse_grad + matrix_number(region, rows) * region.queries + rows.index
        centre -= tl.load(pointers, rows.valid, other=0.0)
    centre = tl.where(empty, 0.0, centre)
    tl.store(row_slot(upstream.terms, region, rows, _PEAK), normaliser.peak, rows.valid)
    tl.store(row_slot(upstream.terms, region, rows, _RECIPROCAL), normaliser.reciprocal, rows.valid)
    tl.store(row_slot(upstream.terms, region, rows, CENTRE), centre, rows.valid)
    return RowSide(load_tile(call.query, rows), output_grad, normaliser, centre)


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
    if keys.first >= area.stop_key:
        return
    pair = load_tile(call.key, keys), load_tile(call.value, keys)
    key_total = tl.zeros([spec.keys, call.key.lanes], tl.float32)
    value_total = tl.zeros([spec.keys, call.value.lanes], tl.float32)

    for member in range(region.group):
        head = keys.heads * region.group + member
        walk = row_walk(call, region, area, keys, head, spec)
        for step in range(walk.first, walk.stop):
            start, kind = step_at(call, walk, step, spec)
            rows = rows_at(area, region, head, start, spec)
            side = load_row_side(call, region, upstream, rows)
            grads = tile_grads(call, region, Tile(area, rows, keys, kind), side, pair, spec)
            value_total = add_product(value_total, grads.weights, side.output_grad, spec)
            key_total = add_product(key_total, grads.products, side.query, spec)

    if call.dropout is not None:
        value_total *= call.dropout.keep_scale
    store_tile(key_result, keys, key_total * call.scale, add)
    store_tile(value_result, keys, value_total, add)
