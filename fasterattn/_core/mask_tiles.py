"""Makes the four tensors of a SparseMask, a few tiles at a time."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fasterattn._core import mask_limits
from fasterattn._core.problem import FULL_TILE, TILE
from fasterattn._core.tile_bits import pack_words, ranges, span_words, tile_count

# Offsets, columns, kinds and patterns, as in `Problem`.
Tiles = tuple[Tensor, Tensor, Tensor, Tensor]
# Rectangles: first query, end of the queries, first key, end of the keys. The four broadcast.
Area = tuple[Tensor | int, Tensor | int, Tensor | int, Tensor | int]
# Given query indices [tiles, TILE] and each tile's first key [tiles, 1], the words [tiles, TILE].
WordsOf = Callable[[Tensor, Tensor], Tensor]
# Given matrices, numbered through the leading axes, queries and keys: that part of a bool mask.
PartOf = Callable[[range, range, range], Tensor]
# Tiles' numbers, rising through columns, rows and then matrices, and their words [tiles, TILE].
_Piece = tuple[Tensor, Tensor]

# How many tiles go at once. A temporary of an int64 for each word takes 1 MB; for each pair, 8 MB.
_TILES_AS_WORDS, _TILES_AS_PAIRS = 2048, 256


def tiles_under(arguments: str, length: int, areas: Sequence[Area]) -> Tensor:
    """The rising numbers of the tiles that `areas` touch. If too many, `arguments` are blamed."""
    edges = [torch.stack(torch.broadcast_tensors(*map(torch.as_tensor, area))) for area in areas]
    bounds = torch.cat([edge.reshape(4, -1) for edge in edges], 1).clamp(0, length)
    top, left = bounds[0::2] // TILE
    heights, widths = -(-bounds[1::2] // TILE) - bounds[0::2] // TILE
    covered = int((heights * widths).sum())
    mask_limits.check(f"the 64 x 64 tiles under {arguments}", covered, mask_limits.MOST_TILES)
    owner, rows = ranges(top, heights * (widths > 0))
    return ranges(rows * tile_count(length) + left[owner], widths[owner])[1].unique()


def from_words(length: int, numbers: Tensor, words_of: WordsOf) -> Tiles:
    """The tiles with these `numbers` cover all that is seen; `words_of` says what is, in them."""
    across = tile_count(length)

    def pieces() -> Iterator[_Piece]:
        for some in numbers.split(_TILES_AS_WORDS) if length else ():
            queries = some[:, None] // across * TILE + torch.arange(TILE)
            yield some, words_of(queries.clamp(max=length - 1), some[:, None] % across * TILE)

    return _classify(pieces(), (length, length))


def from_parts(shape: Sequence[int], part_of: PartOf) -> Tiles:
    """Reads the whole of a mask of `shape`, on any device. The result is on the CPU."""
    *leading, queries, keys = shape
    matrices, down, across = math.prod(leading), tile_count(queries), tile_count(keys)
    # An axis is cut only if those before it go one at a time, so that the tiles come in order.
    wide = max(min(across, _TILES_AS_PAIRS), 1)
    high = max(min(down, _TILES_AS_PAIRS // wide), 1)
    deep = _TILES_AS_PAIRS // (wide * high)

    def pieces() -> Iterator[_Piece]:
        cuts = _cut(matrices, deep), _cut(queries, high * TILE), _cut(keys, wide * TILE)
        for some, rows, columns in itertools.product(*cuts):
            if (part := part_of(some, rows, columns)).is_meta:
                raise ValueError("a SparseMask needs the mask's values, and they are on meta")
            words = pack_words(part).cpu()
            words = torch.nn.functional.pad(words, (0, 0, 0, -len(rows) % TILE))
            words = words.unflatten(1, (-1, TILE)).mT.reshape(-1, TILE)
            first = (some.start * down + rows.start // TILE) * across + columns.start // TILE
            (visible,) = words.any(1).nonzero(as_tuple=True)
            yield first + visible, words[visible]

    return _classify(pieces(), shape)


def _cut(length: int, step: int) -> list[range]:
    return [range(start, min(start + step, length)) for start in range(0, length, step)]


class _Rows:
    """Gathers rows in one tensor, which doubles when it is full.

    A small tensor kept from each piece would split the freed temporaries around it, so that malloc
    could not reuse them: gigabytes, for a window at 32,768 tokens.
    """

    def __init__(self, dtype: torch.dtype, *row_shape: int) -> None:
        self.count = 0
        self._room = torch.empty(0, *row_shape, dtype=dtype, device="cpu")

    def extend(self, rows: Tensor) -> None:
        start, self.count = self.count, self.count + len(rows)
        if self.count > len(self._room):
            filled = self._room[:start]
            self._room = filled.new_empty(max(2 * start, self.count), *filled.shape[1:])
            self._room[:start] = filled
        self._room[start : self.count] = rows

    def tensor(self) -> Tensor:
        return self._room[: self.count].clone()


def _classify(pieces: Iterable[_Piece], shape: Sequence[int]) -> Tiles:
    """Drops the empty tiles, and stores the patterns of the mixed ones."""
    *leading, queries, keys = shape
    down, across = tile_count(queries), max(tile_count(keys), 1)
    within = torch.arange(TILE, device="cpu")
    listed, kinds, patterns = _Rows(torch.int64), _Rows(torch.int32), _Rows(torch.int64, TILE)
    for numbers, words in pieces:
        rows = numbers[:, None] // across % down * TILE + within
        inside = span_words(0, keys, numbers[:, None] % across * TILE) * (rows < queries)
        words = words & inside
        visible = words.any(1)
        mixed = visible & (words != inside).any(1)
        distinct, index = _distinct(words[mixed])
        kind = torch.full_like(numbers, FULL_TILE).masked_scatter(mixed, patterns.count + index)
        stored = patterns.count + len(distinct)
        mask_limits.check("the partly visible tiles that differ", stored, mask_limits.MOST_PATTERNS)
        listed.extend(numbers[visible])
        kinds.extend(kind[visible])
        patterns.extend(distinct)
    numbers = listed.tensor()
    firsts = torch.arange(math.prod(leading), device="cpu")[:, None] * down
    bounds = (firsts + torch.arange(down + 1, device="cpu")) * across
    offsets = torch.searchsorted(numbers, bounds).view(*leading, down + 1)
    return offsets, (numbers % across).int(), kinds.tensor(), patterns.tensor()


def _distinct(words: Tensor) -> tuple[Tensor, Tensor]:
    """`unique(dim=0, return_inverse=True)`, many times faster; an equal pair may stay apart."""
    halves = words.view(torch.int32)
    factors = (2 * torch.arange(2 * TILE, device="cpu") + 3) ** 17
    order = (halves * factors).sum(1).argsort()  # by a hash, which brings equal rows together
    ordered = words[order]
    is_new = torch.ones_like(order, dtype=torch.bool)
    is_new[1:] = (ordered[1:] != ordered[:-1]).any(1)
    return ordered[is_new], (is_new.cumsum(0) - 1)[order.argsort()]
