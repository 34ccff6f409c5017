"""The gradient of the queries. Its kernel also finds the terms that the other two need."""

from typing import NamedTuple

import triton
import triton.language as tl

from fasterattn.kernels import softmax
from fasterattn.kernels.arguments import Call, Region, Spec, View, decode_region, spec_again, view
from fasterattn.kernels.blocks import Area, Rows, keys_at, own_rows
from fasterattn.kernels.forward import Output
from fasterattn.kernels.gradients import (
    AGAIN,
    EDGE,
    INTERIOR,
    Delta,
    Upstream,
    scores_grad,
    store_terms,
    weights_in,
)
from fasterattn.kernels.memory import load_tile, row_number, scaled, store_tile, zero_tile
from fasterattn.kernels.plan import Plan
from fasterattn.kernels.program import Buffer
from fasterattn.kernels.scores import (
    Tile,
    add_product,
    dot_products,
    has_nan,
    nan_unless_finite,
    only_seen,
    pair_products,
    score,
)
from fasterattn.kernels.softmax import Normaliser
from fasterattn.kernels.walk import key_walks, step_at


class OwnRows(NamedTuple):
    """What a program holds throughout."""

    area: Area
    rows: Rows
    query: tl.tuple
    output_grad: tl.tuple
    normaliser: Normaliser
    delta: Delta


def sum_region(plan: Plan, upstream: Upstream, output: Output, result: Buffer) -> None:
    tiling = plan.tiling("query_grad")
    arguments = upstream, output, view(result), spec_again(tiling.spec)
    plan.launch(query_grad, (plan.row_programs(tiling),), tiling, *arguments)


@triton.jit
def query_grad(
    call: Call,
    encoded: Region,
    spec: tl.constexpr,
    upstream: Upstream,
    output: Output,
    result: View,
    again: tl.constexpr,
) -> None:
    region = decode_region(encoded)
    area, rows = own_rows(call, region, spec)
    if rows.last < rows.first:
        return
    query, output_grad = load_tile(call.query, rows), load_tile(upstream.output_grad, rows)
    normaliser, row_sum = softmax.restore(call, region, rows, spec)
    delta = find_delta(call, region, rows, output, output_grad, row_sum, spec)
    store_terms(call, upstream, rows, normaliser, delta)

    own = OwnRows(area, rows, query, output_grad, normaliser, delta)
    zeros = zero_tile(call.query, spec.rows)
    total = _add_keys(INTERIOR, call, region, own, zeros, spec)
    total = _add_keys(EDGE, call, region, own, total, spec)
    if has_nan(nan_unless_finite(total)):
        total = _add_keys(AGAIN, call, region, own, zeros, again)
    store_tile(result, rows, scaled(total, call.scale))


@triton.jit
def _add_keys(
    loop: tl.constexpr, call: Call, region: Region, own: OwnRows, total: tl.tuple, spec: Spec
) -> tl.tuple:
    edge: tl.constexpr = loop != INTERIOR
    walk = key_walks(call, region, own.area, own.rows, loop == AGAIN, spec)[1 if edge else 0]
    key_head = own.rows.head // region.group  # in the loop, as in `tile_at`, it spills on sm_120
    if walk.stop > walk.first:  # if the loop might not run, ptxas serialises its wgmma
        for step in tl.range(walk.first, walk.stop, num_stages=1 if loop == AGAIN else None):
            start, kind = step_at(call, walk, step, spec)
            keys = keys_at(own.area, region, own.rows, key_head, start, spec)
            tile = Tile(own.area, own.rows, keys, kind)
            key = load_tile(call.key, tile.keys, edge)
            value = load_tile(call.value, tile.keys, edge)
            scores, softcap_derivative = score(call, region, tile, (own.query, key), edge, spec)
            weights = weights_in(loop, call, scores, own.normaliser, spec)
            used_grad = pair_products(own.output_grad, value, spec)
            grad = scores_grad(call, tile, weights, used_grad, own.delta, spec)
            grad *= softcap_derivative
            if loop == AGAIN:
                grad, key = only_seen(grad, scores, key)
            total = add_product(total, grad, key, spec)
    return total


@triton.jit
def find_delta(
    call: Call,
    region: Region,
    rows: Rows,
    output: Output,
    output_grad: tl.tuple,
    row_sum: tl.tensor,
    spec: Spec,
) -> Delta:
    rounded = load_tile(output.rounded, rows)
    products = dot_products(output_grad, rounded, None, spec)
    if output.residual.pointer is not None:
        products = dot_products(output_grad, load_tile(output.residual, rows), products, spec)
    # The mean is a diagonal of a product, so that it rounds as the weights' gradients do. They
    # then cancel exactly in a row that has all its weight on one key.
    lanes = tl.arange(0, spec.rows)
    mean = tl.sum(tl.where(lanes[:, None] == lanes[None, :], products, 0.0), 1)
    lse_grad = tl.zeros_like(mean)
    if call.lse_grad is not None:
        lse_grad = tl.load(call.lse_grad + row_number(region, rows), rows.valid, other=0.0)
    rounding = 0.0
    if call.dropout is not None:
        rounding = tl.where(row_sum == 1, _rounding_bound(output_grad, rounded), 0.0)
    return Delta(tl.where(row_sum == 0, 0.0, mean), tl.where(row_sum == 0, 0.0, lse_grad), rounding)


@triton.jit
def _rounding_bound(output_grad: tl.tuple, output: tl.tuple) -> tl.tensor:
    """Dropout's scale spoils the exact cancellation, so such rows get a bound on what is left."""
    # An output and its residual hold 16 bits in bfloat16, and 22 in float16 or TF32.
    unit: tl.constexpr = 2.0**-15 if output[0].dtype == tl.bfloat16 else 2.0**-19
    terms = tl.zeros([output[0].shape[0]], tl.float32)
    for part in tl.static_range(len(output)):
        terms += tl.sum(tl.abs(output_grad[part].to(tl.float32) * output[part].to(tl.float32)), 1)
    return terms * unit
