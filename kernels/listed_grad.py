"""Every gradient of attention to listed keys, in one pass over the lists.

A program owns rows. Any other may list the same keys, so it adds to their gradients atomically.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fasterattn.kernels import softmax
from fasterattn.kernels.arguments import Call, Region, View, broadcast_view, decode_region, view
from fasterattn.kernels.blocks import own_rows
from fasterattn.kernels.dropout import survives
from fasterattn.kernels.forward import Output
from fasterattn.kernels.gradients import scores_grad
from fasterattn.kernels.memory import add_atomically, load_tile, scaled, store_tile, zero_tile
from fasterattn.kernels.plan import Plan
from fasterattn.kernels.program import Buffer
from fasterattn.kernels.query_grad import find_delta
from fasterattn.kernels.scores import (
    HIDDEN,
    add_product,
    is_listed,
    only_seen,
    pair_products,
    score,
    score_pointers,
)
from fasterattn.kernels.walk import key_walks, tile_at


class Results(NamedTuple):
    query: View
    # These are float32, and start as zeros.
    key: View
    value: View
    bias: View  # its pointer is None if that gradient is not wanted
    end: None = None


def sum_region(plan: Plan, output_grad: Buffer, output: Output, *gradients: Buffer) -> None:
    """`gradients` are those of `Results`."""
    tiling, (query, key, value, bias) = plan.tiling("listed_grad"), gradients
    bias_view = view(key)._replace(pointer=None) if bias is None else broadcast_view(bias, 0)
    results = Results(view(query), view(key), view(value), bias_view)
    plan.launch(
        listed_grad, (plan.row_programs(tiling),), tiling, view(output_grad), output, results
    )


@triton.jit
def listed_grad(
    call: Call,
    encoded: Region,
    spec: tl.constexpr,
    upstream: View,
    output: Output,
    results: Results,
) -> None:
    region = decode_region(encoded)
    area, rows = own_rows(call, region, spec)
    query, output_grad = load_tile(call.query, rows), load_tile(upstream, rows)
    normaliser, row_sum = softmax.restore(call, region, rows, spec)
    delta = find_delta(call, region, rows, output, output_grad, row_sum, spec)

    total = zero_tile(call.query, spec.rows)
    walk = key_walks(call, region, area, rows, True, spec)[1]
    for step in range(walk.first, walk.stop):
        tile = tile_at(call, region, area, rows, walk, step, spec)
        key, value = load_tile(call.key, tile.keys), load_tile(call.value, tile.keys)
        scores, softcap_derivative = score(call, region, tile, (query, key), True, spec)
        weights = softmax.weights_of(call, scores, normaliser, spec)
        used_grad = pair_products(output_grad, value, spec)
        grad = scores_grad(call, tile, weights, used_grad, delta, spec)
        if results.bias.pointer is not None:
            pointers = score_pointers(results.bias, tile, spec)
            tl.atomic_add(pointers, grad, is_listed(tile, spec) & (scores != HIDDEN), sem="relaxed")
        grad *= softcap_derivative
        # Atomic sums cannot be started again, so each product is the careful one.
        grad_by_key, query_seen = only_seen(tl.trans(grad), tl.trans(scores), query)
        grad, key = only_seen(grad, scores, key)
        total = add_product(total, grad, key, spec)

        key_sums = add_product(zero_tile(call.key, spec.keys), grad_by_key, query_seen, spec)
        add_atomically(results.key, tile.keys, scaled(key_sums, call.scale))
        if call.dropout is not None:
            weights = tl.where(survives(call, tile, spec), weights, 0.0)
        weights += used_grad * 0.0  # NaN where `output_grad` is not finite
        by_key, grad_seen = only_seen(tl.trans(weights), tl.trans(scores), output_grad)
        value_sums = add_product(zero_tile(call.value, spec.keys), by_key, grad_seen, spec)
        if call.dropout is not None:
            value_sums = scaled(value_sums, call.dropout.keep_scale)
        add_atomically(results.value, tile.keys, value_sums)
    store_tile(results.query, rows, scaled(total, call.scale))
