"""Which queries or keys a program owns.

Indices count tokens from the start of the tensors, in a packed batch too; in a KV cache, keys count
slots along their sequence's pages. Blocks are aligned to the start of their sequence whatever the
region, so a row is in the same lane in every launch.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fasterattn.kernels.arguments import Call, Region, Spec
from fasterattn.kernels.memory import row_number


class Area(NamedTuple):
    """One sequence's part of the score matrix, cut to the region's rows."""

    batch: tl.tensor
    sequence: tl.tensor  # the batch, unless packed
    key_batch: tl.tensor  # the batch, unless the keys are cached; see `Cache.key_batches`
    row_origin: tl.tensor  # the sequence's first query, which may lie before the region
    first_row: tl.tensor
    stop_row: tl.tensor
    first_key: tl.tensor
    stop_key: tl.tensor
    shift: tl.tensor  # moves the region's diagonals to this sequence


class Rows(NamedTuple):
    """The query lanes of a tile."""

    batch: tl.tensor
    heads: tl.tensor  # [lanes]
    start: tl.tensor
    steps: tl.tensor  # [lanes]: from `start` to each lane's token
    index: tl.tensor  # [lanes]: their sum
    valid: tl.tensor  # [lanes]
    head: tl.tensor  # the first of `heads`
    first: tl.tensor  # the least valid index
    last: tl.tensor  # the greatest; less than `first` if there is none


class Keys(NamedTuple):
    """The key lanes of a tile. Listed keys start at 0, and their steps are in any order."""

    batch: tl.tensor
    heads: tl.tensor  # one key head
    start: tl.tensor
    steps: tl.tensor  # [lanes]
    index: tl.tensor  # [lanes]
    valid: tl.tensor  # [lanes]


@triton.jit
def rows_at(area: Area, region: Region, head: tl.tensor, start: tl.tensor, spec: Spec) -> Rows:
    """The block of rows from `start`, for `spec.fold` heads from `head` within its group."""
    lanes = tl.arange(0, spec.rows)
    first = tl.maximum(start, area.first_row)
    last = tl.minimum(start + spec.rows // spec.fold, area.stop_row) - 1
    if spec.fold == 1:
        heads, steps = head + tl.zeros_like(lanes), lanes
        # The left side is a constant for each register, where `steps` would take one each.
        valid = steps // 16 * 16 < area.stop_row - start - steps % 16
    else:
        heads, steps = head + lanes % spec.fold, lanes // spec.fold
        valid = (steps < area.stop_row - start) & (heads // region.group == head // region.group)
    if spec.cut:
        valid &= steps >= area.first_row - start
    return Rows(area.batch, heads, start, steps, start + steps, valid, head, first, last)


@triton.jit
def keys_at(
    area: Area, region: Region, rows: Rows, key_head: tl.tensor, start: tl.tensor, spec: Spec
) -> Keys:
    """The tile of keys from `start`. Only those within reach of `rows` are valid, and so read."""
    steps = tl.arange(0, spec.keys)
    valid = within_reach(area, region, (rows.first, rows.last), start, steps)
    return Keys(area.key_batch, key_head, start, steps, start + steps, valid)


@triton.jit
def within_reach(
    area: Area, region: Region, ends: tl.tuple, start: tl.tensor, steps: tl.tensor
) -> tl.tensor:
    """Whether the band shows each key `start + steps` to some row from `ends[0]` to `ends[1]`.

    Any other may hold NaN, as a slot behind a cache's window does, which no weight of 0 hides.
    """
    first = ends[0] + area.shift + region.lowest
    stop = tl.minimum(ends[1] + area.shift + region.highest + 1, area.stop_key)
    return (steps >= first - start) & (steps < stop - start)


@triton.jit
def whole_area(region: Region, batch: tl.tensor) -> Area:
    stop_row = region.first_row + region.rows
    return Area(batch, batch, batch, 0, region.first_row, stop_row, 0, region.keys, 0)


@triton.jit
def own_rows(call: Call, region: Region, spec: Spec) -> tuple[Area, Rows]:
    """The rows of this program, in a grid of `Plan.row_programs`."""
    step: tl.constexpr = spec.rows // spec.fold
    folds = tl.cdiv(region.group, spec.fold)
    batch, line, block, blocks = _place(region, region.key_heads * folds)
    # The last rows first: under a causal mask they have the most work.
    block = region.first_row // step + blocks - 1 - block
    head = (region.first_key_head + line // folds) * region.group + line % folds * spec.fold
    if call.sequences is not None:
        sequence, block = _find_sequence(call.sequences.query_starts, region, block, step)
        area = _packed_area(call, region, sequence)
    elif call.cache is not None:
        area = _aligned_area(call, region, batch, batch, 0, region.queries)
    else:
        area = whole_area(region, batch)
    rows = rows_at(area, region, head, area.row_origin + block * step, spec)
    if call.only_rows is not None:
        rows = flagged_rows(call.only_rows, region, rows)
    return area, rows


@triton.jit
def flagged_rows(flags: tl.tensor, region: Region, rows: Rows) -> Rows:
    """With only the lanes valid that are flagged in a [B, H, L] table."""
    valid = tl.load(flags + row_number(region, rows), rows.valid, other=0) != 0
    last = tl.where(tl.max(valid.to(tl.int32), 0) != 0, rows.last, rows.first - 1)
    batch, heads, start, steps, index, _, head, first, _ = rows
    return Rows(batch, heads, start, steps, index, valid, head, first, last)


@triton.jit
def own_keys(call: Call, region: Region, spec: Spec) -> tuple[Area, Keys]:
    """The keys of this program, in a grid of `Plan.key_programs`."""
    batch, line, block, _ = _place(region, region.key_heads)
    if call.sequences is None:
        area = whole_area(region, batch)
    else:
        sequence, block = _find_sequence(call.sequences.key_starts, region, block, spec.keys)
        area = _packed_area(call, region, sequence)
    start, steps = area.first_key + block * spec.keys, tl.arange(0, spec.keys)
    head, valid = region.first_key_head + line, steps < area.stop_key - start
    return area, Keys(area.key_batch, head, start, steps, start + steps, valid)


@triton.jit
def scratch_rows(region: Region, numbers: tl.tensor) -> Rows:
    """The rows with these numbers in the region's scratch. Each has its own batch and start."""
    heads = region.key_heads * region.group
    matrix = numbers // region.rows
    batch, head = matrix // heads, region.first_key_head * region.group + matrix % heads
    index = region.first_row + numbers % region.rows
    valid, steps = batch < region.batches, tl.zeros_like(index)
    return Rows(region.first_batch + batch, head, index, steps, index, valid, 0, 0, 0)


@triton.jit
def _place(region: Region, lines: tl.tensor) -> tuple[tl.tensor, ...]:
    """Splits the program id into batch, line and block. Only grid axis 0 may pass 65,535.

    Programs start in order. Under a causal mask block 0 has the most work, so a run of lines takes
    each block in turn and ends on short ones. Runs are kept short, for their operands to stay in
    the cache, and the first is the one that is cut.
    """
    matrices = region.batches * lines
    blocks = tl.num_programs(0) // matrices
    run = tl.minimum(region.sorted_programs // blocks + 1, matrices)
    missing = (run - matrices % run) % run
    first = tl.maximum((tl.program_id(0) // blocks + missing) // run * run - missing, 0)
    run = tl.where(first == 0, run - missing, run)
    within = tl.program_id(0) - first * blocks
    matrix = first + within % run
    return region.first_batch + matrix // lines, matrix % lines, within // run, blocks


@triton.jit
def _find_sequence(
    starts: tl.tensor, region: Region, block: tl.tensor, step: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence that owns `block`, and the block's number within it.

    Sequence s owns the blocks from `starts[s] // step + s`. That leaves room for all its tokens
    and wastes at most one block, however uneven the lengths are.
    """
    low, high = 0, region.sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) // step + middle <= block
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low, block - (tl.load(starts + low) // step + low)


@triton.jit
def _packed_area(call: Call, region: Region, sequence: tl.tensor) -> Area:
    origin = tl.load(call.sequences.query_starts + sequence)
    end = tl.load(call.sequences.query_starts + sequence + 1)
    return _aligned_area(call, region, 0, sequence, origin, end)


@triton.jit
def _aligned_area(
    call: Call,
    region: Region,
    batch: tl.tensor,
    sequence: tl.tensor,
    origin: tl.tensor,
    end: tl.tensor,
) -> Area:
    """Of the queries `origin .. end`, the last of which is at the sequence's last key."""
    if call.cache is None:
        key_batch = batch
        first_key = tl.load(call.sequences.key_starts + sequence)
        stop_key = tl.load(call.sequences.key_starts + sequence + 1)
    else:
        key_batch = tl.load(call.cache.key_batches + sequence)
        first_key = tl.load(call.cache.first_keys + sequence)
        stop_key = tl.load(call.cache.stop_keys + sequence)
    first_row = tl.maximum(origin, region.first_row)
    stop_row = tl.minimum(end, region.first_row + region.rows)
    shift = stop_key - end
    return Area(batch, sequence, key_batch, origin, first_row, stop_row, first_key, stop_key, shift)
