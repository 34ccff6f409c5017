"""A call's route: to the kernels for inference, or through one autograd function for training.

Plain tensors skip the dispatcher on either route.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasterattn import backends
from fasterattn._core.extension import extension
from fasterattn._core.problem import Problem
from fasterattn._core.quantised import with_wide_operands
from fasterattn._core.torch_internals import (
    is_exporting_to_onnx,
    is_in_function_forward,
    is_profiling,
    is_unobserved,
    may_be_in_forward_mode,
    run_while_tracing,
)
from fasterattn._functional import sharding
from fasterattn._functional.batching import over_batch_axes
from fasterattn._functional.normalise import describe
from fasterattn._operators import autograd, flops, library, weights_autograd
from fasterattn._operators.differentiable import Differentiable
from fasterattn.backends import cpu, onnx, reference, sdpa

Route = Callable[[Problem], Sequence[Tensor]]  # of a problem at rank 4


class Wanted(NamedTuple):
    """What a caller wants, and the ways to get it. Each may give more results after those."""

    beyond_output: str | None  # in words
    results: int
    reference: Route
    onnx: Route
    inference: Callable[[str, Problem], Sequence[Any]]  # on a backend, for plain tensors
    operator: Callable[..., Sequence[Tensor]]
    training: Differentiable | None  # None if it has no gradient


OUTPUT = Wanted(
    None,
    1,
    reference.attention,
    onnx.attention,
    lambda backend, problem: backends.kernels(backend).forward(problem, False),
    library.attention,
    autograd.attention._replace(kernel=library.run_without_lse),
)
OUTPUT_AND_LSE = OUTPUT._replace(
    beyond_output="the lse",
    results=2,
    inference=lambda backend, problem: library.run_attention(backend, *problem),
    training=autograd.attention,
)
WEIGHTS = Wanted(
    "the weights",
    1,
    lambda problem: [reference.weights(problem)],
    lambda problem: [onnx.weights(problem)],
    lambda backend, problem: backends.kernels(backend).weights(problem),
    library.weights,
    weights_autograd.weights,
)
TOP_K_INDICES = Wanted(
    "the top-k indices",
    1,
    lambda problem: [reference.top_k_indices(problem)],
    lambda problem: [onnx.top_k_indices(problem)],
    lambda backend, problem: [backends.kernels(backend).top_k_indices(problem)],
    lambda *inputs: [library.top_k_indices(*inputs)],
    None,
)


def run(
    wanted: Wanted,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    backend: str | None,
    options: dict[str, Any],
) -> Sequence[Tensor]:
    """Checks the arguments, and returns what is `wanted`. `options` are those of `describe`."""
    problem = describe(query, key, value, **options)
    results = follow(wanted, backends.choose(backend, problem, wanted.beyond_output), problem)
    if problem.query is query:  # so its rank is 4 or more
        return results
    added = tuple(range(4 - max(query.dim(), key.dim(), value.dim())))  # to operands of rank 2 or 3
    return [result.squeeze(added) for result in results] if added else results


def follow(wanted: Wanted, backend: str, problem: Problem) -> Sequence[Tensor]:
    """What is `wanted` of a problem that `describe` gave, from the backend of that name."""
    # A profile lists operators.
    is_direct = is_unobserved() and extension.are_plain(problem) and not is_profiling()
    if is_direct and problem.query.dim() == 4:
        return _at_rank_4(wanted, backend, True, problem)
    route = partial(over_batch_axes, partial(_at_rank_4, wanted, backend, is_direct))
    if not sharding.is_sharded(problem):
        return route(problem)
    if wanted is WEIGHTS:  # its value gets no gradient, which `redistribute` cannot pass back
        problem = problem._replace(value=problem.value.detach())
    return sharding.on_each_shard(route, problem)


def _at_rank_4(wanted: Wanted, backend: str, is_direct: bool, problem: Problem) -> Sequence[Tensor]:
    if problem.is_narrow and not _reads_narrow(wanted, backend, is_direct, problem):
        problem = with_wide_operands(problem)
    if not is_direct and is_exporting_to_onnx():
        return wanted.onnx(problem)[: wanted.results]
    if backend == "reference":
        return wanted.reference(problem)[: wanted.results]
    if backend == "sdpa":
        return [sdpa.attention(problem)]

    # Gradients are off in a reentrant checkpoint's first run, yet will rest on its results.
    if problem.precision and not torch.compiler.is_compiling() and is_in_function_forward():
        problem = problem.without("precision")
    is_learned = autograd.is_learned(problem)
    # `torch.jit.trace` demands the same graph when it traces again without gradients.
    is_top_k = problem.top_k is not None and wanted.operator is library.attention
    if is_top_k and is_learned and backend == "cpu" and not torch.jit.is_tracing():
        problem = cpu.with_room_for_kept_keys(problem)
    if is_direct and is_learned and wanted.training is not None:
        return wanted.training.directly((backend, *problem), wanted.results)
    if is_direct:
        return wanted.inference(backend, problem)[: wanted.results]
    flops.tell_counters()
    # Only this operator rounds. It gives way to the other whenever gradients are needed.
    if wanted is OUTPUT and (problem.precision or (not is_learned and _is_only_for_now())):
        return [library.inference(backend, *problem)]
    return wanted.operator(backend, *problem)[: wanted.results]


def _reads_narrow(wanted: Wanted, backend: str, is_direct: bool, problem: Problem) -> bool:
    """Only the kernels' forward pass does, and so only where no derivative can be asked for."""
    has_kernel = backend in ("cpu", "triton") and wanted.operator is library.attention
    if not has_kernel or problem.query.dtype is torch.float64 or autograd.is_learned(problem):
        return False
    is_final = _is_only_for_now() and not may_be_in_forward_mode() and not is_exporting_to_onnx()
    return is_direct or is_final or problem.page_table is not None


@run_while_tracing  # traced, `is_exporting` would always be True in torch 2.11
def _is_only_for_now() -> bool:
    """Any other graph may yet be trained, and so keeps the operator that serves both routes."""
    return (torch.compiler.is_compiling() or is_profiling()) and not torch.compiler.is_exporting()
