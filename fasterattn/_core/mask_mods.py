"""Evaluates a `mask_mod` of FlexAttention, a part of the mask at a time."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fasterattn._core import checks, held_numbers, mask_limits
from fasterattn._core.mask_tiles import Tiles, from_parts

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def evaluate(
    mask_mod: MaskMod, batch: int | None, heads: int | None, queries: int, keys: int
) -> tuple[tuple[int, ...], Tiles]:
    """The shape and the tiles. `mask_mod` gets its indices on the default device."""
    _check_function(mask_mod)
    shape = (
        1 if batch is None else checks.integer("batch", batch, 0),
        1 if heads is None else checks.integer("heads", heads, 0),
        checks.integer("queries", queries, 0),
        checks.integer("keys", keys, 0),
    )
    mask_limits.check_whole("[batch, heads, queries, keys]", shape)
    from torch.nn.attention.flex_attention import create_mask  # whose use loads the compiler

    device = torch.get_default_device()

    def part_of(matrices: range, rows: range, columns: range) -> Tensor:
        def shifted(matrix: Tensor, _: Tensor, row: Tensor, column: Tensor) -> Tensor:
            matrix = matrix + matrices.start
            b, h = matrix // shape[1], matrix % shape[1]
            return _one_bool(mask_mod(b, h, row + rows.start, column + columns.start))

        return create_mask(shifted, len(matrices), 1, len(rows), len(columns), device)[:, 0]

    return shape, from_parts(shape, part_of)


def _check_function(mask_mod: Any) -> None:
    expected = "mask_mod must be a function of (b, h, q_idx, kv_idx)"
    if not callable(mask_mod):
        advice = "; pass the function that made it" if checks.is_block_mask(mask_mod) else ""
        raise TypeError(f"{expected}, got {type(mask_mod).__name__}{advice}")
    signature = inspect.signature(mask_mod)
    try:
        signature.bind(*range(4))
    except TypeError:
        raise TypeError(f"{expected}, got one of ({', '.join(signature.parameters)})") from None


def _one_bool(visible: Any) -> Tensor:
    if not isinstance(visible, Tensor) or visible.dtype is not torch.bool or visible.numel() != 1:
        raise TypeError(
            "mask_mod must return a tensor of one bool (True = attend), got "
            f"{held_numbers.shown(visible)}"
        )
    return visible.reshape(())
