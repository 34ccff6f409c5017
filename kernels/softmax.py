"""The running state of an online softmax, and the weights that its saved statistics give back."""

from typing import NamedTuple

import triton
import triton.language as tl

from fasterattn.kernels.arguments import Call, Region, Spec
from fasterattn.kernels.blocks import Area, Rows
from fasterattn.kernels.memory import row_slot
from fasterattn.kernels.scores import HIDDEN, per_row

# The maximum of a row that has seen nothing. It is finite, so hidden scores give 0 and not NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)
# Below this, a shift's own rounding moves a weight by at most 1e-5 of itself.
_LARGEST_SHIFT = tl.constexpr(512.0)

# The slots of the statistics.
ROW_MAX, ROW_SUM, THRESHOLD = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# Unscaled scores have no top-k, and keep their own maximum in its slot: dividing ROW_MAX by the
# scale would not give back its bits.
_UNSCALED_MAX = THRESHOLD


class Softmax(NamedTuple):
    row_max: tl.tensor  # [rows]: the largest score so far
    row_sum: tl.tensor  # [rows]: the sum of exp(score - row_max)
    lost: tl.tensor  # [rows]: what rounding took from that sum


class Normaliser(NamedTuple):
    """What turns a row's scores into its weights."""

    row_max: tl.tensor
    reciprocal: tl.tensor  # of the row's sum
    shift: tl.tensor  # both in one: minus the base-2 log-sum-exp, or NaN if that is too large


@triton.jit
def decay(call: Call, scores: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """exp(score - row_max). Subtracting first is exact at the maximum, and cannot overflow."""
    return tl.exp2((scores - row_max) * call.to_log2)


@triton.jit
def begin(call: Call, area: Area, rows: Rows, spec: Spec) -> Softmax:
    """The state before any key. Where the keys are split, the first piece takes the sink."""
    row_max, row_sum = tl.full([spec.rows], LOWEST, tl.float32), tl.zeros([spec.rows], tl.float32)
    if call.sinks is not None:
        sinks = tl.load(call.sinks + rows.heads, rows.valid, other=HIDDEN)
        sinks = tl.where(tl.program_id(1) == 0, sinks, HIDDEN)
        row_max = tl.maximum(row_max, sinks)
        row_sum = decay(call, sinks, row_max)
    if call.sequences is not None:
        row_sum += tl.load(call.sequences.poison)
    if call.cache is not None:
        row_sum += tl.load(call.cache.poison + area.sequence)
    return Softmax(row_max, row_sum, tl.zeros_like(row_sum))


@triton.jit
def update(
    call: Call, state: Softmax, scores: tl.tensor, spec: Spec
) -> tuple[Softmax, tl.tensor, tl.tensor]:
    """The new state, the tile's unnormalised weights, and the factor for all earlier sums."""
    if spec.for_amd:  # where Triton 3.7 cannot always compile the other form
        row_max = tl.maximum(state.row_max, tl.max(scores, 1))
    else:
        # The outer reduction is of one column, and free. Without it, Triton 3.9 may carry two
        # copies of the maximum through the loop, and take every exponential twice.
        row_max = tl.max(tl.maximum(state.row_max[:, None], tl.max(scores, 1, keep_dims=True)), 1)
    weights, rescale = decay(call, scores, row_max[:, None]), decay(call, state.row_max, row_max)
    if call.query.pointer.dtype.element_ty == tl.float32:
        # Kahan's summation: after one dominant key, every later tile would be rounded away.
        before, step = state.row_sum * rescale, tl.fma(state.lost, rescale, tl.sum(weights, 1))
        row_sum = before + step
        lost = step - (row_sum - before)
    else:
        row_sum, lost = tl.fma(state.row_sum, rescale, tl.sum(weights, 1)), state.lost
    return Softmax(row_max, row_sum, lost), weights, rescale


@triton.jit
def save(call: Call, region: Region, rows: Rows, state: Softmax, spec: Spec) -> None:
    row_max = state.row_max
    if spec.unscaled:
        row_max = tl.maximum(row_max * call.scale, LOWEST)
    tl.store(row_slot(call.statistics, region, rows, ROW_MAX), row_max, rows.valid)
    tl.store(row_slot(call.statistics, region, rows, ROW_SUM), state.row_sum, rows.valid)
    if not spec.cut:
        tl.store(row_slot(call.statistics, region, rows, _UNSCALED_MAX), state.row_max, rows.valid)


@triton.jit
def restore(call: Call, region: Region, rows: Rows, spec: Spec) -> tuple[Normaliser, tl.tensor]:
    """The rows' normaliser, and their sums: 0 for an empty row."""
    slot: tl.constexpr = _UNSCALED_MAX if spec.unscaled else ROW_MAX
    row_max = tl.load(row_slot(call.statistics, region, rows, slot), rows.valid, other=0.0)
    row_sum = tl.load(row_slot(call.statistics, region, rows, ROW_SUM), rows.valid, other=0.0)
    divisor = tl.where(row_sum == 0, 1.0, row_sum)
    shift = tl.where(row_sum == 0, 0.0, tl.fma(row_max, -call.to_log2, -tl.log2(row_sum)))
    shift = tl.where(tl.abs(shift) < _LARGEST_SHIFT, shift, float("nan"))
    return Normaliser(row_max, 1.0 / divisor, shift), row_sum


@triton.jit
def weights_of(call: Call, scores: tl.tensor, normaliser: Normaliser, spec: Spec) -> tl.tensor:
    unnormalised = decay(call, scores, per_row(normaliser.row_max, spec))
    return unnormalised * per_row(normaliser.reciprocal, spec)


@triton.jit
def shifted_weights(call: Call, scores: tl.tensor, normaliser: Normaliser, spec: Spec) -> tl.tensor:
    """The same in two instructions for four, and good to 16 bits; or else NaN."""
    return tl.exp2(tl.fma(scores, call.to_log2, per_row(normaliser.shift, spec)))
