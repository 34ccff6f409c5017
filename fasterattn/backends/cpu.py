"""The C++ kernels: this module allocates their results and meets their few preconditions."""

import torch
from torch import Tensor

from fasterattn._core.checks import check_sequences
from fasterattn._core.extension import extension
from fasterattn._core.problem import (
    Gradients,
    Problem,
    Saved,
    empty_like_rows,
    empty_output,
    empty_statistics,
    empty_top_k_indices,
    empty_weights,
    with_adjacent_features,
)

SAVES_RESIDUAL = False

# A bias that the batch shares gets one copy of its gradient for each thread, up to this size in
# all. Past it, the bias is large enough for the threads to share out its tiles instead.
_MOST_BIAS_COPY_ELEMENTS = 2**20
# Each saved key takes 4 bytes a row until the backward pass. Past this, thresholds serve instead.
_MOST_SAVED_KEYS = 256

# See csrc/python/simple_calls.h.
forward_if_simple, backward_if_simple = extension.forward_if_simple, extension.backward_if_simple


def with_room_for_kept_keys(problem: Problem) -> Problem:
    """Lets the backward pass of a top-k problem visit the kept keys alone."""
    # A symbolic k follows the length, and comparing it would narrow the lengths that a graph takes.
    is_small = isinstance(problem.top_k, int) and problem.top_k <= _MOST_SAVED_KEYS
    is_wanted = is_small and problem.indices is None
    return problem._replace(saved_keys=problem.top_k) if is_wanted else problem


def forward(problem: Problem, for_backward: bool) -> tuple[Tensor, Saved | None]:
    statistics = empty_statistics(problem) if for_backward else None
    wider = _wider_dtype(problem) if for_backward else None
    output = empty_output(problem, wider)
    if problem.query_starts is not None:
        check_sequences(problem)
        unused = slice(int(problem.query_starts[-1]), output.shape[2])
        if unused.start < unused.stop:
            output[:, :, unused] = 0
            if statistics is not None:
                _start_unused_rows(problem, statistics, unused)
    extension.forward(_with_adjacent_features(problem), output, statistics, torch.get_num_threads())
    if statistics is None:
        return output, None
    rounded = output if wider is None else empty_output(problem).copy_(output)
    return rounded, Saved(output, None, statistics)


def _start_unused_rows(problem: Problem, statistics: Tensor, rows: slice) -> None:
    """Queries past the last sequence see no key, so each has only its sink."""
    statistics.zero_()
    if problem.sinks is not None:
        sinks = problem.sinks[:, None].clamp(min=torch.finfo(statistics.dtype).min)
        statistics[:, :, 0, rows] = sinks
        statistics[:, :, 1, rows] = (problem.sinks[:, None] - sinks).exp()


def weights(problem: Problem) -> tuple[Tensor, Tensor]:
    result, statistics = empty_weights(problem), empty_statistics(problem)
    key = with_adjacent_features(problem.key)
    extension.weights(
        problem._replace(key=key) if key is not problem.key else problem,
        result,
        statistics,
        torch.get_num_threads(),
    )
    return result, statistics


def top_k_indices(problem: Problem) -> Tensor:
    result, key = empty_top_k_indices(problem), with_adjacent_features(problem.key)
    extension.top_k_indices(problem._replace(key=key), result, None, torch.get_num_threads())
    return result


def backward(
    problem: Problem,
    saved: Saved,
    output_grad: Tensor,
    lse_grad: Tensor | None,
    with_bias_grad: bool,
) -> Gradients:
    check_sequences(problem)
    output, statistics = saved.output, saved.statistics.contiguous()
    threads, bias = torch.get_num_threads(), problem.bias if with_bias_grad else None
    wider = _wider_dtype(problem)
    sums = [empty_like_rows(x, x.shape[3], wider) for x in problem[:3]]
    bias_sums = None
    if bias is not None:
        affordable = _MOST_BIAS_COPY_ELEMENTS // max(bias.numel(), 1)
        copies = max(min(threads, len(output), affordable), 1) if len(bias) == 1 else len(bias)
        bias_sums = statistics.new_empty(copies, *bias.shape[1:])
    grads = (output_grad, lse_grad, *sums, bias_sums)
    extension.backward(_with_adjacent_features(problem), output, statistics, grads, threads)
    if bias is not None and bias_sums is not None:
        bias_sums = bias_sums.sum_to_size(bias.shape).to(bias.dtype)
    if wider is not None:
        sums = [grad.to(problem.query.dtype) for grad in sums]
    query, key, value = sums
    return Gradients(query, key, value, bias_sums)


def _wider_dtype(problem: Problem) -> torch.dtype | None:
    """The dtype of sums, unless the operands have it."""
    return torch.float32 if problem.query.dtype.itemsize == 2 else None


def _with_adjacent_features(problem: Problem) -> Problem:
    """Keys and values are read by the vector, many times over, so a strided one is copied once."""
    if problem.key.stride()[3] == 1 == problem.value.stride()[3]:
        return problem
    key, value = map(with_adjacent_features, problem[1:3])
    return problem._replace(key=key, value=value)
