"""Sends the whole process's calls of torch's own attention to fasterattn's kernels."""

import contextlib
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import attention as torch_attention

from fasterattn._adapters import multi_head, overrides, sdpa
from fasterattn._core import checks
from fasterattn._core.fx import leaf

_NAME = "fasterattn"


class _State(NamedTuple):
    is_active: bool = False
    top_k: int | None = None


_lock = threading.RLock()
_state = _State()
_usual_calls, _other_calls, _cache_tag = (contextlib.ExitStack() for _ in range(3))


def activate(*, top_k: int | None = None) -> contextlib.AbstractContextManager[None]:
    """Runs `torch.nn.functional.scaled_dot_product_attention` on fasterattn, process-wide.

    It takes effect at once, however the function was imported, and turns off the fused fast path
    of torch's Transformer modules, which would go round it.

    Args:
        top_k: Keep each query's k best keys, ties included; None keeps all. A change of it discards
            the process's compiled code, which holds the old value.

    Returns:
        A context manager, whose exit restores the state before this call.
    """
    top_k = None if top_k is None else checks.count("top_k", top_k, 1)
    with _lock:
        activation = _Activation(before=_state, within=_State(True, top_k))
        _change_to(activation.within)
    return activation


def deactivate() -> None:
    """Undoes `activate`, however often that was called. Does nothing if it was not."""
    _change_to(_State())


@dataclass(frozen=True)
class _Activation(contextlib.AbstractContextManager[None]):
    before: _State
    within: _State

    def __enter__(self) -> None:
        _change_to(self.within)  # the state may have changed since `activate`

    def __exit__(self, *exception: object) -> None:
        _change_to(self.before)


def _change_to(new: _State) -> None:
    """Overrides that both states need stay in place, as other threads may be running."""
    global _state
    with _lock:
        old = _state
        if new == old:
            return
        if new.top_k is not None and old.top_k is None:
            _other_calls.enter_context(overrides.of_other_calls(_kernel, _multi_head))
        if new.is_active and not old.is_active:
            _usual_calls.enter_context(overrides.of_usual_calls(_kernel))
        _state = new
        _cache_tag.close()
        if new.is_active:
            _cache_tag.enter_context(overrides.of_cache_tag(f"{_NAME}, top_k={new.top_k}"))
        if new.top_k is None:
            _other_calls.close()
        if old.is_active and not new.is_active:
            _usual_calls.close()
            if _IN_REGISTRY and torch_attention.current_flash_attention_impl() == _NAME:
                torch_attention.restore_flash_attention_impl()
        if new.top_k != old.top_k:
            torch.compiler.reset()  # no guard can see the change


def _kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    top_k = _state.top_k
    if top_k is not None and torch.compiler.is_exporting():
        raise ValueError(
            f"an export records torch's operator, and would lose activate(top_k={top_k}); export "
            "first and run the program while active, or call fasterattn's function with top_k"
        )
    switches = torch.backends.cuda  # they govern the CPU too
    fused = (
        switches.flash_sdp_enabled()
        or switches.mem_efficient_sdp_enabled()
        or switches.cudnn_sdp_enabled()
    )
    # `sdpa_kernel(SDPBackend.MATH)` asks for plain PyTorch.
    backend = None if fused else "reference"
    return sdpa.run(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, top_k, backend
    )


@leaf
def _multi_head(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    return multi_head.multi_head_attention_forward(*arguments, **options, top_k=_state.top_k)


def _refuse_scripting() -> NoReturn:
    raise TypeError(
        "torch.jit.script cannot compile attention under activate(top_k=...); use torch.compile "
        "or torch.jit.trace"
    )


vars(_multi_head)["__prepare_scriptable__"] = _refuse_scripting


class _Handle:
    """What torch's registry of attention implementations keeps while ours is active."""

    def __init__(self) -> None:
        activate()

    def remove(self) -> None:
        deactivate()


_IN_REGISTRY = hasattr(torch_attention, "restore_flash_attention_impl")
if _IN_REGISTRY:
    torch_attention.register_flash_attention_impl(_NAME, register_fn=_Handle)
