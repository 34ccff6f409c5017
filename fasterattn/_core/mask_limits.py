"""The largest SparseMask: limits that bound the time and the memory of building one."""

import math
from collections.abc import Sequence

from fasterattn._core.tile_bits import tile_count

LONGEST = 2**26  # queries, or keys
MOST_TILES = 2**22  # that a constructor looks at: those of a whole mask of 131,072 tokens
MOST_PATTERNS = 2**21  # 512 bytes each
MOST_LISTED = 2**21  # documents, global tokens, or blocks and their draws: each is a step in Python


def check(what: str, amount: int, most: int) -> None:
    if amount > most:
        got = f"{amount:,}" if amount < 2**64 else "over 2**64"
        raise ValueError(f"{what} must be at most {most:,} for a SparseMask, got {got}")


def check_whole(what: str, shape: Sequence[int]) -> None:
    """For a mask [..., L, S] of which every tile is looked at."""
    *leading, queries, keys = shape
    check(f"each length of {what}", max(queries, keys), LONGEST)
    counts = (*leading, tile_count(queries), tile_count(keys))
    check(f"the 64 x 64 tiles of {what}", math.prod(max(n, 1) for n in counts), MOST_TILES)
