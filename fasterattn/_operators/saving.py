"""Keeps a `Problem` and its results on an autograd context, as they were at the time of the call.

Every tensor goes through `save_for_backward`, so that checkpointing and offloading see it. The
caller may change a result or an option in place. A change to an operand, or to a large bias, is
caught and raises, as it does in torch's fused kernels.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from fasterattn._core.eager import is_plain
from fasterattn._core.problem import FIELD_TYPES, Problem, Role, fields_with
from fasterattn._core.strides import unexpanded
from fasterattn._core.torch_internals import changes_of, forward_mode_enabled

# A bias is copied if it has at most this many elements, or as many as the operands. A larger one
# is often shared by all layers, and a copy for each would take more memory than all else.
_MOST_COPIED_ELEMENTS = 2**20

_KINDS = list(FIELD_TYPES.values())
_TENSORS = [n for n, kind in enumerate(_KINDS) if kind in (Tensor, Tensor | None)]
_SCALARS = [n for n in range(len(_KINDS)) if n not in _TENSORS]
_tensors_of, _scalars_of = itemgetter(*_TENSORS), itemgetter(*_SCALARS)
_in_field_order = itemgetter(*map((_TENSORS + _SCALARS).index, range(len(_KINDS))))
_COUNT = len(_TENSORS)

_OPTIONS = [(place, Problem._fields[n]) for place, n in enumerate(_TENSORS)][3:]
_DIFFERENTIABLE = fields_with(Role.DIFFERENTIABLE)
_OUT_OF_REACH = ("seed", *(name for name in Problem._fields if name.startswith("tile_")))


def save(ctx: Any, problem: Problem, *others: Tensor | None) -> None:
    ctx.scalars, tensors = _scalars_of(problem), [*_tensors_of(problem), *others]
    for place, name in _OPTIONS:
        if tensors[place] is not None:
            tensors[place] = _lasting(name, tensors[place], problem)
    ctx.save_for_backward(*tensors)


def restore(ctx: Any) -> tuple[Problem, Sequence[Any]]:
    """What `save` was given."""
    tensors = ctx.saved_tensors
    return Problem._make(_in_field_order(tensors[:_COUNT] + ctx.scalars)), tensors[_COUNT:]


def watched(ctx: Any, result: Tensor) -> Tensor:
    """What to save for a plain `result` that goes to the caller. Ask `was_changed` before use."""
    ctx.watcher = watcher = result.detach()  # it counts the changes, and holds no memory
    watcher.data = result.new_empty(0)
    return result.data


def watched_or_copied(ctx: Any, result: Tensor) -> Tensor:
    """Nothing can watch a traced or wrapped tensor."""
    return watched(ctx, result) if is_plain((result,)) else result.clone()


def was_changed(ctx: Any) -> bool:
    watcher = getattr(ctx, "watcher", None)
    return watcher is not None and changes_of(watcher) != 0


def _lasting(name: str, option: Tensor, problem: Problem) -> Tensor:
    """`option`, or a copy of it that the caller cannot change and that autograd can save."""
    if name in _OUT_OF_REACH:
        return option.clone() if option.is_inference() else option
    if name not in _DIFFERENTIABLE:
        return _compact_copy(option)
    if option.requires_grad or not is_plain((option,)):
        if not _is_worth_copying(option, option, problem):
            return option
        with torch.enable_grad(), forward_mode_enabled():  # higher derivatives pass through it
            return option.clone()
    is_copied = _is_worth_copying(option, unexpanded(option), problem)
    return _compact_copy(option) if is_copied else option


def _is_worth_copying(option: Tensor, copied: Tensor, problem: Problem) -> bool:
    # `is True` takes a symbolic size for too large, and so puts no condition on a graph's lengths.
    return (
        (copied.numel() <= _MOST_COPIED_ELEMENTS) is True
        or (copied.numel() <= sum(operand.numel() for operand in problem[:3])) is True
        or option.is_inference()
    )


def _compact_copy(tensor: Tensor) -> Tensor:
    """Expanded axes stay expanded."""
    stored = unexpanded(tensor)
    return tensor.clone() if stored is tensor else stored.clone().expand(tensor.shape)
