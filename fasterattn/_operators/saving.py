"""Keeps a `Problem` and its results on an autograd context until the backward pass.

Every tensor goes through `save_for_backward`, so that in-place changes are caught, and so that
checkpointing and offloading see it.
"""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from fasterattn._core.eager import is_plain
from fasterattn._core.problem import FIELD_TYPES, Problem, Saved
from fasterattn._core.torch_internals import changes_of
from fasterattn._operators.library import attention, saved_of

_KINDS = list(FIELD_TYPES.values())
_TENSORS = [n for n, kind in enumerate(_KINDS) if kind in (Tensor, Tensor | None)]
_SCALARS = [n for n in range(len(_KINDS)) if n not in _TENSORS]
_tensors_of, _scalars_of = itemgetter(*_TENSORS), itemgetter(*_SCALARS)
_in_field_order = itemgetter(*map((_TENSORS + _SCALARS).index, range(len(_KINDS))))


def save(ctx: Any, problem: Problem, saved: Saved) -> None:
    ctx.scalars, ctx.output_alias = _scalars_of(problem), None
    output, residual, statistics = saved
    # The caller may change a 16-bit output in place.
    if residual is not None and is_plain((output,)):
        # This alias sees that, and holds no memory.
        ctx.output_alias = alias = output.detach()
        output, alias.data = output.data, output.new_empty(0)
    elif residual is not None:
        output = output.clone()  # nothing can watch a traced or wrapped tensor
    ctx.save_for_backward(output, residual, statistics, *_tensors_of(problem))


def restore(ctx: Any) -> tuple[Problem, Saved]:
    tensors = ctx.saved_tensors
    problem, saved = Problem._make(_in_field_order(tensors[3:] + ctx.scalars)), Saved(*tensors[:3])
    if ctx.output_alias is not None and changes_of(ctx.output_alias) != 0:
        with torch.no_grad():
            saved = saved_of(attention(ctx.backend, *problem))
    return problem, saved
