"""Runs a problem that holds DTensors, on each process's own batch entries and heads."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fasterattn._core.problem import Problem, Role, fields_with

_MODULE = "torch.distributed.tensor"  # slow to import, and loaded already if there is a DTensor
_BATCHED = fields_with(Role.FULL_BATCH | Role.BROADCAST_BATCH)  # the heads follow their batch axes
_PER_HEAD = ("sinks", "alibi_slopes")  # any batch axes follow the heads


def is_sharded(arguments: tuple[Any, ...]) -> bool:
    return _MODULE in sys.modules and len(_distributed(arguments)) > 0


def on_each_shard(run: Callable[[Problem], Sequence[Tensor]], problem: Problem) -> list[Tensor]:
    """`run` on local tensors, with results that are sharded as the query is.

    Any placement that would split a row or a group of heads is replicated first. A plain tensor
    counts as replicated.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh, head_axis = _mesh_of(problem), problem.query.dim() - 3
    axes = _split_axes(problem, mesh)

    def placements(name: str, tensor: Tensor, otherwise: Any) -> list[Any]:
        def placement(axis: int | None) -> Any:
            if axis is None:
                return Replicate()
            if name in _BATCHED and tensor.shape[axis] != 1:
                return Shard(axis)
            if name in _PER_HEAD and axis == head_axis:
                return Shard(0)
            return Shard(1 + axis) if name in _PER_HEAD and tensor.dim() > 1 else otherwise

        return [placement(axis) for axis in axes]

    def local(name: str, tensor: Any) -> Tensor:
        if not isinstance(tensor, DTensor):
            # Replicas must drop the same weights, so they all take the first one's seed.
            tensor = DTensor.from_local(tensor, mesh, run_check=name == "seed")
        placed = tensor.redistribute(mesh, placements(name, tensor, Replicate()))
        # What all shards read gets a part of its gradient from each.
        return placed.to_local(grad_placements=placements(name, tensor, Partial()))

    fields: dict[str, Any] = {
        name: local(name, x)
        for name, x in zip(Problem._fields, problem, strict=True)
        if isinstance(x, Tensor)
    }
    if problem.seed is not None:  # and shards must drop different ones
        fields["seed"] = fields["seed"] + _shard_number(mesh, axes)

    def whole(result: Tensor) -> Tensor:
        shape = (*problem.query.shape[: head_axis + 1], *result.shape[head_axis + 1 :])
        split = placements("query", problem.query, Replicate())
        strides = result.new_empty(shape, device="meta").stride()
        return DTensor.from_local(result.contiguous(), mesh, split, shape=shape, stride=strides)

    return [whole(result) for result in run(problem._replace(**fields))]


def _distributed(arguments: tuple[Any, ...]) -> list[Any]:
    from torch.distributed.tensor import DTensor

    return [field for field in arguments if isinstance(field, DTensor)]


def _mesh_of(problem: Problem) -> Any:
    first, *others = [tensor.device_mesh for tensor in _distributed(problem)]
    for other in others:
        if other != first:
            raise ValueError(f"the DTensors of one call must share a mesh, got {first} and {other}")
    return first


def _split_axes(problem: Problem, mesh: Any) -> list[int | None]:
    """For each dimension of the mesh, the batch or head axis that it splits, if any."""
    from torch.distributed.tensor import Shard

    query, head_axis = problem.query, problem.query.dim() - 3
    heads, key_heads = query.shape[head_axis], problem.key.shape[head_axis]
    axes: list[int | None] = []
    head_shards = 1
    for dimension, placement in enumerate(getattr(query, "placements", [None] * mesh.ndim)):
        axis = placement.dim if type(placement) is Shard else None
        if axis is not None and (axis > head_axis or query.shape[axis] == 1):
            axis = None
        if axis == head_axis:
            shards = head_shards * mesh.size(dimension)
            if key_heads == heads or key_heads == 1 or key_heads % shards == 0:
                head_shards = shards
            else:
                axis = None
        axes.append(axis)
    return axes


def _shard_number(mesh: Any, axes: list[int | None]) -> int:
    number = 0
    for dimension, axis in enumerate(axes):
        if axis is not None:
            number = number * mesh.size(dimension) + mesh.get_local_rank(dimension)
    return number
