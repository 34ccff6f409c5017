"""Tiles of keys that are gathered from each row's own list.

A tile holds a few queries, each with the heads that share its list. They divide the key lanes
among them, and a row's scores in the lanes of another query are hidden. So the products are those
of a dense tile, and a key is read once for all the heads. The products that are wasted cost less
than gathering the keys does.
"""

import dataclasses
from typing import Any

import torch
import triton
import triton.language as tl

from fasterattn._core.problem import Problem
from fasterattn.kernels.arguments import (
    FULL_TILE,
    LONGEST,
    TILE,
    Call,
    Lists,
    Region,
    Spec,
    Tiles,
    View,
    broadcast_view,
    constant,
    decode,
    encode,
)
from fasterattn.kernels.blocks import Area, Keys, Rows
from fasterattn.kernels.memory import is_visible, line_pointers, scratch_row
from fasterattn.kernels.program import Buffer

_WIDEST = 2 * LONGEST  # leaves room for a last block that is cut
_NO_MASK = View(None, 0, 0, 0, 0, 0, constant(1))


def _block_size(problem: Problem) -> int:
    assert problem.index_block_size is not None
    return min(problem.index_block_size, max(problem.key.shape[2], 1))


def listed_width(problem: Problem) -> int:
    """How many keys a row of the problem's `indices` has room for."""
    assert problem.indices is not None
    return problem.indices.shape[3] * _block_size(problem)


def given_lists(problem: Problem) -> Lists:
    indices: Any = problem.indices
    mask: Any = problem.mask
    size, width = _block_size(problem), listed_width(problem)
    if width > _WIDEST:
        raise ValueError(
            f'backend="triton" takes indices that list up to {_WIDEST} keys for a row, got '
            f"{indices.shape[3]} entries of {size} keys"
        )
    return Lists(
        broadcast_view(indices, encode(width)),
        encode(problem.query.shape[1] // indices.shape[1]),
        None if size == 1 else encode(size),
        _NO_MASK
        if mask is None
        else broadcast_view(dataclasses.replace(mask, dtype=torch.uint8), 0),
    )


def chosen_lists(entries: Buffer, lengths: Buffer, scores: Buffer) -> Lists:
    """`entries` and `scores` are [rows, n] and contiguous. They have only visible keys."""
    width = entries.shape[1]
    view = View(entries, 0, 0, width, 1, encode(width), constant(1))
    return Lists(view, encode(1), None, _NO_MASK, lengths, scores)


@triton.jit
def own_lanes(rows: Rows, spec: Spec) -> tl.tensor:
    """[rows, keys]: whether the key lane is for that row's list."""
    owners = tl.arange(0, spec.keys) // (spec.keys // spec.listed)
    return (rows.steps[:, None] == owners[None, :]) & rows.valid[:, None]


@triton.jit
def places_at(step: tl.tensor, spec: Spec) -> tl.tensor:
    """For each key lane, its place among the keys that its query lists."""
    each: tl.constexpr = spec.keys // spec.listed
    return tl.cast(step, tl.int32) * each + tl.arange(0, spec.keys) % each


@triton.jit
def listed_steps(call: Call, region: Region, rows: Rows, spec: Spec) -> tl.tensor:
    if call.lists.lengths is None:
        longest = decode(call.lists.entries.width)
    else:
        lengths = tl.load(call.lists.lengths + scratch_row(region, rows), rows.valid, other=0)
        longest = tl.max(lengths, 0)
    return tl.cdiv(longest, spec.keys // spec.listed)


@triton.jit
def listed_keys(
    call: Call, region: Region, area: Area, rows: Rows, step: tl.tensor, spec: Spec
) -> Keys:
    """A lane is not valid, and nothing is read for it, if its entry is stray or its key hidden."""
    owners, places = _owners(call.lists, rows, step, spec)
    if call.lists.lengths is None:
        index = _given_keys(call.lists, region, owners, places)
        valid = _is_seen(call, region, owners, index, spec)
    else:
        offsets = _chosen_offsets(call.lists, region, owners, places)
        index = tl.load(call.lists.entries.pointer + offsets, owners.valid, other=-1)
        valid = index >= 0
    return Keys(area.key_batch, rows.head // region.group, 0, index, index, valid)


@triton.jit
def chosen_scores(call: Call, region: Region, rows: Rows, step: tl.tensor, spec: Spec) -> tl.tensor:
    """For each key lane, the score by which top-k chose it. Padding's is undefined."""
    owners, places = _owners(call.lists, rows, step, spec)
    offsets = _chosen_offsets(call.lists, region, owners, places)
    return tl.load(call.lists.scores + offsets, owners.valid, other=0.0)


@triton.jit
def _owners(lists: Lists, rows: Rows, step: tl.tensor, spec: Spec) -> tuple[Rows, tl.tensor]:
    """For each key lane, the query that lists it, and its place in that list."""
    steps = tl.arange(0, spec.keys) // (spec.keys // spec.listed)
    tokens, places = rows.start + steps, places_at(step, spec)
    valid = (tokens >= rows.first) & (tokens <= rows.last) & (places < decode(lists.entries.width))
    return Rows(rows.batch, rows.head, rows.start, steps, tokens, valid, rows.head, 0, 0), places


@triton.jit
def _chosen_offsets(lists: Lists, region: Region, owners: Rows, places: tl.tensor) -> tl.tensor:
    return scratch_row(region, owners) * lists.entries.line_stride + places


@triton.jit
def _given_keys(lists: Lists, region: Region, owners: Rows, places: tl.tensor) -> tl.tensor:
    """int32; -1 where there is no key."""
    size = 1 if lists.block_size is None else decode(lists.block_size)
    head = owners.head // decode(lists.sharing)
    lines = line_pointers(lists.entries, owners.batch, head, owners.index)
    offsets = (places // size).to(tl.int64) * lists.entries.column_stride
    entries = tl.load(lines + offsets, owners.valid, other=-1)
    # Tested at their own width, before anything can wrap around.
    exists = (entries >= 0) & (entries < (region.keys + size - 1) // size)
    keys = entries.to(tl.int32) * size + places % size
    return tl.where(exists & (keys < region.keys), keys, -1)


@triton.jit
def _is_seen(call: Call, region: Region, owners: Rows, keys: tl.tensor, spec: Spec) -> tl.tensor:
    diagonals = keys - owners.index
    seen = (keys >= 0) & (diagonals >= region.lowest) & (diagonals <= region.highest)
    mask = call.lists.mask
    if mask.pointer is not None:
        lines = line_pointers(mask, owners.batch, owners.head, owners.index)
        seen = is_visible(lines + keys.to(tl.int64) * mask.column_stride, seen)
    if spec.has_tiles:
        seen = _in_sparse_mask(call.tiles, owners, keys, seen)
    return seen


@triton.jit
def _in_sparse_mask(tiles: Tiles, owners: Rows, keys: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    spans = line_pointers(tiles.spans, owners.batch, owners.head, owners.index // TILE)
    is_full, _ = _find_tiles(tiles, spans, keys // TILE, wanted)
    is_mixed, kinds = _find_tiles(tiles, spans + 1, keys // TILE, wanted)
    words = tl.load(tiles.patterns + kinds.to(tl.int64) * TILE + owners.index % TILE, is_mixed, 0)
    return is_full | ((words >> (keys & (TILE - 1)).to(tl.int64)) & 1 != 0)


@triton.jit
def _find_tiles(
    tiles: Tiles, spans: tl.tensor, columns: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Whether each lane's span of entries holds its column, and that tile's kind."""
    low = tl.load(spans, wanted, other=0).to(tl.int32)
    stop = tl.load(spans + 1, wanted, other=0).to(tl.int32)
    high = stop
    while tl.max(high - low, 0) > 0:
        middle = low + (high - low) // 2
        before = tl.load(tiles.entries + 2 * middle, low < high, other=columns) < columns
        low, high = tl.where(before, middle + 1, low), tl.where(before, high, middle)
    found = (low < stop) & (tl.load(tiles.entries + 2 * low, low < stop, other=0) == columns)
    return found, tl.load(tiles.entries + 2 * low + 1, found, other=FULL_TILE)
