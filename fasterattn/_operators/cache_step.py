"""A `Step` on the Triton backend: straight to its kernel, or through an operator under a mode."""

from typing import Any, cast

import torch
from torch import Tensor

from fasterattn import backends
from fasterattn._core.cache_step import Step
from fasterattn._core.eager import is_plain
from fasterattn._core.torch_internals import is_transforming
from fasterattn._operators.library import register


def can_run() -> bool:
    """A compiler and torch.func must see the append as PyTorch code.

    Given an operator that changes views of one pool, Inductor copies the pool in each step. With
    dynamic shapes, that of torch 2.13 loses the views' offsets.
    """
    return not (torch.compiler.is_compiling() or is_transforming())


def run(step: Step, sequences: int, like: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
    """Appends. Returns the rotated query if there is one, the page table and the key ranges."""
    ranges = torch.empty(sequences, 3, dtype=torch.int32, device=like.device)
    query = None if step.query is None else step.query.new_empty(step.query.shape)
    (_prepare if is_plain(step) else _operator)(ranges, query, *step)
    return query, ranges[:, 2:] if step.table is None else step.table, ranges[:, :2]


def _prepare(ranges: Tensor, rotated_query: Tensor | None, *fields: Any) -> None:
    step = Step(*fields)
    caches = [x for x in (step.key_cache, step.value_cache) if x is not None]
    if step.key is not None and step.value is not None:
        # The kernel's programs read and write in no order, so what they read must lie elsewhere.
        key, value = map(step.apart_from_caches, (step.key, step.value))
        step = step._replace(key=key, value=value)
    cast(Any, backends.kernels("triton")).prepare_step(step, ranges, rotated_query)
    # As any change in place does, so that a backward pass that saved a cache notices.
    torch.autograd.graph.increment_version(caches)


_operator = register(
    "cache_step",
    "Tensor(a!) ranges, Tensor(b!)? rotated_query, SymInt pages, SymInt page_size, Tensor? table, "
    "Tensor? lengths, Tensor? leftpad, SymInt length, Tensor(c!)? key_cache, "
    "Tensor(d!)? value_cache, Tensor? key, Tensor? value, Tensor? query, Tensor? cos, Tensor? sin, "
    "bool interleaved, bool queries_advance, SymInt? behind=None",
    _prepare,
    lambda *_: None,
    results=0,
)
