"""Kernels of ours for torch's own operators, registered for as long as anything holds them."""

import threading
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fasterattn._core import torch_internals

SDPA = torch.ops.aten.scaled_dot_product_attention.default
# The autograd keys come first in an ordinary call; inference mode skips them. Under torch.func the
# call must be caught sooner, as an autograd.Function cannot run once a transform has taken it.
_USUAL_KEYS = ("AutogradCPU", "CPU", "AutogradCUDA", "CUDA", "FuncTorchDynamicLayerFrontMode")
_OTHER_BACKENDS = ("MPS", "XPU", "HPU", "XLA", "PrivateUse1")
_NESTED_KEYS = ("NestedTensorCPU", "NestedTensorCUDA")
_OTHER_KEYS = (
    *_OTHER_BACKENDS,
    *_NESTED_KEYS,
    *(f"Autograd{backend}" for backend in (*_OTHER_BACKENDS, "NestedTensor")),
)

_lock = threading.Lock()
_held = weakref.WeakValueDictionary[Callable[..., None], torch.library.Library]()


def of_usual_calls(kernel: Callable[..., Any]) -> object:
    """SDPA on plain CPU and CUDA tensors."""
    return _shared(_register_usual, kernel)


def of_other_calls(kernel: Callable[..., Any], before_fast_path: Callable[[], None]) -> object:
    """SDPA on any other tensors, and the fused operators that would go round it."""
    return _shared(_register_others, kernel, before_fast_path)


def _shared(register: Callable[..., None], *arguments: Any) -> object:
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        if (library := _held.get(register)) is None:
            library = _held[register] = torch.library.Library("aten", "IMPL")
            register(library, *arguments)
            torch_internals.forget_dispatch(SDPA)
            weakref.finalize(library, torch_internals.forget_dispatch, SDPA)
        return library


def _register_usual(library: Any, kernel: Callable[..., Any]) -> None:
    for key in _USUAL_KEYS:
        library.impl(SDPA, kernel, key)


def _register_others(library: Any, kernel: Callable[..., Any], check: Callable[[], None]) -> None:
    def checked(torchs: Any, keys: Any, *arguments: Any) -> Any:
        check()
        return torchs.call_boxed(keys, *arguments)

    for key in _OTHER_KEYS:
        library.impl(SDPA, kernel, key)
    for name in torch_internals.FAST_PATH_OPERATORS:
        operator = getattr(torch.ops.aten, name).default
        for key in ("CPU", "CUDA", *_NESTED_KEYS):
            if torch_internals.has_kernel(operator.name(), key):
                torchs = torch.library.get_kernel(operator, key)
                library.impl(operator, partial(checked, torchs), key, with_keyset=True)
