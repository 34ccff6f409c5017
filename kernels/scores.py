"""The scores of one tile. Forward, backward, weights and top-k all get theirs from `score`.

Kernels are compiled without floating-point contraction, so each step rounds as it is written.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fasterattn.kernels.arguments import (
    ADDED_SEQUENCES,
    FULL_TILE,
    TILE,
    Call,
    Region,
    Spec,
    View,
    decode,
)
from fasterattn.kernels.blocks import Area, Keys, Rows
from fasterattn.kernels.lists import own_lanes
from fasterattn.kernels.memory import line_pointers, region_size, scratch_row

HIDDEN = tl.constexpr(float("-inf"))
INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
# Below this, 1 - exp(-2x) cancels; up to it, the rational form is within 1e-9 of tanh.
_TANH_CROSSOVER = tl.constexpr(0.6)
# In an NVIDIA matrix unit's result, these bits of a column's number tell the thread, and the others
# the register. Tests that keep the two apart compare with constants, which take no registers.
_THREAD_BITS = tl.constexpr(0b110)


class Tile(NamedTuple):
    area: Area
    rows: Rows
    keys: Keys
    kind: tl.tensor  # FULL_TILE, or the index of the mask's pattern


@triton.jit
def per_row(vector: tl.tensor, spec: Spec) -> tl.tensor:
    return tl.expand_dims(vector, 0 if spec.transposed else 1)


@triton.jit
def per_key(vector: tl.tensor, spec: Spec) -> tl.tensor:
    return tl.expand_dims(vector, 1 if spec.transposed else 0)


@triton.jit
def pair_products(of_rows: tl.tuple, of_keys: tl.tuple, spec: Spec) -> tl.tensor:
    """The dot product of each row's vector with each key's, in the tile's orientation."""
    if not spec.transposed:
        return dot_products(of_rows, of_keys, None, spec)
    elif of_rows[0].dtype == tl.float32 and spec.precision == "tf32x3":
        # Swapping the operands would reorder the three passes, and so change some last bits.
        return tl.trans(dot_products(of_rows, of_keys, None, spec))
    else:
        return dot_products(of_keys, of_rows, None, spec)


@triton.jit
def dot_products(left: tl.tuple, right: tl.tuple, total: tl.tensor, spec: Spec) -> tl.tensor:
    """`left @ right.T`, plus `total` unless that is None."""
    products = tl.dot(left[0], tl.trans(right[0]), total, input_precision=spec.precision)
    for n in tl.static_range(1, len(left)):
        products = tl.dot(left[n], tl.trans(right[n]), products, input_precision=spec.precision)
    return products


@triton.jit
def add_product(total: tl.tuple, tile: tl.tensor, operand: tl.tuple, spec: Spec) -> tl.tuple:
    """`total + tile @ operand`, with the float32 tile rounded to the operand's dtype."""
    rounded = tile.to(operand[0].dtype)
    sums: tl.tuple = ()
    for part in tl.static_range(len(operand)):
        sums += (tl.dot(rounded, operand[part], total[part], input_precision=spec.precision),)
    return sums


@triton.jit
def only_seen(tile: tl.tensor, scores: tl.tensor, operand: tl.tuple) -> tuple[tl.tensor, tl.tuple]:
    """Factors whose product lacks the pairs that `scores` hide, which a 0 in `tile` cannot do for
    NaN or infinity. Those are lost from `operand`, so `tile` must show the ones that are seen."""
    finite = [tl.where(tl.abs(part) < INFINITY, part, tl.zeros_like(part)) for part in operand]
    return tl.where(scores == HIDDEN, 0.0, tile), finite


@triton.jit
def nan_unless_finite(tile: tl.tuple) -> tl.tensor:
    """For each line; or else 0."""
    probe = tl.sum(tile[0].to(tl.float32) * 0.0, 1)
    for part in tl.static_range(1, len(tile)):
        probe += tl.sum(tile[part].to(tl.float32) * 0.0, 1)
    return probe


@triton.jit
def has_nan(numbers: tl.tensor) -> tl.tensor:
    total = tl.sum(numbers)
    return total != total


@triton.jit
def score(
    call: Call, region: Region, tile: Tile, operands: tl.tuple, edge: tl.constexpr, spec: Spec
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, -inf where hidden or not selected, and the derivative of the softcap.

    `operands` are the queries and the keys. Off the `edge`, neither band nor mask hides a key.
    """
    scores = pair_products(operands[0], operands[1], spec)
    if not spec.unscaled:
        scores *= call.scale
    softcap_derivative = 1.0
    if call.softcap is not None:
        squashed = _tanh(scores * (1.0 / call.softcap))
        scores, softcap_derivative = squashed * call.softcap, tl.fma(-squashed, squashed, 1.0)
    if spec.has_bias:
        bias = _bias(call, tile, spec)
        scores = tl.where(bias == HIDDEN, HIDDEN, scores + bias)
    if call.alibi_slopes is not None:
        scores -= _alibi(call, region, tile, spec)
    if call.selection is not None:
        scores = tl.where(_selected(call, region, tile, spec), scores, HIDDEN)
    if spec.listed:
        scores = tl.where(is_listed(tile, spec), scores, HIDDEN)
    elif edge:
        visible = _in_band(region, tile, spec)
        if spec.has_tiles:
            visible &= _in_pattern(call, tile, spec)
        scores = tl.where(visible, scores, HIDDEN)
    return scores, softcap_derivative


@triton.jit
def is_listed(tile: Tile, spec: Spec) -> tl.tensor:
    return own_lanes(tile.rows, spec) & tile.keys.valid[None, :]


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """To float32 accuracy, from one exponential and one division."""
    square, decay = x * x, tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    small = tl.abs(x) < _TANH_CROSSOVER
    # Lambert's continued fraction, cut after five terms.
    top = x * tl.fma(square + 105.0, square, 945.0)
    bottom = tl.fma(tl.fma(square, 15.0, 420.0), square, 945.0)
    signed = tl.where(x < 0, decay - 1, 1 - decay)
    return tl.where(small, top, signed) / tl.where(small, bottom, 1 + decay)


@triton.jit
def _bias(call: Call, tile: Tile, spec: Spec) -> tl.tensor:
    pointers = score_pointers(call.bias, tile, spec)
    if spec.listed:
        inside = is_listed(tile, spec)
    else:
        # The view's own width, unlike the region's, tells the compiler when loads can be wide.
        inside = tile.rows.valid[:, None] & (tile.keys.index < call.bias.width)[None, :]
    terms = tl.load(pointers, inside, other=0.0)
    return (tl.trans(terms) if spec.transposed else terms).to(tl.float32)


@triton.jit
def score_pointers(bias: View, tile: Tile, spec: Spec) -> tl.tensor:
    """[rows, keys], into a bias or its gradient."""
    rows, keys = tile.rows, tile.keys
    # What changes along a walk is all in `starts`.
    starts = line_pointers(bias, rows.batch, rows.head, rows.start)
    starts += tl.cast(keys.start, tl.int64) * bias.column_stride
    lines = rows.steps.to(tl.int64) * bias.line_stride
    if spec.fold > 1:
        lines += (rows.heads - rows.head).to(tl.int64) * bias.head_stride
    offsets = lines[:, None] + keys.steps[None, :].to(tl.int64) * bias.column_stride
    return starts + offsets


@triton.jit
def _alibi(call: Call, region: Region, tile: Tile, spec: Spec) -> tl.tensor:
    slopes = _slopes(call, region, tile.area.sequence, tile.rows.heads)
    positions = tile.rows.index + (tile.area.shift + region.offset)
    distances = tl.abs(per_row(positions, spec) - per_key(tile.keys.index, spec))
    return per_row(slopes, spec) * (distances.to(tl.float32) + call.extra_distance)


@triton.jit
def _slopes(call: Call, region: Region, sequence: tl.tensor, heads: tl.tensor) -> tl.tensor:
    offsets, count = heads, region.heads
    if call.slope_strides is not None:
        offsets = heads.to(tl.int64) * decode(call.slope_strides.head)
        offsets += tl.cast(sequence, tl.int64) * decode(call.slope_strides.sequence)
        if call.sequences is not None:
            count = tl.where(sequence < region.sequences - ADDED_SEQUENCES, count, 0)
    return tl.load(call.alibi_slopes + offsets, heads < count, other=0.0)


@triton.jit
def _in_pattern(call: Call, tile: Tile, spec: Spec) -> tl.tensor:
    pattern = call.tiles.patterns + tile.kind.to(tl.int64) * TILE
    is_mixed = tile.kind + tl.zeros_like(tile.rows.index) != FULL_TILE
    words = tl.load(pattern + tile.rows.index % TILE, is_mixed, other=-1)
    return _bits(words, tile.keys.start, spec)


@triton.jit
def _in_band(region: Region, tile: Tile, spec: Spec) -> tl.tensor:
    """Bounds are worked out along the first axis, of which a thread holds only two lanes."""
    if spec.transposed:
        diagonal = tile.keys.index - tile.area.shift
        start, steps = tile.rows.start, tile.rows.steps[None, :]
        first = tl.maximum(diagonal - region.highest, tile.rows.first)
        last = tl.minimum(diagonal - region.lowest, tile.rows.last)
    else:
        diagonal = tile.rows.index + tile.area.shift
        start, steps = tile.keys.start, tile.keys.steps[None, :]
        first = diagonal + region.lowest
        last = tl.minimum(diagonal + region.highest, tile.area.stop_key - 1)
    of_thread, of_register = steps & _THREAD_BITS, steps & (-1 - _THREAD_BITS)
    past_first = of_register - ((first - start)[:, None] - of_thread)
    return past_first.to(tl.uint32) < tl.maximum(last - first + 1, 0).to(tl.uint32)[:, None]


@triton.jit
def selection_words(selection: tl.tensor, region: Region, tile: Tile) -> tl.tensor:
    """Pointers to the word of each row that holds the tile's keys."""
    column = (tile.keys.start - tile.area.first_key) // TILE
    return selection + column * region_size(region) + scratch_row(region, tile.rows)


@triton.jit
def _selected(call: Call, region: Region, tile: Tile, spec: Spec) -> tl.tensor:
    # Words of tiles that the band or the mask hides are never written. `score` hides those again.
    words = tl.load(selection_words(call.selection, region, tile), tile.rows.valid, other=0)
    return _bits(words, tile.keys.start - tile.area.first_key, spec)


@triton.jit
def _bits(words: tl.tensor, first_key: tl.tensor, spec: Spec) -> tl.tensor:
    """The tile of booleans that each row's int64 holds, tested 32 bits at a time."""
    tl.static_assert(spec.keys <= TILE)
    if spec.keys < TILE:
        words >>= first_key % TILE
    lanes = per_key(tl.arange(0, spec.keys), spec)
    low, high = per_row(words.to(tl.int32), spec), per_row((words >> 32).to(tl.int32), spec)
    shifted = tl.where(lanes < 32, low, high) >> (lanes & _THREAD_BITS)
    return shifted & (1 << (lanes & (31 - _THREAD_BITS))) != 0
