"""For PyTorch code: a hidden key has a weight of 0, which does not hide NaN or infinity."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fasterattn._core.eager import is_readable


def are_known_finite(*tensors: Tensor | None) -> bool:
    """False if finding out would break a trace or wait for a GPU."""
    return all(x is None or (is_readable(x) and math.isfinite(x.detach().sum())) for x in tensors)


def finite_part(tensor: Tensor) -> Tensor:
    return tensor.where(tensor.abs() < math.inf, 0)


def spoiled_rows(tensor: Tensor) -> Tensor:
    """Bool [..., rows, 1]: which hold NaN or infinity."""
    return ~(tensor.abs() < math.inf).all(-1, keepdim=True)


def weighted(
    weights: Tensor, value: Tensor, product: Callable[[Tensor, Tensor], Tensor] = torch.matmul
) -> Tensor:
    """`weights @ value`, in which a weight of 0 reads nothing. Any other gives its row NaN for a
    value that is not finite."""
    if are_known_finite(value):
        return product(weights, value)
    share = product(weights, spoiled_rows(value).to(value.dtype))
    return product(weights, finite_part(value)) + share * torch.where(share == 0, 0, math.nan).to(
        share
    )
