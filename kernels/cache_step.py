"""One launch for all that comes before attention on a KV cache: ranges, rotation and the append.

Every program checks its own sequence's length and its own token's page, so none waits for another.
A sequence with a bad length appends nothing, and gets a range that `cache.py` refuses. Two that
append to one slot get such a range too, and neither writes that slot.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fasterattn._core import cache_step, quantised
from fasterattn._core.cache_step import Step
from fasterattn.kernels.arguments import (
    LONGEST,
    STEP_BYTES,
    View,
    ceil_div,
    constant,
    decode,
    encode,
    power_of_two,
)
from fasterattn.kernels.memory import line_pointers, store, table_entries
from fasterattn.kernels.program import Buffer, Program, run

_BAD_RANGE = tl.constexpr(cache_step.BAD_RANGE)
_HEADS_AT_ONCE = tl.constexpr(8)  # at head size 128, one 16-byte access for each thread
_SPANS_AT_ONCE = tl.constexpr(128)
_PER_CODE = tl.constexpr(1 / quantised.LARGEST_CODE)
_LARGEST_STEP = tl.constexpr(quantised.LARGEST_STEP)
# Adding this leaves the nearest whole number in the lowest bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)


class Places(NamedTuple):
    """The fields of a `Step` that say where keys lie. Every number is encoded."""

    table: Any
    lengths: Any
    leftpad: Any
    row_stride: int  # of the table, as is the next
    entry_stride: int
    lengths_stride: int
    leftpad_stride: int
    length: int
    longest: int
    pages: int
    page_size: int
    sequences: int
    behind: int | None


class Move(NamedTuple):
    """Tokens to read, and where they go. Both views are [batch or page, token, head, feature]."""

    source: View
    target: View
    tokens: int  # of each sequence; encoded, as is the next
    heads: int
    end: None = None


class Rotary(NamedTuple):
    cos: View  # [1, 1, positions, pairs]
    sin: View
    interleaved: Any  # both constexprs
    queries_advance: Any
    end: None = None


def prepare(step: Step, ranges: Tensor, rotated_query: Tensor | None) -> None:
    """Fills int32 `ranges [B, 3]`: each sequence's first key, their end, and its own number."""
    if ranges.shape[0]:
        run(_plan, step, ranges, rotated_query)


def _plan(program: Program, step: Any, ranges: Buffer, rotated_query: Any) -> None:
    pairs = (step.key, step.key_cache), (step.value, step.value_cache), (step.query, rotated_query)
    moves = [None if source is None else _describe_move(source, target) for source, target in pairs]
    sources = [source for source, _ in pairs if source is not None]
    tokens, heads = (max([1, *(x.shape[axis] for x in sources)]) for axis in (1, 2))
    appends, rotates, rotary = step.key is not None, step.cos is not None, None
    if rotates:
        flags = constant(step.interleaved), constant(step.queries_advance)
        rotary = Rotary(_view(step.cos), _view(step.sin), *flags)
    grid = ranges.shape[0] * tokens, ceil_div(heads, _HEADS_AT_ONCE.value)
    program.launch(
        _prepare_step,
        grid,
        _places(step, ranges.shape[0]),
        ranges,
        *moves,
        rotary,
        tokens,
        appends,
        rotates,
    )


def _describe_move(source: Buffer, target: Buffer) -> Move:
    return Move(_view(source), _view(target), encode(source.shape[1]), encode(source.shape[2]))


def _places(step: Any, sequences: int) -> Places:
    strides = (0, 0) if step.table is None else step.table.strides
    strides += tuple(0 if x is None else x.strides[0] for x in (step.lengths, step.leftpad))
    length = min(step.length, step.longest + 1)  # as bad as any greater one
    numbers = *strides, length, step.longest, step.pages, max(step.page_size, 1), sequences
    behind = None if step.behind is None else encode(min(step.behind, LONGEST))
    return Places._make((step.table, step.lengths, step.leftpad, *map(encode, numbers), behind))


def _view(buffer: Buffer) -> View:
    batch, token, line, column = (0, 0, *buffer.strides)[-4:]
    width, lanes = constant(buffer.shape[-1]), constant(power_of_two(buffer.shape[-1]))
    return View(buffer, batch, token, line, column, width, constant(1), constant(1), lanes, lanes)


@triton.jit(do_not_specialize=["tokens"])
def _prepare_step(
    places: Places,
    ranges: tl.tensor,
    key: Move,
    value: Move,
    query: Move,
    rotary: Rotary,
    tokens: tl.tensor,
    appends: tl.constexpr,  # whether there are a key and a value; see `Spec.has_bias`
    rotates: tl.constexpr,  # and the query and the tables
) -> None:
    """One program for some heads of a token."""
    sequence, token = tl.program_id(0) // tokens, tl.program_id(0) % tokens
    first, length, good = _range_of(places, sequence, True)
    stop = length

    if appends:
        stop += decode(key.tokens)
        place, page_size = length + token, decode(places.page_size)
        is_new, page = good & (place < stop), sequence
        if places.table is not None:
            page = tl.load(table_entries(places, sequence, place // page_size), is_new, other=0)
        is_new &= (page >= 0) & (page < decode(places.pages))
        slot = page, place % page_size
        if places.table is not None:
            is_new &= _claims(places, page, slot[1], slot[1] + 1, decode(key.tokens)) == 1
        _move(key, (sequence, token), slot, is_new, rotary, place, rotates)
        _move(value, (sequence, token), slot, is_new, rotary, place, False)
    if rotates:
        is_query = good & (token < decode(query.tokens))
        position = length + token if rotary.queries_advance else length
        _move(query, (sequence, token), (sequence, token), is_query, rotary, position, True)

    if (token == 0) & (tl.program_id(1) == 0):
        if appends and places.table is not None:
            good &= _has_own_slots(places, sequence, decode(key.tokens))
        if places.behind is not None:
            first = tl.maximum(first, length - decode(places.behind))
        line = ranges + 3 * sequence.to(tl.int64)
        tl.store(line, tl.where(good, first, _BAD_RANGE))
        tl.store(line + 1, tl.where(good, stop, _BAD_RANGE))
        tl.store(line + 2, sequence)


@triton.jit
def _range_of(places: Places, sequence: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its first key, its length before the append, and whether those are good."""
    first = _own(places.leftpad, places.leftpad_stride, sequence, exists, 0)
    length = _own(places.lengths, places.lengths_stride, sequence, exists, decode(places.length))
    good = exists & (first >= 0) & (first <= length) & (length <= decode(places.longest))
    return first, tl.where(good, length, 0).to(tl.int32), good


@triton.jit
def _own(
    numbers: tl.tensor,
    stride: tl.tensor,
    sequence: tl.tensor,
    exists: tl.tensor,
    otherwise: tl.tensor,
) -> tl.tensor:
    if numbers is None:
        return otherwise
    else:
        return tl.load(numbers + sequence.to(tl.int64) * decode(stride), exists, other=0)


@triton.jit
def _has_own_slots(places: Places, sequence: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Whether no other new token goes where one of this sequence's `count` does."""
    each = _most_spans(places, count)
    clashes = 0
    for own in range(sequence * each, (sequence + 1) * each):
        page, first, stop = _span(places, own + tl.arange(0, 1), each, count)
        clashes += (_claims(places, page, first, stop, count) > 1).to(tl.int32)
    return clashes == 0


@triton.jit
def _claims(
    places: Places, page: tl.tensor, first: tl.tensor, stop: tl.tensor, count: tl.tensor
) -> tl.tensor:
    """How many spans of the appends, of `count` tokens each, reach those slots of `page`."""
    each = _most_spans(places, count)
    claims = 0
    for start in range(0, decode(places.sequences) * each, _SPANS_AT_ONCE):
        pages, firsts, stops = _span(places, start + tl.arange(0, _SPANS_AT_ONCE), each, count)
        overlap = tl.maximum(firsts, first) < tl.minimum(stops, stop)
        claims += tl.sum((overlap & (pages == page)).to(tl.int32), 0)
    return claims


@triton.jit
def _most_spans(places: Places, count: tl.tensor) -> tl.tensor:
    return tl.cdiv(count - 1, decode(places.page_size)) + 1


@triton.jit
def _span(
    places: Places, numbers: tl.tensor, each: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The part of an append that lies in one page: that page, the first slot there, and the end."""
    sequence, size = numbers // each, decode(places.page_size)
    _, length, good = _range_of(places, sequence, sequence < decode(places.sequences))
    entry = length // size + numbers % each
    first = tl.maximum(length - entry * size, 0)
    stop = tl.where(good, tl.minimum(length + count - entry * size, size), 0)
    return tl.load(table_entries(places, sequence, entry), first < stop, other=0), first, stop


@triton.jit
def _move(
    move: Move,
    source: tl.tuple,
    target: tl.tuple,
    is_wanted: tl.tensor,
    rotary: Rotary,
    position: tl.tensor,
    rotates: tl.constexpr,
) -> None:
    """This program's heads of one token. `source` and `target` index the first two axes."""
    heads = tl.program_id(1) * _HEADS_AT_ONCE + tl.arange(0, _HEADS_AT_ONCE)[:, None]
    features = tl.arange(0, move.source.lanes)[None, :]
    # Through a width, since the interpreter of Triton 3.9 cannot spread a lone bool over a mask.
    is_read = features < tl.where(is_wanted, move.source.width, 0)
    inside = is_read & (heads < decode(move.heads))
    lines = line_pointers(move.source, source[0], source[1], heads)
    values = _features(move.source, lines, features, inside)
    if rotates:
        pairs: tl.constexpr = rotary.cos.width
        if rotary.interleaved:
            pair, is_second, distance = features // 2, features % 2 == 1, 1
        else:
            is_second, distance = features >= pairs, pairs
            pair = tl.where(is_second, features - pairs, features)
        turns = features < 2 * pairs
        partners = features + tl.where(is_second, -distance, distance)
        others = _features(move.source, lines, partners, inside & turns).to(tl.float32)
        cos = _table_row(rotary.cos, position, pair, is_read & turns)
        sin = _table_row(rotary.sin, position, pair, is_read & turns)
        turned = values.to(tl.float32) * cos + others * tl.where(is_second, sin, -sin)
        values = tl.where(turns, turned.to(values.dtype), values)
    lines = line_pointers(move.target, target[0], target[1], heads)
    if lines.dtype.element_ty == tl.uint8:
        values, steps = _quantised(values.to(tl.float32))
        places = tl.arange(0, STEP_BYTES)[None, :]
        has_step = (places < tl.where(is_wanted, STEP_BYTES, 0)) & (heads < decode(move.heads))
        store(lines + move.source.width + places, steps >> 8 * places, has_step, False)
    store(lines + features.to(tl.int64) * move.target.column_stride, values, inside, False)


@triton.jit
def _quantised(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As `quantize`: each code in the lowest byte of an int32, and the bits of each step."""
    largest = tl.max(tl.abs(rows), 1, keep_dims=True)
    least = (largest > 0).to(tl.int32).to(tl.float32, bitcast=True)  # `LEAST_STEP`, or 0
    steps = tl.minimum(largest * _PER_CODE, _LARGEST_STEP) + least
    steps += tl.sum(rows * 0, 1, keep_dims=True)
    codes = tl.where(steps > 0, tl.div_rn(rows, steps), 0.0) + _ROUNDER
    return codes.to(tl.int32, bitcast=True), steps.to(tl.int32, bitcast=True)


@triton.jit
def _table_row(table: View, position: tl.tensor, pairs: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return _features(table, line_pointers(table, 0, 0, position), pairs, inside).to(tl.float32)


@triton.jit
def _features(view: View, lines: tl.tensor, features: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(lines + features.to(tl.int64) * view.column_stride, inside, other=0.0)
