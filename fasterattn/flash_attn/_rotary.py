"""Rotary position embedding, from tables of cosines and sines."""

from typing import Any

import torch
from torch import Tensor

from fasterattn._core import checks
from fasterattn._core.cache_step import Step
from fasterattn._core.problem import score_dtype


def check_tables(rotary_cos: Any, rotary_sin: Any, q: Tensor) -> None:
    for name, table in (("rotary_cos", rotary_cos), ("rotary_sin", rotary_sin)):
        checks.check_tensor(name, table, q.device)
        checks.check_floating(name, table)
    shape = rotary_cos.shape
    if len(shape) != 2 or shape[0] == 0 or 2 * shape[1] > q.shape[3]:
        raise ValueError(
            f"rotary_cos has shape {list(shape)}, expected (positions, rotary_dim / 2) with a "
            f"rotary_dim of at most the headdim, {q.shape[3]}"
        )
    if rotary_sin.shape != shape:
        raise ValueError(
            f"rotary_sin has shape {list(rotary_sin.shape)}, expected that of rotary_cos, "
            f"{list(shape)}"
        )


def rotated(step: Step, x: Tensor, positions: Tensor) -> Tensor:
    """`x [B, n, H, E]`, turned for `positions [B, n or 1]`, and rounded once.

    Features past those that the step's tables cover stay.
    """
    cos, sin = step.cos, step.sin
    assert cos is not None and sin is not None
    rows = positions.clamp(0, cos.shape[0] - 1).unsqueeze(2)
    dtype, pairs = score_dtype(x.dtype), cos.shape[1]
    cos, sin = cos[rows].to(dtype), sin[rows].to(dtype)
    is_partial = 2 * pairs < x.shape[3]
    covered = x[..., : 2 * pairs] if is_partial else x
    axis, shape = (4, (pairs, 2)) if step.interleaved else (3, (2, pairs))
    first, second = covered.unflatten(3, shape).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    turned = turned.flatten(3).to(x.dtype)
    return torch.cat([turned, x[..., 2 * pairs :]], 3) if is_partial else turned
