"""The named patterns of SparseMask. Each gives its length and tiles, on the default device."""

import itertools
import random
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fasterattn._core import checks, mask_limits
from fasterattn._core.mask_tiles import Area, Tiles, WordsOf, from_words, tiles_under
from fasterattn._core.problem import TILE
from fasterattn._core.tile_bits import pack_words, ranges, span_words, tile_count


def longformer(length: int, window: int, global_tokens: Iterable[int]) -> tuple[int, Tiles]:
    length = _length(length)
    window = min(checks.integer("window", window, 0), length)
    tokens = _integers("global_tokens", global_tokens)
    if tokens and max(tokens) >= length:
        raise ValueError(f"global_tokens holds {max(tokens)}, expected less than {length}")
    is_global = torch.zeros(length, dtype=torch.bool)
    is_global[tokens] = True
    global_words = pack_words(is_global)

    def words_of(rows: Tensor, first_key: Tensor) -> Tensor:
        near = span_words(rows - window, rows + window + 1, first_key)
        return torch.where(is_global[rows], -1, near | global_words[first_key // TILE])

    first = torch.arange(0, length, TILE)
    crossing = first[global_words != 0]
    areas: list[Area] = [
        (first, first + TILE, first - window, first + TILE + window),
        (crossing, crossing + TILE, 0, length),
        (0, length, crossing, crossing + TILE),
    ]
    numbers = tiles_under("this length, window and global_tokens", length, areas)
    return length, from_words(length, numbers, words_of)


def bigbird(
    length: int,
    block_size: int,
    window_blocks: int,
    global_blocks: int,
    random_blocks: int,
    seed: int,
) -> tuple[int, Tiles]:
    length = _length(length)
    size = min(checks.integer("block_size", block_size, 1), max(length, 1))
    if (window_blocks := checks.integer("window_blocks", window_blocks, 1)) % 2 == 0:
        raise ValueError(f"window_blocks must be odd, to be centred, got {window_blocks}")
    blocks = -(-length // size)
    reach = min(window_blocks // 2, blocks)
    global_blocks = min(checks.integer("global_blocks", global_blocks, 0), blocks)
    random_blocks = min(checks.integer("random_blocks", random_blocks, 0), blocks)
    steps = blocks * (1 + random_blocks)
    mask_limits.check("length / block_size * (1 + random_blocks)", steps, mask_limits.MOST_LISTED)
    generator = random.Random(checks.integer("seed", seed))

    def draw(block: int) -> list[int]:
        """Distinct blocks that `block` does not see already, each as `block * blocks + other`."""
        before = max(block - reach - global_blocks, 0)
        first_after = max(block + reach + 1, global_blocks)
        unseen = before + max(blocks - first_after, 0)
        picks = generator.sample(range(unseen), min(random_blocks, unseen))
        others = (global_blocks + n if n < before else first_after + n - before for n in picks)
        return [block * blocks + other for other in others]

    drawing = range(blocks if random_blocks else 0)
    pairs = torch.tensor([pair for block in drawing for pair in draw(block)], dtype=torch.int64)
    drawers, drawn = pairs // max(blocks, 1), pairs % max(blocks, 1) * size
    global_end = global_blocks * size

    def near(rows: Tensor) -> tuple[Tensor, Tensor]:
        return (rows // size - reach) * size, (rows // size + reach + 1) * size

    first = torch.arange(0, length, TILE)
    areas: list[Area] = [
        (first, first + TILE, near(first)[0], near(first + TILE - 1)[1]),
        (drawers * size, (drawers + 1) * size, drawn, drawn + size),
        (0, global_end, 0, length),
        (0, length, 0, global_end),
    ]
    numbers = tiles_under("this length and these blocks", length, areas)
    drawn_words = _words_of_blocks(drawers, drawn, size, length)  # bounded by the line above

    def words_of(rows: Tensor, first_key: Tensor) -> Tensor:
        words = span_words(*near(rows), first_key) | span_words(0, global_end, first_key)
        return torch.where(rows < global_end, -1, words | drawn_words(rows, first_key))

    return length, from_words(length, numbers, words_of)


def _words_of_blocks(owners: Tensor, starts: Tensor, size: int, length: int) -> WordsOf:
    """Each block in `owners` sees `size` keys from its entry in `starts`, and no key twice."""
    across = tile_count(length)
    stops = (starts + size).clamp(max=length)
    entry, columns = ranges(starts // TILE, -(-stops // TILE) - starts // TILE)
    # A table of words by block and column, which ends in an empty word past them all.
    places = torch.cat([owners[entry] * across + columns, torch.tensor([checks.LARGEST_INDEX])])
    places, slots = places.unique(return_inverse=True)
    words = span_words(starts[entry], stops[entry], columns * TILE)
    table = torch.zeros_like(places).index_add(0, slots[:-1], words)

    def words_of(rows: Tensor, first_key: Tensor) -> Tensor:
        wanted = rows // size * across + first_key // TILE
        slot = torch.searchsorted(places, wanted)
        return table[slot] * (places[slot] == wanted)

    return words_of


def documents(lengths: Iterable[int]) -> tuple[int, Tiles]:
    listed = _integers("lengths", lengths)
    mask_limits.check("the sum of lengths", length := sum(listed), mask_limits.LONGEST)
    sizes = torch.tensor(listed, dtype=torch.int64)
    stops = sizes.cumsum(0)
    starts = stops - sizes

    def words_of(rows: Tensor, first_key: Tensor) -> Tensor:
        document = torch.searchsorted(stops, rows, right=True)
        return span_words(starts[document], stops[document], first_key)

    numbers = tiles_under("these lengths", length, [(starts, stops, starts, stops)])
    return length, from_words(length, numbers, words_of)


def _length(length: Any) -> int:
    checked = checks.integer("length", length, 0)
    mask_limits.check("length", checked, mask_limits.LONGEST)
    return checked


def _integers(name: str, values: Any) -> list[int]:
    most = mask_limits.MOST_LISTED
    if not isinstance(values, Iterable) or getattr(values, "ndim", 1) != 1:
        raise TypeError(f"{name} must be a sequence of ints, got {values!r}")
    if isinstance(values, Tensor):
        values = values[: most + 1].tolist()
    listed = list(itertools.islice(values, most + 1))
    if len(listed) > most:
        raise ValueError(f"{name} must hold at most {most:,} numbers for a SparseMask, got more")
    each = f"each of {name}"
    return [checks.integer(each, value, 0) for value in listed]
