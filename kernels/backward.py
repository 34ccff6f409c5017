"""Gradients of the query, key and value.

One kernel owns rows and one owns keys. Each recomputes the weights, and neither uses atomics,
so gradients repeat bit for bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fasterattn.kernels import softmax
from fasterattn.kernels.arguments import Call, Region, Spec, View, open_region, view
from fasterattn.kernels.blocks import Keys, Rows, keys_at, own_keys, own_rows, rows_at
from fasterattn.kernels.dropout import survives
from fasterattn.kernels.memory import line_pointers, load_tile, matrix_number, store_tile
from fasterattn.kernels.scores import Tile, add_product, pair_products, per_row, score
from fasterattn.kernels.softmax import Normaliser
from fasterattn.kernels.walk import key_walk, row_walk, step_at

# With fewer lanes a tile has fewer elements than threads, and each thread fetches its own copy.
_PAIR_LANES = tl.constexpr(4)


class Upstream(NamedTuple):
    output: View
    output_grad: View
    # Two numbers for each row, which `query_grad` leaves for the other kernels. They are apart so
    # that a tile need not hold all the pairs in registers at once.
    normalisers: View
    centres: View
    roundings: View  # used only under dropout, and only the first number
    end: None = None


class Centre(NamedTuple):
    """What the softmax's derivative takes from each weight's gradient, and adds to it."""

    mean: tl.tensor  # the weighted mean of those gradients
    lse_grad: tl.tensor
    rounding: tl.tensor  # under dropout, a gradient this close to the mean equals it


def new_pairs(statistics: Tensor) -> View:
    """float32 [B, H, L, 2], to be read as tiles."""
    batch, heads, _, queries = statistics.shape
    # Padded so that the outer strides are multiples of 16 at any length: one compilation.
    pairs = statistics.new_empty(batch, heads, queries + -queries % 8, 2)[:, :, :queries]
    return view(pairs, _PAIR_LANES.value)._replace(line_stride=tl.constexpr(2))


@triton.jit
def load_pair(pairs: View, rows: Rows, spec: Spec) -> tuple[tl.tensor, tl.tensor]:
    evens, odds = tl.split(tl.reshape(load_tile(pairs, rows), [spec.rows, 2, 2]))
    return tl.split(evens)[0], tl.split(odds)[0]


@triton.jit
def load_centre(call: Call, upstream: Upstream, rows: Rows, spec: Spec) -> Centre:
    mean, lse_grad = load_pair(upstream.centres, rows, spec)
    rounding = 0.0 if call.dropout is None else load_pair(upstream.roundings, rows, spec)[0]
    return Centre(mean, lse_grad, rounding)


@triton.jit
def _store_pair(pairs: View, rows: Rows, pair: tl.tuple) -> None:
    pointers = line_pointers(pairs, rows.batch, rows.heads, rows.index)
    tl.store(pointers, pair[0], rows.valid)
    tl.store(pointers + 1, pair[1], rows.valid)


@triton.jit
def scores_grad(
    call: Call, tile: Tile, weights: tl.tensor, used_grad: tl.tensor, centre: Centre, spec: Spec
) -> tl.tensor:
    """`used_grad` is the gradient of the weights after dropout."""
    if call.dropout is not None:
        used_grad = tl.where(survives(call, tile, spec), used_grad * call.dropout.keep_scale, 0.0)
    centred = used_grad - per_row(centre.mean, spec)
    if call.dropout is not None:
        centred = tl.where(tl.abs(centred) < per_row(centre.rounding, spec), 0.0, centred)
    if call.lse_grad is not None:
        centred += per_row(centre.lse_grad, spec)
    return weights * centred


@triton.jit
def _find_centre(
    call: Call, region: Region, rows: Rows, pair: tl.tuple, empty: tl.tensor, spec: Spec
) -> Centre:
    """`pair` holds the rows' output gradients and their unrounded outputs."""
    output_grad, output = pair
    rounded = output.to(output_grad.dtype)
    products = pair_products(output_grad, rounded, spec)
    if rounded.dtype != output.dtype:
        rest = (output - rounded.to(tl.float32)).to(rounded.dtype)
        products = add_product(products, output_grad, tl.trans(rest), spec)
    # The mean is a diagonal of a product, so that it rounds as the weights' gradients do. They
    # then cancel exactly in a row that has all its weight on one key.
    mean = tl.sum(tl.where(rows.steps[:, None] == rows.steps[None, :], products, 0.0), 1)
    lse_grad = tl.zeros_like(mean)
    if call.lse_grad is not None:
        pointers = call.lse_grad + matrix_number(region, rows) * region.queries + rows.index
        lse_grad = tl.load(pointers, rows.valid, other=0.0)
    return Centre(tl.where(empty, 0.0, mean), tl.where(empty, 0.0, lse_grad), 0.0)


@triton.jit
def _find_rounding(pair: tl.tuple, normaliser: Normaliser) -> tl.tensor:
    """Dropout's scale spoils the exact cancellation, so such rows get a bound on what is left."""
    output_grad, output = pair
    # Two parts of the output hold 16 of its bits in bfloat16, and 22 in float16 or TF32.
    unit: tl.constexpr = 2.0**-15 if output_grad.dtype == tl.bfloat16 else 2.0**-19
    terms = tl.sum(tl.abs(output_grad.to(tl.float32) * output), 1)
    return tl.where(normaliser.reciprocal == 1, terms * unit, 0.0)


@triton.jit
def query_grad(
    call: Call, sealed: Region, spec: tl.constexpr, upstream: Upstream, result: View
) -> None:
    region = open_region(sealed)
    area, rows = own_rows(call, region, spec)
    if rows.last < rows.first:
        return
    query, output_grad = load_tile(call.query, rows), load_tile(upstream.output_grad, rows)
    normaliser, empty = softmax.restore(call, region, rows, spec)
    pair = output_grad, load_tile(upstream.output, rows)
    centre = _find_centre(call, region, rows, pair, empty, spec)
    _store_pair(upstream.normalisers, rows, normaliser)
    _store_pair(upstream.centres, rows, centre)
    if call.dropout is not None:
        centre = Centre(centre.mean, centre.lse_grad, _find_rounding(pair, normaliser))
        _store_pair(upstream.roundings, rows, (centre.rounding, centre.rounding))
    total = tl.zeros([spec.rows, call.query.lanes], tl.float32)

    walk = key_walk(call, region, area, rows, spec)
    key_head = rows.head // region.group
    for step in range(walk.first, walk.stop):
        start, kind = step_at(call, walk, step, spec)
        tile = Tile(area, rows, keys_at(area, key_head, start, spec), kind)
        key, value = load_tile(call.key, tile.keys), load_tile(call.value, tile.keys)
        scores, cap_slope = score(call, region, tile, query, key, spec)
        weights = softmax.weights_of(call, scores, normaliser, spec)
        used_grad = pair_products(output_grad, value, spec)
        grad = scores_grad(call, tile, weights, used_grad, centre, spec)
        total = add_product(total, grad * cap_slope, key, spec)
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
                totals = _add_rows(call, region, upstream, tile, pair, totals, spec)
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


@triton.jit
def _add_rows(
    call: Call,
    region: Region,
    upstream: Upstream,
    tile: Tile,
    pair: tl.tuple,
    totals: tl.tuple,
    spec: Spec,
) -> tuple[tl.tensor, tl.tensor]:
    """Adds one tile to the gradients of `pair`, the keys and values."""
    query, output_grad = (
        load_tile(call.query, tile.rows),
        load_tile(upstream.output_grad, tile.rows),
    )
    scores, cap_slope = score(call, region, tile, query, pair[0], spec)
    normaliser = Normaliser(*load_pair(upstream.normalisers, tile.rows, spec))
    weights = softmax.weights_of(call, scores, normaliser, spec)
    used_grad = pair_products(output_grad, pair[1], spec)
    centre = load_centre(call, upstream, tile.rows, spec)
    grad = scores_grad(call, tile, weights, used_grad, centre, spec)
    if call.dropout is not None:
        weights = tl.where(survives(call, tile, spec), weights, 0.0)
    value_total = add_product(totals[1], weights, output_grad, spec)
    return add_product(totals[0], grad * cap_slope, query, spec), value_total
