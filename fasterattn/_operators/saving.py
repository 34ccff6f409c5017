"""Keeps a `Problem` and its results on an autograd context, as they were at the time of the call.

Every tensor goes through `save_for_backward`, so that checkpointing and offloading see it. The
caller may change a result or an option in place. A change to an operand, or to a large bias, is
caught and raises, as it does in torch's fused kernels.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fasterattn._core.checks import NO_CACHE_DERIVATIVE
from fasterattn._core.eager import is_plain
from fasterattn._core.problem import FIELD_TYPES, TILE_FIELDS, Problem, Role, fields_with
from fasterattn._core.strides import span_of, unexpanded
from fasterattn._core.torch_internals import changes_of, forward_mode_enabled

# A bias is copied if it has at most this many elements, or as many as the operands. A larger one
# is often shared by all layers, and a copy for each would take more memory than all else.
_MOST_COPIED_ELEMENTS = 2**20

_OPERANDS = 3
_OPTIONS = [n for n, kind in enumerate(FIELD_TYPES.values()) if kind == Tensor | None]
_DIFFERENTIABLE = fields_with(Role.DIFFERENTIABLE)
_OUT_OF_REACH = ("seed", *TILE_FIELDS)

with torch.inference_mode(False):
    _NO_MEMORY = torch.empty(0, device="cpu")


def save(ctx: Any, problem: Problem, *others: Tensor | None) -> None:
    if problem.page_table is not None:
        raise NotImplementedError(NO_CACHE_DERIVATIVE)
    fields: list[Any] = [None, None, None, *problem[_OPERANDS:]]
    ctx.fields, tensors = fields, [*problem[:3]]
    ctx.places = places = []
    for place in _OPTIONS:
        if (option := fields[place]) is not None:
            tensors.append(lasting(Problem._fields[place], option, problem[:3]))
            places.append(place)
            fields[place] = None
    ctx.save_for_backward(*tensors, *others)


def restore(ctx: Any) -> tuple[Problem, Sequence[Any]]:
    """What `save` was given."""
    tensors, fields, count = ctx.saved_tensors, ctx.fields.copy(), _OPERANDS
    fields[:count] = tensors[:count]
    for place in ctx.places:
        fields[place] = tensors[count]
        count += 1
    return Problem._make(fields), tensors[count:]


def watched(ctx: Any, result: Tensor) -> Tensor:
    """What to save for a plain `result` that goes to the caller. Ask `was_changed` before use."""
    ctx.watcher = watcher = result.detach()  # it counts the changes, and holds no memory
    watcher.data = _NO_MEMORY
    ctx.changes = changes_of(watcher)  # filling the result may have counted
    return result.data


def watched_or_copied(ctx: Any, result: Tensor) -> Tensor:
    """Nothing can watch a traced or wrapped tensor."""
    return watched(ctx, result) if is_plain((result,)) else result.clone()


def was_changed(ctx: Any) -> bool:
    watcher = getattr(ctx, "watcher", None)
    return watcher is not None and (ctx.changes is None or changes_of(watcher) != ctx.changes)


def lasting(name: str, option: Tensor, operands: Sequence[Tensor]) -> Tensor:
    """`option`, or a copy of it that the caller cannot change and that autograd can save."""
    if name in _OUT_OF_REACH:
        return option.clone() if option.is_inference() else option
    if name not in _DIFFERENTIABLE:
        return _compact_copy(option)
    if not _is_worth_copying(option, operands):
        return option
    if option.requires_grad or not is_plain((option,)):
        with torch.enable_grad(), forward_mode_enabled():  # higher derivatives pass through it
            return option.clone()
    return _compact_copy(option)


def _is_worth_copying(option: Tensor, operands: Sequence[Tensor]) -> bool:
    # `is True` takes a symbolic size for too large, and so puts no condition on a graph's lengths.
    if (option.numel() <= _MOST_COPIED_ELEMENTS) is True or option.is_inference():
        return True
    stays_compact = not option.requires_grad and is_plain((option,))
    size = (unexpanded(option) if stays_compact else option).numel()
    return (size <= _MOST_COPIED_ELEMENTS) is True or (
        size <= sum(operand.numel() for operand in operands)
    ) is True


def _compact_copy(tensor: Tensor) -> Tensor:
    """Expanded axes stay expanded, and overlapping ones overlap."""
    if tensor.is_contiguous():
        return tensor.clone()
    stored = unexpanded(tensor)
    if is_plain((stored,)) and (span := span_of(stored)) < stored.numel():
        return stored.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
    return stored.clone().expand(tensor.shape)
