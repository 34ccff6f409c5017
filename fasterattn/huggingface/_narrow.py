"""Keys or values on their way from a narrow cache to attention, through code that we cannot see."""

from typing import Any

import torch
from torch import Tensor

from fasterattn._core import quantised
from fasterattn._core.problem import features_of
from fasterattn._core.torch_internals import map_tensors, without_torch_function, wrapper_tensor


class Narrow(Tensor):
    """Stands for the widened rows. Any operator widens them; our attention reads them as stored."""

    stored: Tensor
    wide: Tensor | None  # once made, as it may then be changed in place

    __torch_function__ = without_torch_function

    @staticmethod
    def __new__(cls: type, stored: Tensor, dtype: torch.dtype) -> "Narrow":
        shape = *stored.shape[:-1], features_of(stored)
        self = wrapper_tensor(cls, shape, dtype=dtype, device=stored.device)
        self.stored, self.wide = stored, None
        return self

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = map_tensors(Narrow, Narrow.widened, (arguments, keywords or {}))
        return operator(*arguments, **keywords)

    def widened(self) -> Tensor:
        if self.wide is None:
            self.wide = quantised.widened(self.stored, self.dtype).contiguous()
        return self.wide


def for_the_model(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """`stored` as a tensor of the model's `dtype`."""
    if stored.dtype is dtype:
        return stored
    if stored.requires_grad or torch.compiler.is_compiling():
        return quantised.widened(stored, dtype)
    return Narrow(stored, dtype)


def for_the_kernels(operand: Tensor, query: Tensor) -> Tensor:
    if type(operand) is not Narrow:
        return operand
    is_readable = operand.wide is None and quantised.widens_to(operand.stored.dtype, query.dtype)
    return operand.stored if is_readable else operand.widened()
