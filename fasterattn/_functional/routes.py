"""The choice of a call's route: the shortest that is right for it."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasterattn import backends
from fasterattn._core.extension import extension
from fasterattn._core.problem import Problem
from fasterattn._core.torch_internals import (
    is_exporting_to_onnx,
    is_unobserved,
    may_autocast,
    run_while_tracing,
)
from fasterattn._functional import sharding
from fasterattn._functional.batching import over_batch_axes
from fasterattn._functional.normalise import describe
from fasterattn._operators import autograd, flops, library, simple, weights_autograd
from fasterattn.backends import cpu, onnx, reference, sdpa

# Takes a backend's name and a problem at rank 4.
Route = Callable[[str, Problem], Sequence[Tensor]]

flops.count_when_asked()

# Any other value of one of these keeps a call off the fast route.
_UNUSED = {
    name: parameter.default
    for name, parameter in inspect.signature(describe).parameters.items()
    if name not in cpu.SIMPLE_OPTIONS
}


class Wanted(NamedTuple):
    """What a caller wants, and the ways to get it."""

    beyond_output: str | None  # in words
    reference: Route
    onnx: Route
    kernel: Route  # for plain tensors that need no gradient
    function: Route  # for plain tensors
    operator: Route


OUTPUT = Wanted(
    None,
    reference=lambda _, problem: reference.attention(problem)[:1],
    onnx=lambda _, problem: onnx.attention(problem)[:1],
    kernel=lambda backend, problem: backends.kernels(backend).forward(problem, False)[:1],
    function=lambda backend, problem: autograd.attention.directly(backend, *problem)[:1],
    operator=lambda backend, problem: autograd.attention.operator(backend, *problem)[:1],
)
OUTPUT_AND_LSE = Wanted(
    "the lse",
    reference=lambda _, problem: reference.attention(problem),
    onnx=lambda _, problem: onnx.attention(problem),
    kernel=lambda backend, problem: library.run_attention(backend, *problem)[:2],
    function=lambda backend, problem: autograd.attention.directly(backend, *problem)[:2],
    operator=lambda backend, problem: autograd.attention.operator(backend, *problem)[:2],
)
WEIGHTS = Wanted(
    "the weights",
    reference=lambda _, problem: [reference.weights(problem)],
    onnx=lambda _, problem: [onnx.weights(problem)],
    kernel=lambda backend, problem: backends.kernels(backend).weights(problem)[:1],
    function=lambda backend, problem: weights_autograd.weights.directly(backend, *problem)[:1],
    operator=lambda backend, problem: weights_autograd.weights.operator(backend, *problem)[:1],
)


def _top_k_indices(backend: str, problem: Problem) -> Sequence[Tensor]:
    return [backends.kernels(backend).top_k_indices(problem)]


TOP_K_INDICES = Wanted(
    "the top-k indices",
    reference=lambda _, problem: [reference.top_k_indices(problem)],
    onnx=lambda _, problem: [onnx.top_k_indices(problem)],
    kernel=_top_k_indices,
    function=_top_k_indices,  # the selection has no gradient
    operator=lambda backend, problem: [library.top_k_indices(backend, *problem)],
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
    if (
        wanted.beyond_output is None
        and (backend is None or backend == "cpu")
        and is_unobserved()
        and extension.all_are(options, _UNUSED)
        and not may_autocast()
        and (result := cpu.forward_if_simple(query, key, value, options)) is not None
    ):
        if isinstance(result, tuple):
            return (simple.with_gradients(query, key, value, result),)
        return (result,)

    problem = describe(query, key, value, **options)
    results = follow(wanted, backends.choose(backend, problem, wanted.beyond_output), problem)
    if problem.query is query:  # so its rank is 4 or more
        return results
    added = tuple(range(4 - max(query.dim(), key.dim(), value.dim())))  # to operands of rank 2 or 3
    return [result.squeeze(added) for result in results] if added else results


def follow(wanted: Wanted, name: str, problem: Problem) -> Sequence[Tensor]:
    """What is `wanted` of a problem that `describe` gave, from the backend of that name."""
    is_direct, is_output = is_unobserved(), wanted.beyond_output is None
    if problem.top_k is not None and name == "cpu" and (is_output or wanted is OUTPUT_AND_LSE):
        # `torch.jit.trace` demands the same graph when it traces again without gradients.
        is_trained = autograd.last_learned(problem) is not None and not torch.jit.is_tracing()
        problem = cpu.with_room_for_kept_keys(problem) if is_trained else problem
    route: Route
    is_plain = is_direct and extension.are_plain(problem)
    if not is_direct and is_exporting_to_onnx():
        route = wanted.onnx
    elif name == "reference":
        route = wanted.reference
    elif name == "sdpa":
        route = _through_sdpa
    elif not is_plain:
        # An exported program may yet be trained, and so keeps the operator that serves both.
        is_inference = _is_compiling_for_now() and autograd.last_learned(problem) is None
        route = _for_inference if is_output and is_inference else wanted.operator
    elif (learned := autograd.last_learned(problem)) is None:
        route = wanted.kernel
    elif is_output and learned < autograd.OPERANDS:
        route = autograd.of_operands
    else:
        route = wanted.function

    if not is_plain and sharding.is_sharded(problem):
        if wanted is WEIGHTS:  # its value gets no gradient, which `redistribute` cannot pass back
            problem = problem._replace(value=problem.value.detach())
        return sharding.on_each_shard(partial(over_batch_axes, partial(route, name)), problem)
    if problem.query.dim() == 4:
        return route(name, problem)
    return over_batch_axes(partial(route, name), problem)


def _through_sdpa(backend: str, problem: Problem) -> Sequence[Tensor]:
    return [sdpa.attention(problem)]


def _for_inference(backend: str, problem: Problem) -> Sequence[Tensor]:
    return [library.inference(backend, *problem)]


def _is_compiling_for_now() -> bool:
    return torch.compiler.is_compiling() and not _is_exporting()


@run_while_tracing  # traced, it would always be True in torch 2.11
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()
