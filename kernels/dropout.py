"""The hash of `fasterattn._core.dropout`, on unsigned 32-bit words."""

import triton
import triton.language as tl

from fasterattn._core import dropout
from fasterattn.kernels.arguments import Call, Spec
from fasterattn.kernels.blocks import Rows
from fasterattn.kernels.scores import Tile, per_key, per_row

_DROPPED_BITS = tl.constexpr(32 - dropout.DRAW_BITS)
_KEY_STEP = tl.constexpr(dropout._KEY_STEP)
_FIRST_MULTIPLIER = tl.constexpr(dropout._FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(dropout._SECOND_MULTIPLIER)


@triton.jit
def survives(call: Call, tile: Tile, spec: Spec) -> tl.tensor:
    """Which weights of the tile dropout keeps."""
    seed = tl.load(call.dropout.seed)
    first = per_row(_row_word(seed.to(tl.uint32), tile.rows), spec)
    second = per_row(_row_word((seed >> 32).to(tl.uint32), tile.rows), spec)
    word = _scramble(first + per_key(tile.keys.index.to(tl.uint32) * _KEY_STEP, spec)) + second
    return (word * _SECOND_MULTIPLIER) >> _DROPPED_BITS >= tl.cast(
        call.dropout.threshold, tl.uint32
    )


@triton.jit
def _row_word(start: tl.tensor, rows: Rows) -> tl.tensor:
    word = _mix(_mix(start) + tl.cast(rows.batch, tl.uint32))
    return _mix(_mix(word + rows.heads.to(tl.uint32)) + rows.index.to(tl.uint32))


@triton.jit
def _scramble(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * _FIRST_MULTIPLIER
    return word ^ (word >> 15)


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = _scramble(word) * _SECOND_MULTIPLIER
    return word ^ (word >> 16)
