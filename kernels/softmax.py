"""The running state of an online softmax, and the weights that its saved statistics give back."""

from typing import NamedTuple

import triton
import triton.language as tl

from fasterattn.kernels.arguments import Call, Region, Spec
from fasterattn.kernels.blocks import Rows
from fasterattn.kernels.memory import row_slot
from fasterattn.kernels.scores import HIDDEN, per_row

# The peak of a row that has seen nothing. It is finite, so that hidden scores give 0 and not NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)

# The slots of the statistics. The last holds the threshold under top-k, and otherwise the peak in
# the scores' own units: dividing LARGEST by the scale would not give back its bits.
LARGEST, TOTAL, PRIVATE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Softmax(NamedTuple):
    peak: tl.tensor  # [rows]: the largest score so far
    total: tl.tensor  # [rows]: the sum of exp(score - peak)
    lost: tl.tensor  # [rows]: what rounding took from that sum


class Normaliser(NamedTuple):
    """What turns a row's scores into its weights."""

    peak: tl.tensor
    reciprocal: tl.tensor  # of the total


@triton.jit
def decay(call: Call, scores: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """exp(score - peak). Subtracting before scaling is exact at the peak, and cannot overflow."""
    return tl.exp2((scores - peak) * call.to_log2)


@triton.jit
def begin(call: Call, rows: Rows, spec: Spec) -> Softmax:
    """The state before any key. Where the keys are split, the first piece takes the sink."""
    peak, total = tl.full([spec.rows], LOWEST, tl.float32), tl.zeros([spec.rows], tl.float32)
    if call.sinks is not None:
        sinks = tl.load(call.sinks + rows.heads, rows.valid, other=HIDDEN)
        sinks = tl.where(tl.program_id(1) == 0, sinks, HIDDEN)
        peak = tl.maximum(peak, sinks)
        total = decay(call, sinks, peak)
    if call.sequences is not None:
        total += tl.load(call.sequences.poison)
    return Softmax(peak, total, tl.zeros_like(total))


@triton.jit
def update(call: Call, state: Softmax, scores: tl.tensor) -> tuple[Softmax, tl.tensor, tl.tensor]:
    """The new state, the tile's unnormalised weights, and the factor for all earlier sums."""
    peak = tl.maximum(state.peak, tl.max(scores, 1))
    weights, rescale = decay(call, scores, peak[:, None]), decay(call, state.peak, peak)
    if call.query.pointer.dtype.element_ty == tl.float32:
        # Kahan's summation: after one dominant key, every later tile would be rounded away.
        before, step = state.total * rescale, tl.fma(state.lost, rescale, tl.sum(weights, 1))
        total = before + step
        lost = step - (total - before)
    else:
        total, lost = tl.fma(state.total, rescale, tl.sum(weights, 1)), state.lost
    return Softmax(peak, total, lost), weights, rescale


@triton.jit
def save(call: Call, region: Region, rows: Rows, state: Softmax, spec: Spec) -> None:
    largest = state.peak
    if spec.unscaled:
        largest = tl.maximum(largest * call.scale, LOWEST)
    tl.store(row_slot(call.statistics, region, rows, LARGEST), largest, rows.valid)
    tl.store(row_slot(call.statistics, region, rows, TOTAL), state.total, rows.valid)
    if call.selection is None:
        tl.store(row_slot(call.statistics, region, rows, PRIVATE), state.peak, rows.valid)


@triton.jit
def restore(call: Call, region: Region, rows: Rows, spec: Spec) -> tuple[Normaliser, tl.tensor]:
    """The rows' normaliser, and which of them are empty."""
    slot: tl.constexpr = PRIVATE if spec.unscaled else LARGEST
    peak = tl.load(row_slot(call.statistics, region, rows, slot), rows.valid, other=0.0)
    total = tl.load(row_slot(call.statistics, region, rows, TOTAL), rows.valid, other=0.0)
    return Normaliser(peak, 1.0 / tl.where(total == 0, 1.0, total)), total == 0


@triton.jit
def weights_of(call: Call, scores: tl.tensor, normaliser: Normaliser, spec: Spec) -> tl.tensor:
    unnormalised = decay(call, scores, per_row(normaliser.peak, spec))
    return unnormalised * per_row(normaliser.reciprocal, spec)
