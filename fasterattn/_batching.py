"""Runs a problem with several batch axes, from rank 5 inputs or vmap, on kernels that take one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fasterattn._problem import Problem

# Fields that have batch axes. The first three have them all at full size; the rest may broadcast.
BATCHED_FIELDS = ("query", "key", "value", "mask", "bias", "tile_offsets", "tile_spans")


def over_batch_axes(
    run: Callable[[Problem], Sequence[Tensor | None]], problem: Problem
) -> Sequence[Tensor | None]:
    """`run` at rank 4, with the results' first axis unfolded into the problem's batch axes."""
    batch = problem.query.shape[:-3]
    if len(batch) == 1:
        return run(problem)
    fields = {name: t for name in BATCHED_FIELDS if (t := getattr(problem, name)) is not None}
    if math.prod(batch) == 0:
        fields = {name: t.expand(*batch, *t.shape[len(batch) :]) for name, t in fields.items()}
    elif not all(_folds(t, batch) for name, t in fields.items() if name not in BATCHED_FIELDS[:3]):
        return _slice_by_slice(run, problem, fields)
    folded: dict[str, Any] = {
        name: tensor.flatten(0, len(batch) - 1) for name, tensor in fields.items()
    }
    results = run(problem._replace(**folded))
    return [None if result is None else result.unflatten(0, batch) for result in results]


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
    run: Callable[[Problem], Sequence[Tensor | None]], problem: Problem, fields: dict[str, Tensor]
) -> Sequence[Tensor | None]:
    batch = problem.query.shape[:-3]
    axis = 0 if batch[0] <= batch[-1] else len(batch) - 1
    slices = {name: tensor.unbind(axis) for name, tensor in fields.items()}
    results = []
    for index in range(batch[axis]):
        part: dict[str, Any] = {name: parts[index % len(parts)] for name, parts in slices.items()}
        if problem.seed is not None:
            part["seed"] = torch.randint(2**62, (), device=problem.query.device)
        results.append(over_batch_axes(run, problem._replace(**part)))
    return [
        None if parts[0] is None else torch.stack(parts, axis)
        for parts in zip(*results, strict=True)
    ]
