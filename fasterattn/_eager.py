"""When a call may go straight to a kernel.

A trip through the dispatcher costs as much as a whole small attention call. Skipping it is right
only if nothing is tracing or transforming the call, and each tensor is just what its memory holds.
"""

from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from fasterattn._extension import extension


def is_unobserved() -> bool:
    return not (
        is_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def is_plain(arguments: tuple[object, ...]) -> bool:
    return is_unobserved() and extension.are_plain(arguments)
