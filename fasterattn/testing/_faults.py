"""Says in a line what is wrong with a result. Each function gives None if nothing is."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fasterattn.testing._expected import Expected


def form_fault(
    name: str, result: object, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> str | None:
    """The allowance follows a result's dtype, so this comes before any look at its values."""
    if not isinstance(result, Tensor):
        return f"{name} is {type(result).__name__}, expected a tensor"
    if result.is_nested or result.layout is not torch.strided:
        return f"{name} is nested or sparse, expected an ordinary strided tensor"
    if result.shape != tuple(shape):
        return f"{name} has shape {list(result.shape)}, expected {list(shape)}"
    if result.dtype is not dtype:
        return f"{name} is {result.dtype}, expected {dtype}"
    if result.device != device:
        return f"{name} is on {result.device}, expected {device}"
    return None


def value_fault(name: str, result: Tensor, expected: Expected) -> str | None:
    """The error and its allowance, the worst element, and how many others are wrong."""
    if (found := expected.judge(name, result)).passes:
        return None
    result, exact = result.detach().double(), expected.nearest(result)[1]
    agree = (result == exact) | (result.isnan() & exact.isnan())
    errors = (result - exact).abs().nan_to_num(math.inf, math.inf).masked_fill(agree, 0)
    worst = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape))
    return (
        f"{found.name} is off by {found.error:.2e}; {found.allowed:.2e} is allowed. "
        f"The worst element, {list(worst)}, is {float(result[worst]):.9g} and should be "
        f"{float(exact[worst]):.9g}; {int((errors > found.allowed).sum())} of {errors.numel()} "
        "are beyond the allowance"
    )
