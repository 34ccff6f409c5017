"""The gradients of the keys and values.

Tiles are [keys, rows] here, so that no product needs a transposed tile of weights.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fasterattn.kernels.arguments import (
    Call,
    Region,
    Spec,
    View,
    broadcast_view,
    constant,
    decode_region,
    spec_again,
    view,
)
from fasterattn.kernels.blocks import Area, Keys, own_keys, rows_at, within_reach
from fasterattn.kernels.dropout import survives
from fasterattn.kernels.gradients import (
    AGAIN,
    EDGE,
    INTERIOR,
    Upstream,
    load_terms,
    scores_grad,
    weights_in,
)
from fasterattn.kernels.memory import (
    is_visible,
    line_pointers,
    load_tile,
    scaled,
    store_tile,
    zero_tile,
)
from fasterattn.kernels.plan import Plan
from fasterattn.kernels.program import Buffer
from fasterattn.kernels.scores import (
    Tile,
    add_product,
    has_nan,
    nan_unless_finite,
    only_seen,
    pair_products,
    score,
)
from fasterattn.kernels.walk import Walk, row_walks, step_at


class Results(NamedTuple):
    key: View
    value: View
    # See `padding_of`; if there is none, its pointer is None. Each key's sums are its own, so this
    # mask is applied to them at the end, and the loops are those of unmasked attention.
    padding: View
    add: Any  # a constexpr: whether to add to what the results hold


class OwnKeys(NamedTuple):
    """What a program holds throughout."""

    area: Area
    keys: Keys
    key: tl.tuple
    value: tl.tuple
    seen: tl.tensor  # [keys]: within some row's reach, and not padding


def padding_of(plan: Plan) -> Buffer | None:
    """The plan's mask, if all the rows that share a key head share it too."""
    mask = None if plan.classified is None else plan.classified.mask
    if mask is not None and mask.shape[2] == 1 and 1 in (mask.shape[1], plan.region.group):
        return mask
    return None


def sum_region(plan: Plan, upstream: Upstream, key: Buffer, value: Buffer, add: bool) -> None:
    """The plan's tiles must be listed by column, or not at all if it has padding."""
    tiling, mask = plan.tiling("key_grad"), padding_of(plan)
    padding = view(key)._replace(pointer=None) if mask is None else broadcast_view(mask, 0)
    results = Results(view(key), view(value), padding, constant(add))
    late = plan.encoded_region(), spec_again(tiling.spec)
    plan.launch(key_grad, (plan.key_programs(tiling),), tiling, upstream, results, *late)


@triton.jit
def key_grad(
    call: Call,
    encoded: Region,
    spec: tl.constexpr,
    upstream: Upstream,
    results: Results,
    encoded_copy: Region,
    again: tl.constexpr,
) -> None:
    region = decode_region(encoded)
    area, keys = own_keys(call, region, spec)
    if keys.start >= area.stop_key:
        return
    key, value = load_tile(call.key, keys), load_tile(call.value, keys)
    own = OwnKeys(area, keys, key, value, _is_seen(results.padding, area, region, keys))
    zeros = zero_tile(call.key, spec.keys), zero_tile(call.value, spec.keys)
    totals = _add_group(EDGE, call, region, upstream, own, results, zeros, spec)
    totals = _add_group(INTERIOR, call, region, upstream, own, results, totals, spec)

    # Worked out afresh from a copy, or it would all be spilled for the length of the loops.
    region = decode_region(encoded_copy)
    area, keys = own_keys(call, region, spec)
    own = OwnKeys(area, keys, key, value, _is_seen(results.padding, area, region, keys))
    # Whatever spoils a value's sum spoils its key's too, through the softmax's derivative.
    if has_nan(tl.where(own.seen, nan_unless_finite(totals[0]), 0.0)):
        totals = _add_group(AGAIN, call, region, upstream, own, results, zeros, again)

    key_total, value_total = scaled(totals[0], call.scale), totals[1]
    if call.dropout is not None:
        value_total = scaled(value_total, call.dropout.keep_scale)
    key_total = [tl.where(own.seen[:, None], part, 0.0) for part in key_total]
    value_total = [tl.where(own.seen[:, None], part, 0.0) for part in value_total]
    store_tile(results.key, keys, key_total, results.add)
    store_tile(results.value, keys, value_total, results.add)


@triton.jit
def _is_seen(padding: View, area: Area, region: Region, keys: Keys) -> tl.tensor:
    ends = area.first_row, area.stop_row - 1
    reached = within_reach(area, region, ends, keys.start, keys.steps)
    if padding.pointer is None:
        return reached
    else:
        line = line_pointers(padding, keys.batch, keys.heads * region.group, 0)
        return is_visible(line + keys.index.to(tl.int64) * padding.column_stride, reached)


@triton.jit
def _add_group(
    loop: tl.constexpr,
    call: Call,
    region: Region,
    upstream: Upstream,
    own: OwnKeys,
    results: Results,
    totals: tl.tuple,
    spec: Spec,
) -> tl.tuple:
    """Adds one loop's share from each query head that uses these keys."""
    # With no lists the heads have one walk, and one loop keeps the pipeline full for all.
    together = 1 if spec.has_tiles else region.group
    if results.padding.pointer is not None:
        together *= tl.max(own.seen.to(tl.int32), 0)
    for member in range(region.group if spec.has_tiles else 1):
        head = own.keys.heads * region.group + member
        walks = row_walks(call, region, own.area, own.keys, head, loop == AGAIN, spec)
        walk = walks[0 if loop == INTERIOR else 1]
        totals = _add_rows(loop, call, region, upstream, own, (head, together), walk, totals, spec)
    return totals


@triton.jit
def _add_rows(
    loop: tl.constexpr,
    call: Call,
    region: Region,
    upstream: Upstream,
    own: OwnKeys,
    heads: tl.tuple,
    walk: Walk,
    totals: tl.tuple,
    spec: Spec,
) -> tl.tuple:
    """`heads` holds the first head, and how many take the walk."""
    edge: tl.constexpr = loop != INTERIOR
    key_total, value_total = totals
    head, step, turns = heads[0], walk.first, (walk.stop - walk.first) * heads[1]
    if turns > 0:  # if the loop might not run, ptxas serialises its wgmma
        # An edge has no registers to spare for what could be hoisted out of it.
        for _ in tl.range(turns, num_stages=1 if loop == AGAIN else None, disable_licm=edge):
            start, kind = step_at(call, walk, step, spec)
            tile = Tile(own.area, rows_at(own.area, region, head, start, spec), own.keys, kind)
            query = load_tile(call.query, tile.rows, edge)
            output_grad = load_tile(upstream.output_grad, tile.rows, edge)
            scores, softcap_derivative = score(call, region, tile, (query, own.key), edge, spec)
            used_grad = pair_products(output_grad, own.value, spec)
            # After both products, so that no register holds a row's terms for long.
            normaliser, delta = load_terms(call, upstream, tile.rows, edge, spec)
            weights = weights_in(loop, call, scores, normaliser, spec)
            grad = scores_grad(call, tile, weights, used_grad, delta, spec)
            if call.dropout is not None:
                weights = tl.where(survives(call, tile, spec), weights, 0.0)
            grad *= softcap_derivative
            if loop == AGAIN:
                grad, query = only_seen(grad, scores, query)
                # NaN where `output_grad` is not finite. Reducing that here would serialise wgmma.
                weights += used_grad * 0.0
                weights, output_grad = only_seen(weights, scores, output_grad)
            key_total = add_product(key_total, grad, query, spec)
            value_total = add_product(value_total, weights, output_grad, spec)
            step += 1
            if not spec.has_tiles:
                head += tl.where(step == walk.stop, 1, 0)
                step = tl.where(step == walk.stop, walk.first, step)
    return key_total, value_total
