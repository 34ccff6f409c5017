"""Narrows a problem to some of its queries, for `attention_weights(rows=...)`."""

from typing import Any

import torch
from torch import Tensor

from fasterattn._core.problem import TILE_FIELDS, Problem, Role, any_is_set, fields_with
from fasterattn._core.tile_bits import tiles_to_dense

_POSITIONAL = fields_with(Role.POSITIONAL)
# Those of them that `select_rows` turns into the mask and the bias.
_EXPRESSED = ("alibi_slopes", "left", "right", *TILE_FIELDS)


def select_rows(problem: Problem, rows: Any) -> Problem:
    """The chosen queries need not be adjacent, so their positions become a mask and a bias."""
    queries, keys = problem.query.shape[-2], problem.key.shape[-2]
    indices = _indices(rows, queries, problem.query.device)

    def take(tensor: Tensor | None) -> Tensor | None:
        return tensor if tensor is None or tensor.shape[-2] == 1 else tensor[..., indices, :]

    mask, bias = take(problem.mask), take(problem.bias)
    if problem.tile_offsets is not None:
        mask = tiles_to_dense(*problem.tiles(), (queries, keys), indices)
    leading = (None,) * (problem.query.dim() - 2)
    positions = indices[:, None][leading] + problem.query_offset
    key_positions = torch.arange(keys, device=indices.device)
    if problem.left is not None:
        mask = _both(mask, key_positions >= positions - problem.left)
    if problem.right is not None:
        mask = _both(mask, key_positions <= positions + problem.right)
    if problem.alibi_slopes is not None:
        slopes = problem.alibi_slopes.movedim(0, -1)[..., None, None]
        penalty = slopes * (key_positions - positions).abs()
        bias = -penalty if bias is None else bias - penalty
    listed = None if problem.indices is None else problem.indices[..., indices, :]
    problem = problem.without(*_EXPRESSED)._replace(
        query=problem.query[..., indices, :], mask=mask, bias=bias, indices=listed
    )
    if any_is_set(problem, _POSITIONAL):
        raise NotImplementedError("rows cannot be combined with every option of this call")
    return problem


def _both(mask: Tensor | None, other: Tensor) -> Tensor:
    return other if mask is None else mask & other


def _indices(rows: Any, queries: int, device: torch.device) -> Tensor:
    """int64 [rows], none negative."""
    expected = "rows must be a slice, or a sequence or 1-D tensor of ints"
    try:
        if isinstance(rows, slice):
            chosen = range(queries)[rows]
            return chosen.start + chosen.step * torch.arange(len(chosen), device=device)
        indices = torch.as_tensor(rows)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{expected}, got {rows!r}") from error
    whole = not (indices.is_floating_point() or indices.is_complex() or indices.dtype is torch.bool)
    if indices.dim() != 1 or not (whole or len(indices) == 0):
        raise TypeError(f"{expected}, got {indices.dtype} of shape {list(indices.shape)}")
    indices = indices.long()
    if indices.is_cpu and not torch.compiler.is_compiling():
        outside = indices[(indices < -queries) | (indices >= queries)]
        if len(outside):
            raise IndexError(f"rows holds {int(outside[0])}, but there are {queries} queries")
    return torch.arange(queries, device=device)[indices.to(device)]
