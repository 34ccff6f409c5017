"""A mask stored by tile, whose size and cost follow what is visible."""

import random
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fasterattn._core import checks
from fasterattn._core.problem import TILE
from fasterattn._core.tile_bits import (
    WordsOf,
    classify,
    pack_words,
    ranges,
    sorted_lines,
    span_words,
    tile_count,
    tiles_to_dense,
)

# Rectangles: first query, end of the queries, first key, end of the keys. The four broadcast.
_Area = tuple[Tensor | int, Tensor | int, Tensor | int, Tensor | int]


class SparseMask:
    """A reusable `mask=` that lists the visible 64 x 64 tiles, with bits for the partial ones.

    Build one with `longformer`, `bigbird`, `documents` or `from_dense`.
    """

    _lines: Sequence[Tensor] = ()  # see `sorted_lines`; a pickle of 0.1.0 has none

    def __init__(
        self, shape: Sequence[int], tiles: Sequence[Tensor], lines: Sequence[Tensor] = ()
    ) -> None:
        """Not public: the tensors go to the kernels unchecked."""
        self._shape = torch.Size(shape)
        self._offsets, self._columns, self._kinds, self._patterns = tiles
        self._lines = lines or sorted_lines(self._offsets, self._columns, self._kinds, shape[-1])

    @property
    def shape(self) -> torch.Size:
        """The shape of `to_dense()`."""
        return self._shape

    def __fx_create_arg__(self, tracer: "torch.fx.Tracer") -> "torch.fx.Node":
        """A traced graph holds a mask as it does a constant tensor."""
        name = tracer.get_fresh_qualname("_sparse_mask")
        setattr(tracer.root, name, self)
        return tracer.create_node("get_attr", name, (), {})

    @property
    def device(self) -> torch.device:
        return self._offsets.device

    @classmethod
    def longformer(
        cls, length: int, window: int, global_tokens: Iterable[int] = ()
    ) -> "SparseMask":
        """Each token sees `window` keys on each side; global tokens see and are seen by all."""
        length = checks.integer("length", length, 0)
        window = min(checks.integer("window", window, 0), length)
        tokens = _integers("global_tokens", global_tokens)
        if tokens and max(tokens) >= length:
            raise ValueError(f"global_tokens holds {max(tokens)}, expected less than {length}")
        with torch.device("cpu"):
            is_global = torch.zeros(length, dtype=torch.bool)
            is_global[tokens] = True
            global_words = pack_words(is_global)

            def words_of(rows: Tensor, first_key: Tensor) -> Tensor:
                near = span_words(rows - window, rows + window + 1, first_key)
                return torch.where(is_global[rows], -1, near | global_words[first_key // TILE])

            first = torch.arange(0, length, TILE)
            crossing = first[global_words != 0]
            areas: list[_Area] = [
                (first, first + TILE, first - window, first + TILE + window),
                (crossing, crossing + TILE, 0, length),
                (0, length, crossing, crossing + TILE),
            ]
            return cls._from_areas(length, areas, words_of)

    @classmethod
    def bigbird(
        cls,
        length: int,
        block_size: int = 64,
        window_blocks: int = 3,
        global_blocks: int = 2,
        random_blocks: int = 3,
        seed: int = 0,
    ) -> "SparseMask":
        """Window, global and random blocks of `block_size` tokens.

        A block sees the `window_blocks` (an odd number) centred on it, the first `global_blocks`,
        which themselves see everything, and `random_blocks` of the others, drawn from `seed`.
        """
        length = checks.integer("length", length, 0)
        size = min(checks.integer("block_size", block_size, 1), max(length, 1))
        if checks.integer("window_blocks", window_blocks, 1) % 2 == 0:
            raise ValueError(f"window_blocks must be odd, to be centred, got {window_blocks}")
        blocks = -(-length // size)
        reach = min(window_blocks // 2, blocks)
        global_blocks = min(checks.integer("global_blocks", global_blocks, 0), blocks)
        random_blocks = min(checks.integer("random_blocks", random_blocks, 0), blocks)
        generator = random.Random(checks.integer("seed", seed))

        def draw(block: int) -> list[int]:
            """Distinct blocks that `block` does not see already; itself where those run out."""
            before = max(block - reach - global_blocks, 0)
            first_after = max(block + reach + 1, global_blocks)
            unseen = before + max(blocks - first_after, 0)
            picks = generator.sample(range(unseen), min(random_blocks, unseen))
            picks = [global_blocks + n if n < before else first_after + n - before for n in picks]
            return picks + [block] * (random_blocks - len(picks))

        with torch.device("cpu"):
            drawn = torch.tensor([draw(block) for block in range(blocks)], dtype=torch.int64)
            drawn = size * drawn.view(blocks, random_blocks)
            global_end = global_blocks * size

            def words_of(rows: Tensor, first_key: Tensor) -> Tensor:
                block = rows // size
                words = span_words((block - reach) * size, (block + reach + 1) * size, first_key)
                for starts in drawn.T:
                    words |= span_words(starts[block], starts[block] + size, first_key)
                words |= span_words(0, global_end, first_key)
                return torch.where(rows < global_end, -1, words)

            first = torch.arange(blocks) * size
            areas: list[_Area] = [
                (first, first + size, first - reach * size, first + (reach + 1) * size),
                (first[:, None], first[:, None] + size, drawn, drawn + size),
                (0, global_end, 0, length),
                (0, length, 0, global_end),
            ]
            return cls._from_areas(length, areas, words_of)

    @classmethod
    def documents(cls, lengths: Iterable[int]) -> "SparseMask":
        """Documents of these lengths, end to end; a token sees only its own."""
        with torch.device("cpu"):
            sizes = torch.tensor(_integers("lengths", lengths), dtype=torch.int64)
            stops = sizes.cumsum(0)
            starts, document = stops - sizes, torch.repeat_interleave(sizes)

            def words_of(rows: Tensor, first_key: Tensor) -> Tensor:
                return span_words(starts[document[rows]], stops[document[rows]], first_key)

            return cls._from_areas(len(document), [(starts, stops, starts, stops)], words_of)

    @classmethod
    def from_dense(cls, mask: Tensor) -> "SparseMask":
        """The tiles of a bool `[..., L, S]` mask (True = attend), on its device."""
        checks.check_tensor("mask", mask)
        if mask.dtype is not torch.bool:
            raise TypeError(f"mask must be bool (True = attend), got {mask.dtype}")
        if mask.dim() < 2:
            raise ValueError(f"mask has shape {list(mask.shape)}, expected [..., L, S]")
        strips = [pack_words(strip).cpu() for strip in mask.split(TILE, dim=-2)]
        words = torch.cat(strips, dim=-2).flatten(0, -2)
        with torch.device("cpu"):
            tile_rows = mask.shape[:-2].numel() * tile_count(mask.shape[-2])
            rows, columns = torch.ones(tile_rows, words.shape[1]).nonzero().unbind(1)
            tiles = classify(rows, columns, lambda i, first: words[i, first // TILE], mask.shape)
        return cls(mask.shape, tiles).to(mask.device)

    def to_dense(self) -> Tensor:
        """The bool mask, `[..., L, S]`."""
        return tiles_to_dense(*self._tiles(), self.shape[-2:])

    def to(self, device: torch.device | str | int) -> "SparseMask":
        """The same mask on `device`."""
        if isinstance(device, torch.dtype | Tensor):
            raise TypeError(f"device must be a torch.device, a name or an index, got {device}")
        tiles, lines = ([x.to(device) for x in some] for some in (self._tiles(), self._lines))
        return SparseMask(self.shape, tiles, lines)

    def __repr__(self) -> str:
        return (
            f"SparseMask(shape={list(self.shape)}, visible_tiles={len(self._columns)}, "
            f"device='{self.device}')"
        )

    def _tiles(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self._offsets, self._columns, self._kinds, self._patterns

    @classmethod
    def _from_areas(cls, length: int, areas: Sequence[_Area], words_of: WordsOf) -> "SparseMask":
        """`areas` cover all that is seen; `words_of` says what is, within them."""
        tiles, found = max(tile_count(length), 1), []
        for area in areas:
            edges = torch.broadcast_tensors(*(torch.as_tensor(edge) for edge in area))
            top, bottom, left, right = (edge.flatten().clamp(0, length) for edge in edges)
            owner, rows = ranges(top // TILE, -(-bottom // TILE) - top // TILE)
            line, columns = ranges(left[owner] // TILE, (-(-right // TILE) - left // TILE)[owner])
            found.append(rows[line] * tiles + columns)
        numbers = torch.cat(found).unique()
        shape = (length, length)
        return cls(shape, classify(numbers // tiles, numbers % tiles, words_of, shape))


def _integers(name: str, values: Iterable[int]) -> list[int]:
    listed = values.tolist() if isinstance(values, Tensor) else values
    if not isinstance(listed, Iterable):
        raise TypeError(f"{name} must be a sequence of ints, got {values!r}")
    return [checks.integer(f"each of {name}", value, 0) for value in listed]
