"""Runs a problem with several batch axes on kernels that take one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fasterattn._core.problem import Problem, Role, fields_with

_BATCHED = fields_with(Role.FULL_BATCH | Role.BROADCAST_BATCH)
_BROADCASTING = fields_with(Role.BROADCAST_BATCH)


def over_batch_axes(
    run: Callable[[Problem], Sequence[Tensor]], problem: Problem
) -> Sequence[Tensor]:
    """`run` at rank 4, with the results' first axis unfolded into the problem's batch axes."""
    batch = problem.query.shape[:-3]
    if len(batch) == 1:
        return run(problem)
    fields = {name: t for name in _BATCHED if (t := getattr(problem, name)) is not None}
    if math.prod(batch) == 0:
        fields = {name: t.expand(*batch, *t.shape[len(batch) :]) for name, t in fields.items()}
    elif not all(_folds(t, batch) for name, t in fields.items() if name in _BROADCASTING):
        return _slice_by_slice(run, problem, fields)
    folded: dict[str, Any] = {
        name: tensor.flatten(0, len(batch) - 1) for name, tensor in fields.items()
    }
    if (slopes := _slopes_by_batch(problem)) is not None:
        folded["alibi_slopes"] = slopes.flatten(1)
    results = run(problem._replace(**folded))
    return [result.unflatten(0, batch) for result in results]


def _slopes_by_batch(problem: Problem) -> Tensor | None:
    """[H, *batch], if the slopes differ among the batch entries."""
    slopes = problem.alibi_slopes
    return slopes if slopes is not None and slopes.dim() > 1 else None


def _folds(tensor: Tensor, batch: torch.Size) -> bool:
    """Whether the batch axes of a mask or bias merge into one without a copy."""
    axes = [axis for axis in range(len(batch)) if tensor.shape[axis] != 1]
    if axes and tensor.shape[: len(batch)] != batch:
        return False
    return all(
        tensor.stride(axes[n]) == tensor.stride(axes[n + 1]) * tensor.shape[axes[n + 1]]
        for n in range(len(axes) - 1)
    )


def _slice_by_slice(
    run: Callable[[Problem], Sequence[Tensor]], problem: Problem, fields: dict[str, Tensor]
) -> Sequence[Tensor]:
    batch = problem.query.shape[:-3]
    axis = 0 if batch[0] <= batch[-1] else len(batch) - 1
    slices = {name: tensor.unbind(axis) for name, tensor in fields.items()}
    if (slopes := _slopes_by_batch(problem)) is not None:
        slices["alibi_slopes"] = slopes.unbind(1 + axis)
    results = []
    for index in range(batch[axis]):
        part: dict[str, Any] = {name: parts[index % len(parts)] for name, parts in slices.items()}
        if problem.seed is not None:
            part["seed"] = torch.randint(2**62, (), device=problem.query.device)
        results.append(over_batch_axes(run, problem._replace(**part)))
    return [torch.stack(parts, axis) for parts in zip(*results, strict=True)]
