"""When Python may read a tensor's memory, or hand it straight to a kernel.

A trip through the dispatcher costs as much as a whole small attention call. Skipping it is right
only if nothing is tracing or transforming the call, and each tensor is just what its memory holds.
"""

from torch import Tensor

from fasterattn._core.extension import extension
from fasterattn._core.torch_internals import is_unobserved


def is_plain(arguments: tuple[object, ...]) -> bool:
    return is_unobserved() and extension.are_plain(arguments)


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may branch on its values without breaking a trace or waiting for a GPU."""
    return tensor.is_cpu and is_plain((tensor,))
