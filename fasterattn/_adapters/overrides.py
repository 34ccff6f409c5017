"""The changes to torch that send its attention to another function. Each holds while entered."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor

from fasterattn._core import torch_internals

_SDPA = "scaled_dot_product_attention"
# The autograd keys come first in an ordinary call; inference mode skips them. Under torch.func the
# call must be caught sooner, as an autograd.Function cannot run once a transform has taken it.
_USUAL_KEYS = ("AutogradCPU", "CPU", "AutogradCUDA", "CUDA", "FuncTorchDynamicLayerFrontMode")
_OTHER_BACKENDS = ("MPS", "XPU", "HPU", "XLA", "PrivateUse1")
_NESTED_KEYS = ("NestedTensorCPU", "NestedTensorCUDA")
_OTHER_KEYS = (
    *_OTHER_BACKENDS,
    *_NESTED_KEYS,
    *(f"Autograd{backend}" for backend in (*_OTHER_BACKENDS, "NestedTensor")),
    "PythonTLSSnapshot",  # before a tensor subclass or a dispatch mode takes the call apart
    "Tracer",  # or `torch.jit.trace` would record torch's operator
)


@contextlib.contextmanager
def of_usual_calls(kernel: Callable[..., Tensor]) -> Iterator[None]:
    """Enough for dense attention, whose results are the same if a call stays with torch."""
    with contextlib.ExitStack() as undo:
        _override(undo, _SDPA, kernel, _USUAL_KEYS)
        switch = torch.backends.mha
        undo.callback(switch.set_fastpath_enabled, switch.get_fastpath_enabled())
        switch.set_fastpath_enabled(False)
        yield


@contextlib.contextmanager
def of_other_calls(kernel: Callable[..., Tensor], multi_head: Callable[..., Any]) -> Iterator[None]:
    """For top-k: every other way to torch's attention leads to one of these two, or raises."""
    replacements: dict[str, Any] = dict.fromkeys(torch_internals.SDPA_HANDLERS, kernel)
    # With `need_weights`, torch's own does not call SDPA.
    replacements["torch.nn.functional.multi_head_attention_forward"] = multi_head
    with contextlib.ExitStack() as undo:
        _override(undo, _SDPA, kernel, _OTHER_KEYS)
        for name in torch_internals.FAST_PATH_OPERATORS:
            _override(undo, name, _refuse_fast_path, ("CPU", "CUDA", *_NESTED_KEYS))
        for name, replacement in replacements.items():
            undo.enter_context(mock.patch(name, replacement))
        # It would turn attention that is written out by hand into SDPA, and so give it top-k.
        undo.enter_context(torch_internals.without_pattern_matching())
        yield


def of_cache_tag(suffix: str) -> contextlib.AbstractContextManager[None]:
    """The compiler's disk cache cannot see an override, and would mix up the states."""
    config = torch.compiler.config
    return torch_internals.in_all_threads(config, "cache_key_tag", config.cache_key_tag + suffix)


def _override(
    undo: contextlib.ExitStack, name: str, kernel: Callable[..., Any], keys: tuple[str, ...]
) -> None:
    operator = getattr(torch.ops.aten, name).default
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        undo.enter_context(torch_internals.overriding(operator, kernel, keys))


def _refuse_fast_path(*arguments: Any) -> NoReturn:
    raise ValueError(
        f"torch's MultiheadAttention does not call {_SDPA} on its fused fast path, so it would "
        "ignore the top_k of fasterattn.activate; run it unscripted, with that path off"
    )
