"""The scores of one tile. Forward, backward, weights and top-k all get theirs from `score`.

Kernels are compiled without floating-point contraction, so each step rounds as it is written.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fasterattn.kernels.arguments import FULL_TILE, TILE, Call, Region, Spec
from fasterattn.kernels.blocks import Area, Keys, Rows
from fasterattn.kernels.memory import line_pointers, region_size, scratch_row

HIDDEN = tl.constexpr(float("-inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
# Below this, 1 - exp(-2x) cancels; up to it, the rational form is within 1e-9 of tanh.
_TANH_CROSSOVER = tl.constexpr(0.6)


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
def pair_products(of_rows: tl.tensor, of_keys: tl.tensor, spec: Spec) -> tl.tensor:
    """The dot product of each row's vector with each key's, in the tile's orientation."""
    if not spec.transposed:
        return tl.dot(of_rows, tl.trans(of_keys), input_precision=spec.precision)
    elif of_rows.dtype == tl.float32 and spec.precision == "tf32x3":
        # Swapping the operands would reorder the three passes, and so change some last bits.
        return tl.trans(tl.dot(of_rows, tl.trans(of_keys), input_precision=spec.precision))
    else:
        return tl.dot(of_keys, tl.trans(of_rows), input_precision=spec.precision)


@triton.jit
def add_product(total: tl.tensor, tile: tl.tensor, operand: tl.tensor, spec: Spec) -> tl.tensor:
    """`total + tile @ operand`, with the float32 tile rounded to the operand's dtype."""
    return tl.dot(tile.to(operand.dtype), operand, total, input_precision=spec.precision)


@triton.jit
def score(
    call: Call, region: Region, tile: Tile, query: tl.tensor, key: tl.tensor, spec: Spec
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, -inf where hidden or not selected, and the derivative of the softcap."""
    scores = pair_products(query, key, spec)
    if not spec.unscaled:
        scores *= call.scale
    cap_slope = 1.0
    if call.softcap is not None:
        squashed = _tanh(scores * (1.0 / call.softcap))
        scores, cap_slope = squashed * call.softcap, tl.fma(-squashed, squashed, 1.0)
    if spec.has_bias:
        bias = _bias(call, tile, spec)
        scores = tl.where(bias == HIDDEN, HIDDEN, scores + bias)
    if call.slopes is not None:
        scores -= _alibi(call, region, tile, spec)
    if call.selection is not None:
        scores = tl.where(_selected(call, region, tile, spec), scores, HIDDEN)

    # Most tiles are wholly visible. The branches are uniform, so those tiles skip the tests.
    if _crosses_band(region, tile, spec):
        scores = tl.where(_in_band(region, tile, spec), scores, HIDDEN)
    if spec.has_tiles:  # noqa: SIM102 (the first test is made at compile time)
        if tile.kind != FULL_TILE:
            pattern = call.tiles.patterns + tile.kind.to(tl.int64) * TILE
            words = tl.load(pattern + tile.rows.index % TILE)
            scores = tl.where(_bits(words, tile.keys.start, spec), scores, HIDDEN)
    return scores, cap_slope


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
    lines = line_pointers(call.bias, tile.rows.batch, tile.rows.heads, tile.rows.index)
    columns = tile.keys.index.to(tl.int64) * call.bias.column_stride
    # The view's own width, unlike the region's, tells the compiler when loads can be wide.
    inside = per_row(tile.rows.valid, spec) & per_key(tile.keys.index < call.bias.width, spec)
    pointers = per_row(lines, spec) + per_key(columns, spec)
    return tl.load(pointers, inside, other=0.0).to(tl.float32)


@triton.jit
def _alibi(call: Call, region: Region, tile: Tile, spec: Spec) -> tl.tensor:
    slopes = tl.load(call.slopes + tile.rows.heads, tile.rows.heads < region.heads, other=0.0)
    positions = tile.rows.index + (tile.area.shift + region.offset)
    distances = tl.abs(per_row(positions, spec) - per_key(tile.keys.index, spec))
    return per_row(slopes, spec) * (distances.to(tl.float32) + call.far)


@triton.jit
def _crosses_band(region: Region, tile: Tile, spec: Spec) -> tl.tensor:
    """Whether the band's edges pass through the tile, or its second axis has unused lanes."""
    last_key = tile.keys.start + (spec.keys - 1)
    below = tile.keys.start - tile.rows.last < tile.area.shift + region.lowest
    above = last_key - tile.rows.first > tile.area.shift + region.highest
    if spec.transposed:
        return below | above | (tile.rows.last - tile.rows.first < spec.rows - 1)
    else:
        return below | above | (last_key >= tile.area.stop_key)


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
    return (steps >= (first - start)[:, None]) & (steps <= (last - start)[:, None])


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
    return tl.where(lanes < 32, low, high) & (1 << lanes % 32) != 0
