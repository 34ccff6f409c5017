"""Where a call of torch's own attention goes: by this thread's choice, or else the process's.

A thread's choice is a function mode. The compiler guards on those, so compiled code follows it.
"""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fasterattn._adapters import overrides, sdpa
from fasterattn._adapters.multi_head import multi_head_attention_forward
from fasterattn._core import recomputation, torch_internals
from fasterattn._core.settings import EXACT, Settings

_SDPA = (functional.scaled_dot_product_attention, overrides.SDPA, overrides.SDPA.overloadpacket)
_MULTI_HEAD = functional.multi_head_attention_forward
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_redispatch = getattr(torch.overrides, "redispatch_function", None)

is_on_for_process = threading.Event()


class Choice(TorchFunctionMode):
    """One call of `activate`."""

    def __init__(self, settings: Settings, is_block: bool = False) -> None:
        super().__init__()
        self.settings, self.is_block, self.has_ended = settings, is_block, False
        self._held = [overrides.of_usual_calls(_kernel)]
        if settings != EXACT:  # TorchScript is seen by no mode
            self._held.append(overrides.of_other_calls(_kernel, _refuse_fast_path))
        self._outer_regions = recomputation.enclosing_regions()  # these will make the choice again
        is_in_backward = torch_internals.running_node() is not None
        self._first_node = 0 if is_in_backward else torch_internals.next_node_number()

    def end(self) -> None:
        """It does nothing from now on, even if another thread has it."""
        self.has_ended, self._held = True, []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _SDPA and self.takes_call():
            return _attend(self.settings, *args, **kwargs)
        if function is _MULTI_HEAD and self.takes_call():
            return multi_head_attention_forward(*args, **kwargs | self.settings._asdict())
        if not torch.compiler.is_compiling():
            # A reentrant checkpoint starts so. Compiled code within it makes no call that we see.
            if function is torch_internals.set_grad_enabled:
                self.takes_call()
            if function in _BACKWARD and _redispatch is not None:  # a hook may run a model there
                with _Within(self):
                    return _redispatch(function, types, args, kwargs)
        return function(*args, **kwargs)

    def takes_call(self) -> bool:
        """If so, it will also take the call when a checkpoint repeats that."""
        if self.has_ended or torch.compiler.is_compiling():
            return not self.has_ended
        node = torch_internals.running_node()
        if node is not None and torch_internals.number_of(node) < self._first_node:
            return False  # it repeats a forward pass from before this choice
        for region in recomputation.enclosing_regions():
            if region not in self._outer_regions:
                region.context = lambda: _Within(Choice(self.settings, is_block=True))
        return True


class _Within(contextlib.AbstractContextManager[None]):
    """As `with choice`, but in the place where `give_thread` keeps the choices."""

    def __init__(self, choice: Choice) -> None:
        self._choice = choice

    def __enter__(self) -> None:
        give_thread([*of_thread(), self._choice])

    def __exit__(self, *exception: object) -> None:
        give_thread([each for each in of_thread() if each is not self._choice])


def of_thread() -> list[Choice]:
    """The last one counts."""
    return [mode for mode in torch_internals.function_modes() if isinstance(mode, Choice)]


def give_thread(choices: Sequence[Choice]) -> None:
    torch_internals.replace_function_modes(Choice, choices)


@torch_internals.run_while_tracing
def _may_fuse() -> bool:
    switches = torch.backends.cuda  # they govern the CPU too
    return (
        switches.flash_sdp_enabled()
        or switches.mem_efficient_sdp_enabled()
        or switches.cudnn_sdp_enabled()
    )


def _attend(settings: Settings, *arguments: Any, **keywords: Any) -> Tensor:
    if _may_fuse():
        return sdpa.scaled_dot_product_attention(*arguments, **keywords | settings._asdict())
    # `sdpa_kernel(SDPBackend.MATH)` asks for plain PyTorch.
    return sdpa.run(*arguments, **keywords, settings=settings, backend="reference")


def _unseen_settings() -> Settings:
    """Those of a call that no mode saw. A mode is off the stack during a call that it passes on."""
    if not torch.compiler.is_compiling():  # whose own calls stand for attention written by hand
        for choice in reversed(of_thread()):
            if choice.takes_call():
                return choice.settings
    return EXACT


def _kernel(query: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    settings = _unseen_settings()
    is_usual = (query.is_cpu or query.is_cuda) and not query.is_nested
    if settings != EXACT or (is_usual and is_on_for_process.is_set()):
        return _attend(settings, query, *arguments, **keywords)
    return overrides.SDPA.decompose(query, *arguments, **keywords)


def _refuse_fast_path() -> None:
    if _unseen_settings().top_k is not None:
        raise ValueError(
            "torch's MultiheadAttention does not call scaled_dot_product_attention on its fused "
            "fast path, so it would ignore the top_k of fasterattn.activate; run it unscripted"
        )
