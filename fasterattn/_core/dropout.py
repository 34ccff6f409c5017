"""Which weights dropout keeps: a hash of (seed, batch, head, query, key), alike on every backend.

All arithmetic is on unsigned 32-bit words. In a packed batch the batch index is 0 and queries and
keys are counted from the start of the packed tensors.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

DRAW_BITS = 24  # a weight is kept if the top bits of its hash are at least `drop_threshold`
_WORD = 2**32 - 1
_KEY_STEP = 0x9E3779B9  # 2^32 / golden ratio: spreads neighbouring keys over the whole word
_FIRST_MULTIPLIER = 0x7FEB352D
_SECOND_MULTIPLIER = 0x846CA68B


def drop_threshold(dropout_p: float) -> int:
    return int(dropout_p * 2**DRAW_BITS)


def keep_scale(dropout_p: float) -> float:
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


def dropout_factors(
    seed: Tensor, dropout_p: float, weights: Tensor, places: Sequence[Tensor] = ()
) -> Tensor:
    """0 or 1 / (1 - p) for each of `weights` [B, H, L, S]. If they are only some, `places` has
    their numbers along each axis."""
    batch, head, row, key = places or [torch.arange(n, device=seed.device) for n in weights.shape]

    def row_word(start: Tensor) -> Tensor:
        word = _mix(_mix(start) + batch[:, None, None, None])
        return _mix(_mix(word + head[:, None, None]) + row[:, None])

    # Two words for each row, so that no two rows are likely to share a stream.
    word = _scramble(row_word(seed) + key * _KEY_STEP) + row_word(seed >> 32)
    draw = _times(word, _SECOND_MULTIPLIER) >> (32 - DRAW_BITS)
    return (draw >= drop_threshold(dropout_p)).to(weights.dtype) * keep_scale(dropout_p)


def _times(word: Tensor, multiplier: int) -> Tensor:
    # The signed form of the multiplier has the same low word and cannot overflow an int64.
    signed = multiplier - 2**32 if multiplier >= 2**31 else multiplier
    return ((word & _WORD) * signed) & _WORD


def _scramble(word: Tensor) -> Tensor:
    word = word & _WORD
    word = _times(word ^ (word >> 16), _FIRST_MULTIPLIER)
    return word ^ (word >> 15)


def _mix(word: Tensor) -> Tensor:
    word = _times(_scramble(word), _SECOND_MULTIPLIER)
    return word ^ (word >> 16)
