"""Numbers that come in a tensor, a NumPy array or a NumPy scalar."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_TO_LEARN = {"scale": ", or multiply the query by it and pass scale=1"}


def read(name: str, value: Any) -> Any:
    """The Python number in a holder of one element. Any other `value` comes back as it is."""
    if not is_holder(value) or math.prod(value.shape) != 1:
        return value
    if isinstance(value, Tensor):
        if _needs_derivative(value):
            raise TypeError(
                f"{name} must be a number, got a tensor that requires a gradient, and none is "
                f"computed for it: detach it{_TO_LEARN.get(name, '')}"
            )
        if value.is_meta:
            raise ValueError(f"{name} is a meta tensor, which holds no number")
    return value.item()


def shown(value: Any) -> str:
    """For an error."""
    return f"{value.dtype} of shape {list(value.shape)}" if is_holder(value) else repr(value)


def is_holder(value: Any) -> bool:
    return isinstance(value, Tensor) or type(value).__module__ == "numpy"


def _needs_derivative(tensor: Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    if torch.compiler.is_compiling():
        return False
    if forward_ad.unpack_dual(tensor).tangent is not None:
        return True
    # Each transform of torch.func has its own wrapper, which knows only of its own derivative.
    wrapped = torch.func.debug_unwrap(tensor, recurse=False)
    return wrapped is not tensor and _needs_derivative(wrapped)
