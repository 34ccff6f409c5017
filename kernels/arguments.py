"""The structs that kernels take. On the host they hold tensors and numbers; in a kernel, values.

A field that is None is a compile-time constant, so an option that is off costs nothing. A struct
that holds a View ends in `end=None`: Triton 3.6 forgets the constants of a nested tuple unless a
constant follows it.
"""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fasterattn import _problem

TILE = tl.constexpr(_problem.TILE)
FULL_TILE = tl.constexpr(_problem.FULL_TILE)
EMPTY_TILE = tl.constexpr(-2)
_SMALLEST_DOT = 16  # the least extent of any axis of a matrix unit's operands
_WIDE_STRIDE = 2**22  # below it, 256 lines and 256 columns together stay within an int32


class View(NamedTuple):
    """A strided [batch, heads, lines, width] tensor."""

    pointer: Any
    batch_stride: int
    head_stride: int
    line_stride: int
    column_stride: int
    width: Any
    # Constants, for `load_tile` and `store_tile`:
    lanes: Any = None  # the width, padded to a power of two
    wide: Any = None  # whether offsets within a tile need 64 bits


class Tiles(NamedTuple):
    """For each line of TILE x TILE tiles, those that are not empty, by rising index.

    If each line is of one kind throughout, `spans` holds that kind, and there are no entries.
    """

    spans: View  # [B, H, lines, 2]: where a line's entries start and stop in:
    indices: Any  # int32 [entries]: the tile's place along the line
    kinds: Any  # int32 [entries]: FULL_TILE, or an index into:
    patterns: Any  # int64 [patterns, TILE]; bit j of word i: query i sees key j
    end: None = None


class Sequences(NamedTuple):
    """Offsets of packed sequences that are known to be in order and to cover every token."""

    query_starts: Any  # int32 [sequences + 1]
    key_starts: Any
    poison: Any  # float32 []: NaN if the caller's offsets were bad, else 0


class Dropout(NamedTuple):
    seed: Any  # int64 []
    threshold: float  # a whole number below 2^24 + 1; a float, so that it is never specialised
    keep_scale: float


class Call(NamedTuple):
    """The operands and options of one attention call."""

    query: View
    key: View
    value: View
    statistics: Any  # float32 [B, H, 3, L], contiguous
    scale: float
    to_log2: float  # turns a difference of scores into a base-2 exponent
    softcap: float | None
    bias: Any  # View or None
    slopes: Any  # float32 [H] or None
    far: float  # what clamping the query offset took off every ALiBi distance
    sinks: Any  # float32 [H] or None
    dropout: Any  # Dropout or None
    tiles: Any  # Tiles or None
    sequences: Any  # Sequences or None
    selection: Any = None  # int64 [key tiles, the region's rows]: a bit for each kept key
    lse_grad: Any = None  # float32 [B, H, L], contiguous
    end: None = None


class Region(NamedTuple):
    """The sizes of a call, and the box of batches, key heads and query rows that a launch does."""

    heads: int
    group: int  # query heads for each key head
    queries: int
    keys: int
    sequences: int  # 1 unless packed
    lowest: int  # query i sees key j only if lowest <= j - i <= highest
    highest: int
    offset: int  # query i is at the position of key i + offset
    first_batch: int
    batches: int
    first_key_head: int
    key_heads: int
    first_row: int
    rows: int

    @property
    def size(self) -> int:
        """How many rows the box holds, over all its batches and query heads."""
        return self.batches * self.key_heads * self.group * self.rows


class Spec(NamedTuple):
    """What a kernel is compiled for, besides the types of its arguments. Each is a constexpr."""

    rows: Any  # query lanes in a tile
    keys: Any  # key lanes in a tile
    fold: Any  # query heads of one group that share a tile's query lanes
    transposed: Any  # tiles are [keys, rows]
    unscaled: Any  # scores stay bare dot products, and `to_log2` holds the scale
    cut: Any  # the region may start inside a block of rows
    precision: Any  # of float32 products
    # Whether `Call` has these. Triton 3.6 cannot compare a tuple that holds a View with None.
    has_bias: Any
    has_tiles: Any


def view(tensor: Tensor, least_lanes: int = _SMALLEST_DOT) -> View:
    """A tensor that is read and written by tile. Its width is a compile-time constant."""
    batch, head, line, column = tensor.stride()
    constants = _constants(tensor.shape[3], least_lanes, max(line, column) >= _WIDE_STRIDE)
    return View(tensor, batch, head, line, column, *constants)


def broadcast_view(tensor: Tensor, width: int) -> View:
    """A tensor whose axes of size 1 repeat."""
    batch, head, line, column = (
        0 if size == 1 else stride
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return View(tensor, batch, head, line, column, width)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


@functools.cache
def _constants(width: int, least_lanes: int, wide: bool) -> tuple[Any, Any, Any]:
    lanes = max(power_of_two(width), least_lanes)
    return tl.constexpr(width), tl.constexpr(lanes), tl.constexpr(wide)


# Triton compiles a kernel anew when an int in a tuple becomes 1 or a multiple of 16, and ignores
# `do_not_specialize` there. A sealed int is never either, so lengths cause no recompilation.
LONGEST = 2**27  # tokens; sealed sums of two lengths then fit an int32


def seal(number: int) -> int:
    return 4 * number + 2


@triton.jit
def unseal(number: tl.tensor) -> tl.tensor:
    return number >> 2


@triton.jit
def open_region(sealed: Region) -> Region:
    return Region(*[unseal(number) for number in sealed])
