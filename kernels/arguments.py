"""The structs that kernels take. On the host they hold buffers and numbers; in a kernel, values.

A field that is None is a compile-time constant, so an option that is off costs nothing. A struct
that holds a View ends in `end=None`: Triton 3.6 forgets the constants of a nested tuple unless a
constant follows it.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fasterattn._core import problem

TILE = tl.constexpr(problem.TILE)
FULL_TILE = tl.constexpr(problem.FULL_TILE)
EMPTY_TILE = tl.constexpr(-2)
_SMALLEST_DOT = 16  # the least extent of any axis of a matrix unit's operands
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
STEP_BYTES = tl.constexpr(problem.STEP_BYTES)
KNOWN_MULTIPLE = 16  # Triton notices by itself when an int is a multiple of this, and no other


class View(NamedTuple):
    """A strided [batch, heads, lines, width] tensor."""

    pointer: Any
    batch_stride: int
    head_stride: int
    line_stride: int
    column_stride: int
    width: Any
    # The rest are constants.
    multiple: Any  # divides the first three strides, so that loads can be that wide
    # A tile is made of parts, each a power of two wide: 80 features are 64 and 16.
    parts: Any = None
    lanes: Any = None  # of each but the last
    last_lanes: Any = None
    wide: Any = None  # whether offsets need 64 bits, which take twice the registers
    # The dtype of a tile, if keys or values are stored narrower. uint8 ones are quantised.
    widened: Any = None


class Tiles(NamedTuple):
    """For each line of TILE x TILE tiles: its full ones, then its mixed ones, by rising index.

    If each line is of one kind throughout, `spans` holds that kind, and there are no entries.
    """

    spans: View  # [B, H, lines, 3]: where a line starts, turns to mixed tiles, and stops in:
    entries: Any  # int32 [entries, 2]: the place along the line; FULL_TILE, or an index into:
    patterns: Any  # int64 [patterns, TILE]; bit j of word i: query i sees key j
    end: None = None


class Lists(NamedTuple):
    """The keys that each row lists: the caller's `indices`, or those that top-k chose."""

    entries: View  # [B, heads, L, n] of any ints; a row's `width` keys are encoded
    sharing: int  # encoded: how many query heads in a row use one head of the entries
    block_size: int | None  # encoded; None if each entry is one key
    mask: View  # uint8, read at the listed keys alone; its pointer is None if there is none
    # If top-k chose them, the entries are [the region's rows, n], and only padding follows:
    lengths: Any = None  # int32 [the region's rows]
    scores: Any = None  # float32, laid out as the entries are
    end: None = None


class Sequences(NamedTuple):
    """Offsets of packed sequences that are known to be in order and to cover every token."""

    query_starts: Any  # int32 [sequences + 1]
    key_starts: Any  # not read with a cache
    poison: Any  # float32 []: NaN if the caller's offsets were bad, else 0


# Two more sequences hold the tokens past the last offset: one the queries, the other the keys.
ADDED_SEQUENCES = tl.constexpr(2)


class Cache(NamedTuple):
    """Each sequence's keys in a KV cache, counted along its pages, which are known to exist."""

    first_keys: Any  # int32 [sequences], as are the next two
    stop_keys: Any
    key_batches: Any  # its only page; or, if `Spec.page_size` is set, its row of the table
    poison: Any  # float32 [sequences]: NaN if the caller's range or pages were bad, else 0
    table: Any  # int32 or int64 [rows, entries]
    row_stride: int  # both encoded
    entry_stride: int


class SlopeStrides(NamedTuple):
    """Of ALiBi's slopes [H, sequences]. Both are encoded."""

    head: int
    sequence: int


class Dropout(NamedTuple):
    seed: Any  # int64 []
    threshold: float  # a whole number below 2^24 + 1; a float, so that it is never specialised
    keep_scale: float


class Call(NamedTuple):
    """The operands and options of one attention call."""

    query: View
    key: View
    value: View
    statistics: Any  # float32 [B, H, 3, L], contiguous; None if nothing will read them
    scale: float
    to_log2: float  # turns a difference of scores into a base-2 exponent
    softcap: float | None
    bias: Any  # View or None
    alibi_slopes: Any  # float32 [H], [H, sequences] or None
    slope_strides: Any  # SlopeStrides or None
    extra_distance: float  # what clamping the query offset took off every ALiBi distance
    sinks: Any  # float32 [H] or None
    dropout: Any  # Dropout or None
    tiles: Any  # Tiles or None
    sequences: Any  # Sequences or None
    cache: Any  # Cache or None
    selection: Any = None  # int64 [key tiles, the region's rows]: a bit for each kept key
    lists: Any = None  # Lists or None
    only_rows: Any = None  # int8 [B, H, L], contiguous: a launch leaves out the rows that hold 0
    lse_grad: Any = None  # float32 [B, H, L], contiguous
    end: None = None


class Region(NamedTuple):
    """The sizes of a call, and the box of batches, key heads and query rows that a launch does."""

    heads: int
    group: int  # query heads for each key head
    queries: int
    keys: int  # with a cache, the slots of one sequence's pages
    sequences: int  # 1 unless packed
    lowest: int  # query i sees key j only if lowest <= j - i <= highest
    highest: int
    offset: int  # query i is at the position of key i + offset
    sorted_programs: int  # about how many programs in a row start longest first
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
    listed: Any  # queries that divide the key lanes among their lists; 0 if there are no lists
    scored: Any  # the lists' own scores serve, so that no key is read
    transposed: Any  # tiles are [keys, rows]
    unscaled: Any  # scores stay bare dot products, and `to_log2` holds the scale
    shifted: Any  # the backward pass tries `shifted_weights` first
    cut: Any  # the call has top-k, so the region may start inside a block of rows
    precision: Any  # of float32 products
    page_size: Any  # 0 unless a sequence's keys may lie in several pages
    for_amd: Any
    # Whether `Call` has these. Triton 3.6 cannot compare a tuple that holds a View with None.
    has_bias: Any
    has_tiles: Any


def spec_again(spec: Spec) -> Spec:
    """The smallest steps: a loop that hardly ever runs must not decide what is spilled."""
    walked = "rows" if spec.transposed.value else "keys"
    return spec._replace(**{walked: constant(_SMALLEST_DOT)})


def view(buffer: Any, least_lanes: int = _SMALLEST_DOT) -> View:
    """A buffer that is read and written by tile. Its width is a compile-time constant."""
    batch, head, line, column = buffer.strides
    width, *parts = _width_and_parts(problem.features_of(buffer), least_lanes)
    multiple, wide = _multiple(batch, head, line), constant(buffer.span() >= 2**31)
    return View._make((buffer, batch, head, line, column, width, multiple, *parts, wide, None))


def stored_view(buffer: Any, query: Any) -> View:
    """Of keys or values, whose tiles take the dtype of the query."""
    is_narrow = buffer.dtype is not query.dtype
    return view(buffer)._replace(widened=constant(_DTYPES[query.dtype]) if is_narrow else None)


def broadcast_view(buffer: Any, width: int) -> View:
    """A buffer whose axes of size 1 repeat."""
    batch, head, line, column = (
        0 if size == 1 else stride
        for size, stride in zip(buffer.shape, buffer.strides, strict=True)
    )
    return View(buffer, batch, head, line, column, width, constant(1))


def in_parts(argument: Any, count: int, least_lanes: int) -> Any:
    """The same argument of a kernel, with each tile cut finer, into `count` parts at most."""
    if isinstance(argument, View):
        if argument.parts is None:
            return argument
        parts, lanes = argument.parts.value, argument.lanes.value
        pieces = min(count // parts, lanes // least_lanes)  # of the first part
        if pieces <= 1:
            return argument
        narrow = constant(lanes // pieces)
        last = narrow if parts == 1 else argument.last_lanes
        return argument._replace(parts=constant(pieces + parts - 1), lanes=narrow, last_lanes=last)
    if isinstance(argument, tuple):
        return type(argument)(*[in_parts(field, count, least_lanes) for field in argument])
    return argument


def all_lanes(view: View) -> int:
    return (view.parts.value - 1) * view.lanes.value + view.last_lanes.value


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


constant = functools.lru_cache(maxsize=None, typed=True)(tl.constexpr)


def _multiple(*strides: int) -> Any:
    common = math.gcd(KNOWN_MULTIPLE, *strides)
    return constant(1 if common == KNOWN_MULTIPLE else common)


@functools.cache
def _width_and_parts(width: int, least_lanes: int) -> tuple[Any, ...]:
    padded = max(power_of_two(width), least_lanes)
    rest = max(power_of_two(width - padded // 2), least_lanes)
    parts = (2, padded // 2, rest) if rest < padded // 2 else (1, padded, padded)
    return tuple(map(constant, (width, *parts)))


# Triton compiles a kernel anew when an int in a tuple becomes 1 or a multiple of 16, and ignores
# `do_not_specialize` there. An encoded int is never either, so lengths cause no recompilation.
LONGEST = 2**27  # tokens; encoded sums of two lengths then fit an int32


def encode(number: int) -> int:
    return 4 * number + 2


def decoded(number: int) -> int:
    return number >> 2


@triton.jit
def decode(number: tl.tensor) -> tl.tensor:
    return number >> 2


@triton.jit
def decode_region(encoded: Region) -> Region:
    return Region(*[decode(number) for number in encoded])
