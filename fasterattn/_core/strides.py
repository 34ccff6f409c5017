"""Tensors whose memory is smaller than their shape."""

from torch import Tensor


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
