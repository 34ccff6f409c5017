"""Rotary position embedding, from tables of cosines and sines."""

from typing import Any

import torch
from torch import Tensor

from fasterattn._core import checks
from fasterattn._core.problem import score_dtype


def check_tables(cos: Any, sin: Any, x: Tensor, names: tuple[str, str]) -> None:
    for name, table in zip(names, (cos, sin), strict=True):
        checks.check_tensor(name, table, x.device)
        checks.check_floating(name, table)
    shape = cos.shape
    if len(shape) != 2 or shape[0] == 0 or 2 * shape[1] > x.shape[-1]:
        raise ValueError(
            f"{names[0]} has shape {list(shape)}, expected (positions, rotary_dim / 2) with a "
            f"rotary_dim of at most the headdim, {x.shape[-1]}"
        )
    if sin.shape != shape:
        raise ValueError(
            f"{names[1]} has shape {list(sin.shape)}, expected that of {names[0]}, {list(shape)}"
        )


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """`x [B, n, H, E]`, turned for `positions [B, n or 1]`, and rounded once.

    Features past those that the tables cover stay.
    """
    rows = positions.clamp(0, cos.shape[0] - 1).unsqueeze(2)
    dtype, pairs = score_dtype(x.dtype), cos.shape[1]
    cos, sin = cos[rows].to(dtype), sin[rows].to(dtype)
    is_partial = 2 * pairs < x.shape[3]
    covered = x[..., : 2 * pairs] if is_partial else x
    axis, shape = (4, (pairs, 2)) if interleaved else (3, (2, pairs))
    first, second = covered.unflatten(3, shape).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    turned = turned.flatten(3)
    # Joined before the rounding, as autocast refuses to join 16-bit tensors of the other kind.
    whole = torch.cat([turned, x[..., 2 * pairs :].to(dtype)], 3) if is_partial else turned
    return whole.to(x.dtype)
