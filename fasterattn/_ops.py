"""The torch.library operators: schemas, kernels, fake kernels and vmap rules.

Each takes the backend's name, tensors of its own if any, then the fields of a `Problem`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fasterattn import backends
from fasterattn._batching import BATCHED_FIELDS
from fasterattn._problem import (
    Problem,
    empty_like_rows,
    empty_output,
    empty_statistics,
    empty_weights,
    rounded_output,
)

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
}
_PROBLEM_SCHEMA = ", ".join(
    f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Problem.__annotations__.items()
)
_FIELDS = len(Problem._fields)


def run_attention(backend: str, *fields: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp, the unrounded output if that differs, and the statistics."""
    problem = Problem(*fields)
    output, statistics = backends.kernels(backend).forward(problem, True)
    assert statistics is not None
    lse = statistics[:, :, 0] + statistics[:, :, 1].log()
    rounded = rounded_output(problem, output)
    return rounded, lse, _nothing(output) if rounded is output else output, statistics


def _fake_attention(backend: str, *fields: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    problem = Problem(*fields)
    output, statistics = empty_output(problem), empty_statistics(problem)
    rounds = output.dtype is not statistics.dtype
    unrounded = empty_output(problem, unrounded=True) if rounds else _nothing(output)
    return output, statistics.new_empty(output.shape[:3]), unrounded, statistics


def _nothing(like: Tensor) -> Tensor:
    """Stands for a result that there is no call for. It has a batch axis, for vmap's sake."""
    return like.new_empty(like.shape[0], 0)


def run_backward(
    backend: str,
    output: Tensor,
    statistics: Tensor,
    output_grad: Tensor,
    lse_grad: Tensor | None,
    with_bias_grad: bool,
    *fields: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of query, key, value and bias; the last is empty unless it is asked for."""
    grads = backends.kernels(backend).backward(
        Problem(*fields), output, statistics, output_grad, lse_grad, with_bias_grad
    )
    bias_grad = _nothing(output) if grads.bias is None else grads.bias
    return grads.query, grads.key, grads.value, bias_grad


def _fake_backward(backend: str, output: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    with_bias_grad, problem = arguments[-_FIELDS - 1], Problem(*arguments[-_FIELDS:])
    grads = [empty_like_rows(operand, operand.shape[3]) for operand in problem[:3]]
    if with_bias_grad and problem.bias is not None:
        return *grads, problem.bias.new_empty(problem.bias.shape)
    return *grads, _nothing(output)


def run_weights(backend: str, *fields: Any) -> tuple[Tensor, Tensor]:
    """The weights and the row statistics."""
    return backends.kernels(backend).weights(Problem(*fields))


def _fake_weights(backend: str, *fields: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*fields)
    return empty_weights(problem), empty_statistics(problem)


def _vmap(op: Any, size: int, dims: tuple[int | None, ...], arguments: tuple[Any, ...]) -> Any:
    """Folds the mapped axis into the batch if that copies no mask or bias; otherwise loops."""
    names = [argument.name for argument in op._schema.arguments]
    given, mapped = dict(zip(names, arguments, strict=False)), {}
    for name, dim in zip(names, dims, strict=False):
        if dim is not None:
            mapped[name] = given[name].movedim(dim, 0)
    stacked = {
        name: mapped[name] if name in mapped else tensor.expand(size, *tensor.shape)
        for name, tensor in given.items()
        if tensor is not None and name in _FULL_BATCH
    }
    batch = stacked["query"].shape[1]

    def folds(name: str) -> bool:
        if name in _FULL_BATCH or not isinstance(given[name], Tensor):
            return True
        if name in BATCHED_FIELDS:
            return mapped[name].shape[1] == batch if name in mapped else len(given[name]) == 1
        # Dropout and packed sequences both depend on the batch index.
        return name not in mapped and name not in ("seed", "query_starts")

    if all(folds(name) for name in given) and not given.get("with_bias_grad"):
        folded = {name: tensor.flatten(0, 1) for name, tensor in (mapped | stacked).items()}
        results = [result.unflatten(0, (size, batch)) for result in op(**given | folded)]
    else:
        if size == 0:  # one call on zeros gives the results' shapes
            mapped = {name: t.new_zeros(1, *t.shape[1:]) for name, t in mapped.items()}
        samples = range(max(size, 1))
        calls = [op(**given | {name: t[n] for name, t in mapped.items()}) for n in samples]
        results = [torch.stack(parts)[:size] for parts in zip(*calls, strict=True)]
    return tuple(results), (0,) * len(results)


_FULL_BATCH = ("query", "key", "value", "output", "statistics", "output_grad", "lse_grad")


def _define(
    name: str, own_schema: str, results: int, kernel: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    qualified = f"fasterattn::{name}"
    torch.library.define(
        qualified,
        f"(str backend, {own_schema}{_PROBLEM_SCHEMA}) -> ({', '.join(['Tensor'] * results)})",
        # The results' strides follow the operands', so a compiler must not change those.
        tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
    )
    op = getattr(torch.ops.fasterattn, name).default
    torch.library.register_kernel(qualified, None, kernel)
    torch.library.register_fake(qualified, fake)
    torch.library.register_vmap(
        qualified, lambda info, dims, *arguments: _vmap(op, info.batch_size, dims, arguments)
    )
    return op


attention = _define("attention", "", 4, run_attention, _fake_attention)
weights = _define("weights", "", 2, run_weights, _fake_weights)
attention_backward = _define(
    "attention_backward",
    "Tensor output, Tensor statistics, Tensor output_grad, Tensor? lse_grad, bool with_bias_grad, ",
    4,
    run_backward,
    _fake_backward,
)
