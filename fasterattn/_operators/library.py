"""The torch.library operators: schemas, kernels and fake kernels.

Each takes the backend's name, tensors of its own if any, then the fields of a `Problem`. Exported
programs hold these calls, so a new argument comes last and defaults to None. The dispatcher drops
trailing defaults, and so a kernel may be given fewer arguments than its schema lists.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fasterattn import backends
from fasterattn._core.problem import (
    FIELD_TYPES,
    Problem,
    Saved,
    empty_like_rows,
    empty_output,
    empty_statistics,
    empty_top_k_indices,
    empty_weights,
)
from fasterattn._operators.vmap import call_mapped
from fasterattn.backends import onnx
from fasterattn.backends.reference import in_query_layout

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    str | None: "str?",
}
_FIELDS = [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in FIELD_TYPES.items()]
_REQUIRED = Problem._fields.index("max_keys") + 1
REQUIRED_FIELDS, _OPTIONAL_FIELDS = _FIELDS[:_REQUIRED], [f"{x}=None" for x in _FIELDS[_REQUIRED:]]


def run_attention(backend: str, *fields: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp, what restores a 16-bit output's precision, the statistics."""
    output, _, precise, statistics = run_without_lse(backend, *fields)
    lse = statistics[:, :, 0] + statistics[:, :, 1].log()
    return output, lse, _nothing(output) if precise is None else precise, statistics


def run_without_lse(backend: str, *fields: Any) -> tuple[Tensor, None, Tensor | None, Tensor]:
    """The same with None, which an operator cannot return, for what a backward pass can spare."""
    output, saved = backends.kernels(backend).forward(Problem(*fields), True)
    assert saved is not None
    precise = saved.output if saved.residual is None else saved.residual
    return output, None, None if precise is output else precise, saved.statistics


def saved_of(results: tuple[Tensor, ...]) -> Saved:
    """From the results of `attention`."""
    output, _, precise, statistics = results
    if output.dtype is statistics.dtype:
        return Saved(output, None, statistics)
    if precise.dtype is statistics.dtype:
        return Saved(precise, None, statistics)
    return Saved(output, precise, statistics)


def _fake_attention(backend: str, *fields: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    problem = Problem(*fields)
    output, statistics = empty_output(problem), empty_statistics(problem)
    precise = _nothing(output)
    if output.dtype is not statistics.dtype:
        is_residual = backends.kernels(backend).SAVES_RESIDUAL
        precise = empty_output(problem, output.dtype if is_residual else statistics.dtype)
    return output, statistics.new_empty(output.shape[:3]), precise, statistics


def attention_for_onnx(backend: str, *fields: Any) -> tuple[Tensor, ...]:
    problem = Problem(*fields)
    output, lse = onnx.attention(problem)
    return in_query_layout(output, problem), lse, *_fake_attention(backend, *fields)[2:]


def _run_inference(backend: str, *fields: Any) -> Tensor:
    """The output alone, with nothing written for a backward pass."""
    return backends.kernels(backend).forward(Problem(*fields), False)[0]


def _fake_inference(backend: str, *fields: Any) -> Tensor:
    return empty_output(Problem(*fields))


def _nothing(like: Tensor) -> Tensor:
    """Stands for a result that there is no call for. It has a batch axis, for vmap's sake."""
    return like.new_empty(like.shape[0], 0)


def backward_arguments(
    problem: Problem, saved: Saved, output_grad: Tensor, lse_grad: Tensor | None, bias_grad: bool
) -> tuple[Any, ...]:
    """What `attention_backward` takes after the backend's name."""
    own = saved.output, saved.statistics, output_grad, lse_grad, bias_grad
    return *own, *problem[:_REQUIRED], saved.residual, *problem[_REQUIRED:]


def read_backward(
    output: Tensor,
    statistics: Tensor,
    output_grad: Tensor,
    lse_grad: Tensor | None,
    bias_grad: bool,
    *rest: Any,
) -> tuple[Problem, Saved, Tensor, Tensor | None, bool]:
    """The inverse of `backward_arguments`."""
    residual, *optional = rest[_REQUIRED:] or (None,)
    saved = Saved(output, residual, statistics)
    return Problem(*rest[:_REQUIRED], *optional), saved, output_grad, lse_grad, bias_grad


def run_backward(backend: str, *arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of query, key, value and bias; the last is empty unless it is asked for."""
    grads = backends.kernels(backend).backward(*read_backward(*arguments))
    bias_grad = _nothing(grads.query) if grads.bias is None else grads.bias
    return grads.query, grads.key, grads.value, bias_grad


def _fake_backward(backend: str, *arguments: Any) -> tuple[Tensor, ...]:
    problem, *_, with_bias_grad = read_backward(*arguments)
    grads = [empty_like_rows(operand, operand.shape[3]) for operand in problem[:3]]
    if with_bias_grad and problem.bias is not None:
        return *grads, problem.bias.new_empty(problem.bias.shape)
    return *grads, _nothing(problem.query)


def run_weights(backend: str, *fields: Any) -> tuple[Tensor, Tensor]:
    """The weights and the row statistics."""
    return backends.kernels(backend).weights(Problem(*fields))


def _fake_weights(backend: str, *fields: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*fields)
    return empty_weights(problem), empty_statistics(problem)


def weights_for_onnx(backend: str, *fields: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*fields)
    return onnx.weights(problem), empty_statistics(problem)


def _run_top_k_indices(backend: str, *fields: Any) -> Tensor:
    return backends.kernels(backend).top_k_indices(Problem(*fields))


def _fake_top_k_indices(backend: str, *fields: Any) -> Tensor:
    return empty_top_k_indices(Problem(*fields))


def top_k_indices_for_onnx(backend: str, *fields: Any) -> Tensor:
    return onnx.top_k_indices(Problem(*fields))


def register(
    name: str,
    arguments: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    results: int = 1,
) -> Any:
    """Any operator of ours, whether or not it takes a `Problem`."""
    qualified = f"fasterattn::{name}"
    torch.library.define(
        qualified,
        f"({arguments}) -> ({', '.join(['Tensor'] * results)})",
        # The results' strides follow the operands', so a compiler must not change those.
        tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
    )
    torch.library.register_kernel(qualified, None, kernel)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.fasterattn, name).default


def define(
    name: str,
    required: list[str],
    results: int,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    vmap_rule: Callable[..., Any] = call_mapped,
) -> Any:
    """`vmap_rule` takes the arguments of `call_mapped`."""
    arguments = ["str backend", *required, *_OPTIONAL_FIELDS]
    op = register(name, ", ".join(arguments), kernel, fake, results)
    names = [argument.split()[1].removesuffix("=None") for argument in arguments]

    def mapped(info: Any, dims: tuple[int | None, ...], *given: Any) -> Any:
        return vmap_rule(op, names, info.batch_size, dims, given)

    torch.library.register_vmap(op, mapped)
    return op


def _map_inference(op: Any, *call: Any) -> Any:
    return call_mapped(attention, *call)[0][0], 0


def _map_top_k_indices(op: Any, *call: Any) -> Any:
    return call_mapped(lambda **arguments: [op(**arguments)], *call)[0][0], 0


attention = define("attention", REQUIRED_FIELDS, 4, run_attention, _fake_attention)
inference = define(
    "attention_inference", REQUIRED_FIELDS, 1, _run_inference, _fake_inference, _map_inference
)
weights = define("weights", REQUIRED_FIELDS, 2, run_weights, _fake_weights)
top_k_indices = define(
    "top_k_indices", REQUIRED_FIELDS, 1, _run_top_k_indices, _fake_top_k_indices, _map_top_k_indices
)
attention_backward = define(
    "attention_backward",
    [
        "Tensor output",
        "Tensor statistics",
        "Tensor output_grad",
        "Tensor? lse_grad",
        "bool with_bias_grad",
        *REQUIRED_FIELDS,
        "Tensor? residual=None",
    ],
    4,
    run_backward,
    _fake_backward,
)
