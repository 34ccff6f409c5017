"""The Triton backend: checks that its kernels can run, and runs them on the operands' device."""

import contextlib
import importlib.util
import threading
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from fasterattn._core.cache_step import Step
from fasterattn._core.checks import check_sequences
from fasterattn._core.indices import check_indices, with_indices_as_mask
from fasterattn._core.problem import Gradients, Problem, Saved

if importlib.util.find_spec("triton") is None:
    raise ImportError(
        'backend="triton", the default on a GPU, needs Triton: pip install "triton>=3.6". '
        'backend="reference" runs without it.'
    )

from fasterattn.kernels import attention, cache_step, tuning

SAVES_RESIDUAL = True

_INTERPRETER_LOCK = threading.Lock()
_RUNS_IN_ORDER = tuning.INTERPRETED  # one program at a time, so that even atomics repeat
_ALREADY_THERE = contextlib.nullcontext()


def forward(problem: Problem, for_backward: bool) -> tuple[Tensor, Saved | None]:
    with _on_device(problem):
        return attention.forward(problem, for_backward)


def backward(
    problem: Problem,
    saved: Saved,
    output_grad: Tensor,
    lse_grad: Tensor | None,
    with_bias_grad: bool,
) -> Gradients:
    if problem.indices is not None and not _RUNS_IN_ORDER:
        _alert_if_determinism_is_asked_for()
    with _on_device(problem):
        return attention.backward(problem, saved, output_grad, lse_grad, with_bias_grad)


def weights(problem: Problem) -> tuple[Tensor, Tensor]:
    with _on_device(problem):
        return attention.weights(with_indices_as_mask(problem))


def top_k_indices(problem: Problem) -> Tensor:
    with _on_device(problem):
        return attention.top_k_indices(problem)


def prepare_step(step: Step, ranges: Tensor, rotated_query: Tensor | None) -> None:
    with _on_device(ranges):
        cache_step.prepare(step, ranges, rotated_query)


def _alert_if_determinism_is_asked_for() -> None:
    """As torch's own operators do."""
    if not torch.are_deterministic_algorithms_enabled():
        return
    message = (
        "on a GPU, the backward pass of attention(indices=...) adds atomically and is not "
        "deterministic, but torch.use_deterministic_algorithms(True) is set. The same keys given "
        "as a mask have deterministic gradients"
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)


def _on_device(work: Problem | Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, wherever the tensors are."""
    query = work.query if isinstance(work, Problem) else work
    if query.is_cuda:
        index = query.get_device()
        return _ALREADY_THERE if index == torch.cuda.current_device() else torch.cuda.device(index)
    if not (query.is_cpu and tuning.INTERPRETED):
        raise ValueError(
            f'backend="triton" needs CUDA or ROCm tensors, got a query on {query.device}. To run '
            "CPU tensors in Triton's interpreter, set TRITON_INTERPRET=1 before starting Python."
        )
    if isinstance(work, Problem):
        check_sequences(work)
        check_indices(work)
    return _interpreting()


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """The interpreter keeps its state in globals, and computes with numpy, which warns of inf."""
    import numpy

    with _INTERPRETER_LOCK, numpy.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        yield
