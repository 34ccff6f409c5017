"""The implementations of attention, and the choice among them."""

import functools
import importlib
import warnings
from typing import Protocol, cast

import torch
from torch import Tensor

from fasterattn._core.problem import Gradients, Problem, Saved, features_of
from fasterattn._core.torch_internals import run_while_tracing
from fasterattn.backends import cpu as cpu  # so that a broken extension is reported at import
from fasterattn.backends import sdpa

NAMES = ("cpu", "triton", "reference")
TRITON_MAX_HEAD_SIZE = 256
# Below this, Triton uses no tensor cores, and the backward pass can exceed shared memory.
_OLDEST_CAPABILITY = (8, 0)

_gpu_obstacles: dict[int, str | None] = {}  # by device index
_warned: set[str] = set()


class Kernels(Protocol):
    """What the `cpu` and `triton` modules provide. Tensors are plain, and outside autograd.

    Results are allocated by the `empty_*` functions of `_core.problem`, as the fake operators' are.
    """

    # Whether a 16-bit output is `Saved` with its residual, and not in the scores' dtype.
    SAVES_RESIDUAL: bool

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

    def top_k_indices(self, problem: Problem) -> Tensor:
        """As the reference's. `top_k` is set; there are no sinks or packed sequences."""


@functools.cache
def kernels(name: str) -> Kernels:
    return cast(Kernels, importlib.import_module(f"{__name__}.{name}"))


def choose(backend: str | None, problem: Problem, also: str | None = None) -> str:
    """The name of the backend that will run `problem`. One that was named runs or raises.

    `also` names what the caller wants that is not the output. Only the default can be "sdpa".
    """
    query = problem.query
    if backend is None:
        if query.is_cuda:
            obstacle = _triton_obstacle(problem) or gpu_obstacle(query.get_device())
            return "triton" if obstacle is None else _stand_in(obstacle, problem, also)
        if query.is_cpu or query.is_meta:
            return "cpu"
        return _stand_in(f"{query.device.type} tensors", problem, also)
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
    if max(problem.query.shape[-1], features_of(problem.value)) > TRITON_MAX_HEAD_SIZE:
        return f"head sizes past {TRITON_MAX_HEAD_SIZE}"
    return None


def _stand_in(obstacle: str, problem: Problem, also: str | None) -> str:
    """What runs a problem that `obstacle` keeps from our kernels."""
    lacking = also or sdpa.lacks(problem)
    if lacking is not None:
        _warn_once(
            f"fasterattn has no kernel for {obstacle}, and torch's scaled_dot_product_attention "
            f"cannot give {lacking}, so it uses its unfused reference, which needs L x S memory; "
            'pass backend="reference" to silence this'
        )
        return "reference"
    # Whether torch fuses a call depends on its build, the device, the dtype and the sizes.
    _warn_once(
        f"fasterattn has no kernel for {obstacle}, so it uses torch's "
        "scaled_dot_product_attention, which needs L x S memory wherever torch has no fused "
        "kernel either (as for float64 on a GPU)"
    )
    return "sdpa"


@run_while_tracing
def gpu_obstacle(index: int) -> str | None:
    """Why the default keeps the Triton kernels off this GPU, if it does."""
    if index not in _gpu_obstacles:
        # Fake tensors may name a GPU that is not there. ROCm's numbers are on another scale.
        is_nvidia = index < torch.cuda.device_count() and torch.version.hip is None
        is_old = is_nvidia and torch.cuda.get_device_capability(index) < _OLDEST_CAPABILITY
        oldest = ".".join(map(str, _OLDEST_CAPABILITY))
        _gpu_obstacles[index] = f"NVIDIA GPUs below compute capability {oldest}" if is_old else None
    return _gpu_obstacles[index]


@run_while_tracing
def _warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, stacklevel=2)
        _warned.add(message)
