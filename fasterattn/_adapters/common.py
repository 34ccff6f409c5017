"""What the adapters above `attention` share: reading masks and returning weights."""

from typing import Any

import torch
from torch import Tensor

from fasterattn._core import checks, hidden, quantised
from fasterattn._core.eager import is_readable
from fasterattn._core.settings import HIGHEST, checked_precision
from fasterattn._core.torch_internals import assert_on_device
from fasterattn._functional.attention import attention, attention_weights
from fasterattn._functional.normalise import autocast


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    need_weights: bool,
    dropout_p: float = 0.0,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output and, if they are needed, the very weights that made it, after dropout."""
    if not need_weights:
        return attention(query, key, value, dropout_p=dropout_p, **options), None
    checked_precision(options.pop("precision", HIGHEST))  # weights are always exact
    weights = attention_weights(query, key, **options)
    if isinstance(value, Tensor) and quantised.widens_to(value.dtype, weights.dtype):
        value = quantised.widened(value, weights.dtype)
    _check_value(value, weights)
    if dropout_p != 0.0:
        weights = torch.dropout(weights, checks.probability("dropout_p", dropout_p), True)
    return hidden.weighted(weights, value, _by_group), weights


def _by_group(weights: Tensor, value: Tensor) -> Tensor:
    heads, value_heads = head_count(weights), head_count(value)
    if heads in (1, value_heads) or value_heads == 1:
        return weights @ value
    # The rows of a group's heads stack into one matrix, so that no value is copied.
    rows = heads // value_heads * weights.shape[-2]
    output = weights.reshape(*weights.shape[:-3], value_heads, rows, weights.shape[-1]) @ value
    return output.reshape(*output.shape[:-3], *weights.shape[-3:-1], value.shape[-1])


def head_count(operand: Tensor) -> int:
    return operand.shape[-3] if operand.dim() > 2 else 1


def check_ungrouped(query: Tensor, key: Tensor, value: Tensor, advice: str) -> None:
    """For callers to whom heads are one more batch axis: `attention` would group them."""
    common = 1
    for name, operand in (("query", query), ("key", key), ("value", value)):
        checks.check_tensor(name, operand)
        heads = head_count(operand)
        if heads != 1 and common != 1 and heads != common:
            raise ValueError(
                f"{name} has shape {list(operand.shape)}, expected {common} heads or 1 in "
                f"dimension -3; {advice}"
            )
        common = common if heads == 1 else heads


def require(condition: Tensor, message: str) -> None:
    """Raises unless all of `condition` holds: at once, or when a graph or a GPU gets there."""
    if not torch.compiler.is_compiling():
        # vmap has no rule for the assertion, so all its samples are checked together.
        condition = torch.func.debug_unwrap(condition)
    condition = condition.all()
    if is_readable(condition):
        if not condition:
            raise ValueError(message)
    else:
        assert_on_device(condition, message)


def _check_value(value: Tensor, weights: Tensor) -> None:
    checks.check_tensor("value", value, weights.device)
    if value.dtype is not weights.dtype and autocast(value).dtype is not weights.dtype:
        raise TypeError(f"value is {value.dtype}, expected the query's dtype, {weights.dtype}")
    if value.dim() < 2 or value.shape[-2] != weights.shape[-1]:
        raise ValueError(
            f"value has shape {list(value.shape)}, expected [..., {weights.shape[-1]}, features]: "
            "one row for each key"
        )
    for given, wanted in zip(value.shape[-4::-1], weights.shape[-4::-1], strict=False):
        if given != wanted and given != 1 and wanted != 1:
            raise ValueError(
                f"value has shape {list(value.shape)}, whose leading dimensions do not broadcast "
                f"with those of the weights, {list(weights.shape)}"
            )
