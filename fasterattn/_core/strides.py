"""Tensors whose memory is smaller than their shape."""

from torch import Tensor


def unexpanded(tensor: Tensor) -> Tensor:
    """`tensor` with each expanded axis back at size 1, so that arithmetic on it stays small."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor
