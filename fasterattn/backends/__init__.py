"""The implementations of attention, and the choice among them."""

import functools
import importlib
import warnings
from typing import Protocol, cast

import torch
from torch import Tensor

from fasterattn._problem import Gradients, Problem, Saved
from fasterattn.backends import cpu as cpu  # so that a broken extension is reported at import

NAMES = ("cpu", "triton", "reference")
TRITON_MAX_HEAD_SIZE = 256


class Kernels(Protocol):
    """What the `cpu` and `triton` modules provide. Tensors are plain, and outside autograd.

    Results are allocated by the `empty_*` functions of `_problem`, as the fake operators' are.
    """

    def forward(self, problem: Problem, for_backward: bool) -> tuple[Tensor, Saved | None]:
        """The output, and what `backward` will need if that is asked for."""

    def backward(
        self,
        problem: Problem,
        saved: Saved,
        output_grad: Tensor,
        lse_grad: Tensor | None,
        with_bias_grad: bool,
    ) -> Gradients:
        """Gradients, those of query, key and value laid out by `empty_like_rows`.

        That of the bias is never asked for if the bias broadcasts over the keys.
        """

    def weights(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """The weights and the row statistics. There is no dropout, and `value` is unused."""


@functools.cache
def kernels(name: str) -> Kernels:
    return cast(Kernels, importlib.import_module(f"{__name__}.{name}"))


def choose(backend: str | None, problem: Problem) -> str:
    """The name of the backend that will run `problem`. One that was named runs or raises."""
    query = problem.query
    if backend is None:
        if query.is_cpu or query.is_meta:
            return "cpu"
        obstacle = _triton_obstacle(problem) if query.is_cuda else f"{query.device.type} tensors"
        if obstacle is None:
            return "triton"
        if not torch.compiler.is_compiling():
            _warn_once(obstacle)
        return "reference"
    if backend not in NAMES:
        raise ValueError(f"backend must be one of {NAMES} or None, got {backend!r}")
    if backend == "cpu" and not (query.is_cpu or query.is_meta):
        raise ValueError(f'backend="cpu" needs CPU tensors, got a query on {query.device}')
    if backend == "triton" and (obstacle := _triton_obstacle(problem)) is not None:
        raise ValueError(f'backend="triton" has no kernel for {obstacle}; use backend="reference"')
    return backend


def _triton_obstacle(problem: Problem) -> str | None:
    if problem.query.dtype is torch.float64:
        return "float64"
    if max(problem.query.shape[-1], problem.value.shape[-1]) > TRITON_MAX_HEAD_SIZE:
        return f"head sizes past {TRITON_MAX_HEAD_SIZE}"
    return None


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(
        f"fasterattn has no kernel for {obstacle} and uses its unfused reference, which needs "
        'L x S memory; pass backend="reference" to silence this',
        stacklevel=2,
    )
