"""Appends the few scores of a tile that pass a test to their rows' scratch.

Scattering the whole tile would cost about 30 instructions a score. So each thread takes what it
holds of a row, and picks out one passing score at a time.
"""

import triton
import triton.language as tl

from fasterattn.kernels.arguments import Region, Spec
from fasterattn.kernels.memory import scratch_row
from fasterattn.kernels.ranking import Scratch, key_lines, score_lines, scratch_width
from fasterattn.kernels.scores import Tile

# In an NVIDIA matrix unit's result, this many threads hold a row, and take two keys each in turn.
# Any other layout gives the same results.
_THREADS = tl.constexpr(4)
_COUNTER = tl.constexpr(2**16)  # above a bit for each of a thread's keys


@triton.jit
def append(
    scratch: Scratch,
    region: Region,
    tile: Tile,
    scores: tl.tensor,
    passes: tl.tensor,
    found: tl.tensor,
    spec: Spec,
) -> tl.tensor:
    """`found` counts each row's candidates, whether or not they had room. Returns it anew."""
    held: tl.constexpr = spec.keys // _THREADS
    marks = _COUNTER + (1 << tl.arange(0, held))[None, None, :]
    tally = tl.sum(tl.where(_by_thread(passes, spec), marks, 0), 2)
    waiting, counts = tally & (_COUNTER - 1), (tally.to(tl.uint32) // _COUNTER).to(tl.int32)
    first = found[:, None] + tl.cumsum(counts, 1) - counts
    room = tl.where(tile.rows.valid, scratch_width(scratch), 0)
    taken = tl.minimum(counts, room[:, None] - first)

    numbers = scratch_row(region, tile.rows)[:, None]
    first_keys = tile.keys.start + 2 * tl.arange(0, _THREADS)[None, :]
    scores = _by_thread(scores, spec)
    for turn in range(tl.max(taken)):
        lowest = waiting & -waiting
        place = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # its exponent
        keys = first_keys + (place & -2) * _THREADS + (place & 1)
        tl.store(score_lines(scratch, numbers) + first + turn, _pick(scores, place), turn < taken)
        tl.store(key_lines(scratch, numbers) + first + turn, keys, turn < taken)
        waiting ^= lowest
    return found + tl.sum(counts, 1)


@triton.jit
def _by_thread(tile: tl.tensor, spec: Spec) -> tl.tensor:
    """[rows, threads, each thread's keys]."""
    pairs = tl.reshape(tile, [spec.rows, spec.keys // (2 * _THREADS), _THREADS, 2])
    return tl.reshape(tl.permute(pairs, 0, 2, 1, 3), [spec.rows, _THREADS, spec.keys // _THREADS])


@triton.jit
def _pick(scores: tl.tensor, place: tl.tensor) -> tl.tensor:
    """`scores[row, thread, place[row, thread]]`, by halving."""
    if scores.shape[2] == 1:
        return tl.reshape(scores, place.shape)
    else:
        pairs = tl.reshape(scores, [scores.shape[0], _THREADS, scores.shape[2] // 2, 2])
        evens, odds = tl.split(pairs)
        return _pick(tl.where((place & 1)[:, :, None] != 0, odds, evens), place >> 1)
