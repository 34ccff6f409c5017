"""Numbers that come in a tensor, a NumPy array or a NumPy scalar."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fasterattn._core.torch_internals import is_exporting_to_onnx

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
        if torch.jit.is_tracing() and not is_exporting_to_onnx():
            torch.ops.fasterattn.require_as_traced(value, float(value), name)
    return value.item()


def stays_a_tensor(value: Any) -> bool:
    """The TorchScript exporter gives lengths as tensors, and its graph can follow those."""
    return isinstance(value, Tensor) and torch.jit.is_tracing() and is_exporting_to_onnx()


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


def _require_as_traced(value: Tensor, traced: float, name: str) -> None:
    if float(value) != traced:
        raise ValueError(
            f"{name} is {value.item()}, but torch.jit.trace fixed it at {traced:g} in a call of "
            "fasterattn; trace again for these sizes, or use torch.export or torch.compile"
        )


# A trace keeps an operator that has no result only if it may have any effect.
_library = torch.library.Library("fasterattn", "FRAGMENT")
_library.define("require_as_traced(Tensor value, float traced, str name) -> ()", "CONSERVATIVE")
_library.impl("require_as_traced", _require_as_traced, "CompositeExplicitAutograd")
