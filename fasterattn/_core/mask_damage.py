"""Checks the lists of a SparseMask that we did not just build: the kernels follow them blindly."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fasterattn._core import mask_limits
from fasterattn._core.mask_tiles import Tiles
from fasterattn._core.problem import FULL_TILE, TILE
from fasterattn._core.tile_bits import span_words, tile_count

_DTYPES = {
    "offsets": torch.int64,
    "columns": torch.int32,
    "kinds": torch.int32,
    "patterns": torch.int64,
}


def sound_copy(shape: Any, tiles: Sequence[Any]) -> Tiles:
    """Contiguous copies, which nothing else can change once they have been checked."""
    _check_forms(shape, tiles)
    offsets, columns, kinds, patterns = (
        tensor.clone(memory_format=torch.contiguous_format) for tensor in tiles
    )
    if not offsets.is_meta:
        _check_values(shape, offsets, columns, kinds, patterns)
    return offsets, columns, kinds, patterns


def _require(condition: Tensor | bool, fault: str) -> None:
    if not (condition.all() if isinstance(condition, Tensor) else condition):
        raise ValueError(f"this SparseMask is damaged: {fault}; build it again")


def _check_forms(shape: Any, tiles: Sequence[Any]) -> None:
    is_shape = isinstance(shape, tuple | list) and len(shape) >= 2
    _require(is_shape and all(type(n) is int and n >= 0 for n in shape), "it has no valid shape")
    for (name, dtype), tensor in zip(_DTYPES.items(), tiles, strict=True):
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
        _require(is_plain and tensor.dtype is dtype, f"its {name} are not a tensor of {dtype}")
        _require(tensor.nbytes <= tensor.untyped_storage().nbytes(), f"its {name} lack data")
        _require(tensor.device == tiles[0].device, "its tensors are on several devices")
    offsets, columns, kinds, patterns = tiles
    *leading, queries, keys = shape
    _require(
        offsets.shape == (*leading, tile_count(queries) + 1), "its offsets do not fit its shape"
    )
    _require(columns.dim() == 1 and kinds.shape == columns.shape, "its columns and kinds differ")
    _require(patterns.shape[1:] == (TILE,), "its patterns are not tiles")
    lines = math.prod(leading) * tile_count(max(queries, keys, 1))
    is_within = max(queries, keys) <= mask_limits.LONGEST and lines <= mask_limits.MOST_TILES
    _require(is_within, "its shape is past the size limits")


def _check_values(
    shape: Sequence[int], offsets: Tensor, columns: Tensor, kinds: Tensor, patterns: Tensor
) -> None:
    queries, keys = shape[-2:]
    down, across = tile_count(queries), tile_count(keys)
    starts = torch.cat([offsets[..., :-1].flatten(), offsets.new_full((1,), len(columns))])
    stops = torch.cat([offsets.new_zeros(1), offsets[..., 1:].flatten()])
    _require(
        (starts == stops).all() & (starts[:-1] <= starts[1:]).all(),
        "its offsets do not run through its tiles in order",
    )
    _require((columns >= 0) & (columns < across), "a tile lies outside its keys")
    rows = torch.repeat_interleave(starts.diff())
    _require((rows * across + columns).diff() > 0, "the tiles of a row are out of order")
    _require((kinds >= FULL_TILE) & (kinds < len(patterns)), "a tile names a missing pattern")

    mixed = kinds != FULL_TILE
    in_last_column = patterns[kinds[mixed & (columns == across - 1)].unique()]
    in_last_row = patterns[kinds[mixed & (rows % max(down, 1) == down - 1)].unique()]
    past_the_keys = ~span_words(0, keys, offsets.new_full((), (across - 1) * TILE))
    _require(in_last_column & past_the_keys == 0, "a pattern sees past the last key")
    _require(in_last_row[:, queries - (down - 1) * TILE :] == 0, "a pattern has too many queries")
