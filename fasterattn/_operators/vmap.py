"""The operators' rule for `torch.vmap`."""

from typing import Any

import torch
from torch import Tensor

from fasterattn._core.problem import Role, Saved, fields_with

_FULL_BATCH = (*fields_with(Role.FULL_BATCH), *Saved._fields, "output_grad", "lse_grad")
_BROADCASTING = fields_with(Role.BROADCAST_BATCH)
_READING_THE_INDEX = fields_with(Role.READS_BATCH_INDEX)


def call_mapped(
    op: Any, names: list[str], size: int, dims: tuple[int | None, ...], arguments: tuple[Any, ...]
) -> Any:
    """Folds the mapped axis into the batch if that copies no mask or bias; otherwise loops."""
    given, mapped = dict(zip(names, arguments, strict=False)), {}
    for name, dim in zip(names, dims, strict=False):
        if dim is not None:
            mapped[name] = given[name].movedim(dim, 0)
    stacked = {
        name: mapped[name] if name in mapped else tensor.expand(size, *tensor.shape)
        for name, tensor in given.items()
        if tensor is not None and name in _FULL_BATCH
    }
    batch = stacked["query"].shape[1]

    def folds(name: str) -> bool:
        if name in _FULL_BATCH or not isinstance(given[name], Tensor):
            return True
        if name == "alibi_slopes" and given[name].dim() > 1:  # a column for each batch entry
            return False
        if name in _BROADCASTING:
            return mapped[name].shape[1] == batch if name in mapped else len(given[name]) == 1
        return name not in mapped and name not in _READING_THE_INDEX

    if all(folds(name) for name in given) and not given.get("with_bias_grad"):
        folded = {name: tensor.flatten(0, 1) for name, tensor in (mapped | stacked).items()}
        results = [result.unflatten(0, (size, batch)) for result in op(**given | folded)]
    else:
        results = call_on_each(op, given, mapped, size)
    return tuple(results), (0,) * len(results)


def call_on_each(
    op: Any, given: dict[str, Any], mapped: dict[str, Tensor], size: int
) -> list[Tensor]:
    """The results of one call for each index along the first axis of `mapped`, stacked."""
    if size == 0:  # one call on zeros gives the results' shapes
        mapped = {name: t.new_zeros(1, *t.shape[1:]) for name, t in mapped.items()}
    samples = range(max(size, 1))
    calls = [op(**given | {name: t[n] for name, t in mapped.items()}) for n in samples]
    return [torch.stack(parts)[:size] for parts in zip(*calls, strict=True)]
