"""What the backward kernels share: each row's terms, and the gradient of a tile's scores.

`query_grad` owns rows, and `key_grad` owns keys. Each recomputes the weights, and neither uses
atomics, so gradients repeat bit for bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fasterattn.kernels import softmax
from fasterattn.kernels.arguments import Call, Spec, View, constant, view
from fasterattn.kernels.blocks import Rows
from fasterattn.kernels.dropout import survives
from fasterattn.kernels.memory import line_pointers, load_tile
from fasterattn.kernels.plan import Plan
from fasterattn.kernels.program import Buffer
from fasterattn.kernels.scores import Tile, per_row
from fasterattn.kernels.softmax import Normaliser

# A kernel's loops. The third runs only if the first two leave sums that are not finite, as a hidden
# NaN does, and `shifted_weights` for a row of huge scores. It starts again, and has neither fault.
INTERIOR, EDGE, AGAIN = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# In a narrower table a tile has fewer elements than threads, and Triton does not prefetch it.
_TERMS = tl.constexpr(4)


class Upstream(NamedTuple):
    output_grad: View
    # What `query_grad` leaves for the other kernels, as float32 [B, H, L, _TERMS]:
    row_terms: View  # the shift, the mean, the maximum and the reciprocal
    rare_terms: View  # the rest of the Delta; only with dropout or a gradient of the lse
    end: None = None


class Delta(NamedTuple):
    """What the softmax's derivative takes from each weight's gradient, and adds to it."""

    mean: tl.tensor  # the weighted mean of those gradients, dO . O
    lse_grad: tl.tensor
    rounding: tl.tensor  # under dropout, a gradient this close to the mean equals it


def new_upstream(plan: Plan, output_grad: Buffer, lse_grad: Buffer | None) -> Upstream:
    def new_table() -> View:
        (batch, heads, queries, _), terms = output_grad.shape, _TERMS.value
        # Padded so that the outer strides are multiples of 16 at any length: one compilation.
        padded = plan.program.scratch(torch.float32, batch, heads, queries + -queries % 4, terms)
        table = view(padded.narrow(2, 0, queries), terms)
        return table._replace(line_stride=_TERMS, multiple=constant(1))

    row_terms = new_table()
    rare_terms = row_terms if plan.call.dropout is lse_grad is None else new_table()
    return Upstream(view(output_grad), row_terms, rare_terms)


@triton.jit
def _load_columns(table: View, rows: Rows, edge: tl.constexpr, spec: Spec) -> tl.tuple:
    evens, odds = tl.split(tl.reshape(load_tile(table, rows, edge)[0], [spec.rows, 2, 2]))
    first, third = tl.split(evens)
    second, fourth = tl.split(odds)
    return first, second, third, fourth


@triton.jit
def _store_columns(table: View, rows: Rows, columns: tl.tuple) -> None:
    pointers = line_pointers(table, rows.batch, rows.heads, rows.index)
    for column in tl.static_range(len(columns)):
        tl.store(pointers + column, columns[column], rows.valid)


@triton.jit
def load_terms(
    call: Call, upstream: Upstream, rows: Rows, edge: tl.constexpr, spec: Spec
) -> tuple[Normaliser, Delta]:
    shift, mean, row_max, reciprocal = _load_columns(upstream.row_terms, rows, edge, spec)
    rare = 0.0, 0.0
    if call.dropout is not None or call.lse_grad is not None:
        rare = _load_columns(upstream.rare_terms, rows, edge, spec)
    return Normaliser(row_max, reciprocal, shift), Delta(mean, rare[0], rare[1])


@triton.jit
def store_terms(
    call: Call, upstream: Upstream, rows: Rows, normaliser: Normaliser, delta: Delta
) -> None:
    terms = normaliser.shift, delta.mean, normaliser.row_max, normaliser.reciprocal
    _store_columns(upstream.row_terms, rows, terms)
    if call.dropout is not None or call.lse_grad is not None:
        _store_columns(upstream.rare_terms, rows, (delta.lse_grad, delta.rounding))


@triton.jit
def weights_in(
    loop: tl.constexpr, call: Call, scores: tl.tensor, normaliser: Normaliser, spec: Spec
) -> tl.tensor:
    if spec.shifted and loop != AGAIN:
        return softmax.shifted_weights(call, scores, normaliser, spec)
    else:
        return softmax.weights_of(call, scores, normaliser, spec)


@triton.jit
def scores_grad(
    call: Call, tile: Tile, weights: tl.tensor, used_grad: tl.tensor, delta: Delta, spec: Spec
) -> tl.tensor:
    """`used_grad` is the gradient of the weights after dropout."""
    if call.dropout is not None:
        used_grad = tl.where(survives(call, tile, spec), used_grad * call.dropout.keep_scale, 0.0)
    centred = used_grad - per_row(delta.mean, spec)
    if call.dropout is not None:
        centred = tl.where(tl.abs(centred) < per_row(delta.rounding, spec), 0.0, centred)
    if call.lse_grad is not None:
        centred += per_row(delta.lse_grad, spec)
    return weights * centred
