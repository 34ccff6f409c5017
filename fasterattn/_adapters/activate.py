"""Sends the whole process's calls of torch's own attention to fasterattn's kernels."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import attention as torch_attention

from fasterattn._adapters import sdpa
from fasterattn._core.torch_internals import overriding

_NAME = "fasterattn"
# The autograd keys come first in an ordinary call; inference mode skips them. Under torch.func the
# call must be caught sooner, as an autograd.Function cannot run once a transform has taken it.
_DISPATCH_KEYS = ("AutogradCPU", "CPU", "AutogradCUDA", "CUDA", "FuncTorchDynamicLayerFrontMode")

_lock = threading.RLock()
_undo = contextlib.ExitStack()
_active = False


def activate() -> None:
    """Runs `torch.nn.functional.scaled_dot_product_attention` on fasterattn, process-wide.

    It covers CPU and CUDA tensors, however the function was imported, and turns off the fused
    fast path of torch's Transformer modules, which would go round it. Attention stays dense.
    """
    global _active
    with _lock:
        if not _active:
            _undo.enter_context(_overridden())
            _active = True


def deactivate() -> None:
    """Undoes `activate`, however often that was called. Does nothing if it was not."""
    global _active
    with _lock:
        if _active:
            _active = False
            _undo.close()
            if _IN_REGISTRY and torch_attention.current_flash_attention_impl() == _NAME:
                torch_attention.restore_flash_attention_impl()


@contextlib.contextmanager
def _overridden() -> Iterator[None]:
    fast_path = torch.backends.mha.get_fastpath_enabled()
    cache_tag = torch.compiler.config.cache_key_tag
    with contextlib.ExitStack() as undo:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            operator = torch.ops.aten.scaled_dot_product_attention.default
            undo.enter_context(overriding(operator, _kernel, _DISPATCH_KEYS))
        undo.callback(torch.backends.mha.set_fastpath_enabled, fast_path)
        undo.callback(setattr, torch.compiler.config, "cache_key_tag", cache_tag)
        torch.backends.mha.set_fastpath_enabled(False)
        # The compiler's disk cache cannot see the override, and would mix up the two states.
        torch.compiler.config.cache_key_tag = cache_tag + _NAME
        yield


def _kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    switches = torch.backends.cuda  # they govern the CPU too
    fused = (
        switches.flash_sdp_enabled()
        or switches.mem_efficient_sdp_enabled()
        or switches.cudnn_sdp_enabled()
    )
    # `sdpa_kernel(SDPBackend.MATH)` is how callers ask for second derivatives.
    backend = None if fused else "reference"
    return sdpa.run(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, None, backend
    )


class _Handle:
    """What torch's registry of attention implementations keeps while ours is active."""

    def __init__(self) -> None:
        activate()

    def remove(self) -> None:
        deactivate()


_IN_REGISTRY = hasattr(torch_attention, "restore_flash_attention_impl")
if _IN_REGISTRY:
    torch_attention.register_flash_attention_impl(_NAME, register_fn=_Handle)
