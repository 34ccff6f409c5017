"""Keeps a `Problem` and its results on an autograd context until the backward pass.

Every tensor goes through `save_for_backward`, so that in-place changes are caught, and so that
checkpointing and offloading see it.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

from fasterattn._problem import Problem

_KINDS = list(Problem.__annotations__.values())
_TENSORS = [n for n, kind in enumerate(_KINDS) if kind in (Tensor, Tensor | None)]
_SCALARS = [n for n in range(len(_KINDS)) if n not in _TENSORS]
_tensors_of, _scalars_of = itemgetter(*_TENSORS), itemgetter(*_SCALARS)
_in_field_order = itemgetter(*map((_TENSORS + _SCALARS).index, range(len(_KINDS))))


def save(ctx: Any, fields: Sequence[Any], result: Tensor, statistics: Tensor) -> None:
    ctx.scalars = _scalars_of(fields)
    ctx.save_for_backward(result, statistics, *_tensors_of(fields))


def restore(ctx: Any) -> tuple[Problem, Tensor, Tensor]:
    """The problem, the result and the statistics."""
    saved = ctx.saved_tensors
    return Problem._make(_in_field_order(saved[2:] + ctx.scalars)), saved[0], saved[1]
