"""Tensors whose memory is smaller than their shape."""

import torch
from torch import Tensor

from fasterattn._core.torch_internals import may_be_false


def unexpanded(tensor: Tensor) -> Tensor:
    """`tensor` with each expanded axis back at size 1, so that arithmetic on it stays small."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def span_of(tensor: Tensor) -> int:
    """How many elements of memory lie from its first to its last, both included."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def nesting(tensor: Tensor) -> list[int]:
    """Its first three axes, outermost first. An expanded one says nothing, and goes outermost."""
    strides = tensor.stride()
    if type(tensor) is Tensor and not torch.compiler.is_compiling():
        return sorted(range(3), key=lambda axis: (strides[axis] != 0, -strides[axis]))
    order: list[int] = []  # the compiler cannot trace a sort of symbolic strides
    for axis in range(3):
        order.insert(len([a for a in order if _stays_outside(strides[a], strides[axis])]), axis)
    return order


def _stays_outside(earlier: int, later: int) -> bool:
    if not may_be_false(earlier == 0) or not may_be_false(later == 0):
        return not may_be_false(earlier == 0)
    if may_be_false(earlier < later) and may_be_false(earlier >= later):
        # One holds a length from a tensor's values, and is the larger unless that is 0 or 1.
        return may_be_false(earlier > 0) or not may_be_false(later > 0)
    return earlier >= later
