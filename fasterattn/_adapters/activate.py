"""Sends calls of torch's own attention to fasterattn's kernels, until a block ends or for good."""

import contextlib
import threading

import torch
from torch.nn import attention as torch_attention

from fasterattn._adapters import redirection
from fasterattn._adapters.redirection import Choice
from fasterattn._core import torch_internals
from fasterattn._core.settings import EXACT, Precision, Settings

_NAME = "fasterattn"

_lock = threading.RLock()
_of_process: list[Choice] = []  # all exact
_undo = contextlib.ExitStack()


def activate(
    *, top_k: int | None = None, precision: Precision = "highest"
) -> contextlib.AbstractContextManager[None]:
    """Runs `torch.nn.functional.scaled_dot_product_attention` on fasterattn.

    It takes effect at once, however the function was imported, and turns off the fused fast path
    of torch's Transformer modules, which would go round it. With no argument it changes no result,
    and holds for the whole process. With one it holds for the calling thread, as autocast does.

    Args:
        top_k: Keep each query's k best keys, ties included; None keeps all.
        precision: `"high"` or `"low"` lets inference round, as in `fasterattn.attention`.

    Returns:
        A context manager, whose exit restores the state before this call.
    """
    return _Activation(Settings(top_k, precision).checked())


def deactivate() -> None:
    """Undoes `activate` for the process and for this thread, however often that was called."""
    redirection.give_thread([])
    _give_process([])


class _Activation(contextlib.AbstractContextManager[None]):
    """Its choice replaces any that no `with` block holds. Blocks may end in any order."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._start()

    def __enter__(self) -> None:
        is_in_force = self._choice in (redirection.of_thread() or _of_process)[-1:]
        if self._choice.is_block or not is_in_force:
            self._start()
        self._choice.is_block = True
        self._open = [*getattr(self, "_open", ()), (self._choice, self._thread, self._before)]

    def __exit__(self, *exception: object) -> None:
        choice, thread, (of_thread, of_process) = self._open.pop()
        choice.end()
        if thread is threading.current_thread():
            redirection.give_thread(_restored(of_thread, redirection.of_thread()))
        if self._settings == EXACT:
            with _lock:
                _give_process(_restored(of_process, _of_process))

    def _start(self) -> None:
        self._choice, self._thread = Choice(self._settings), threading.current_thread()
        with _lock:
            self._before = redirection.of_thread(), _of_process
            blocks = _blocks(self._before[0])
            # An exact choice needs no mode, unless it must hide another.
            needs_mode = blocks or self._settings != EXACT
            redirection.give_thread([*blocks, self._choice] if needs_mode else [])
            if self._settings == EXACT:
                _give_process([*_blocks(_of_process), self._choice])


def _blocks(choices: list[Choice]) -> list[Choice]:
    return [choice for choice in choices if choice.is_block and not choice.has_ended]


def _restored(before: list[Choice], now: list[Choice]) -> list[Choice]:
    """What a block found and what has not ended since, then any later block that is still open."""
    later = [choice for choice in _blocks(now) if choice not in before]
    return [choice for choice in before if not choice.has_ended] + later


def _give_process(choices: list[Choice]) -> None:
    global _of_process
    with _lock:
        was_on, _of_process = bool(_of_process), choices
        if choices and not was_on:
            switch, config = torch.backends.mha, torch.compiler.config
            _undo.callback(switch.set_fastpath_enabled, switch.get_fastpath_enabled())
            switch.set_fastpath_enabled(False)
            # The compiler's disk cache cannot see the override, and would mix up the two states.
            tag = config.cache_key_tag + _NAME
            _undo.enter_context(torch_internals.in_all_threads(config, "cache_key_tag", tag))
            _undo.callback(redirection.is_on_for_process.clear)
            redirection.is_on_for_process.set()
        elif was_on and not choices:
            _undo.close()
            if _IN_REGISTRY and torch_attention.current_flash_attention_impl() == _NAME:
                torch_attention.restore_flash_attention_impl()
        torch_internals.forget_dispatch(redirection.overrides.SDPA)


class _Handle:
    """What torch's registry of attention implementations keeps while ours is active."""

    def __init__(self) -> None:
        activate()

    def remove(self) -> None:
        deactivate()


_IN_REGISTRY = hasattr(torch_attention, "restore_flash_attention_impl")
if _IN_REGISTRY:
    torch_attention.register_flash_attention_impl(_NAME, register_fn=_Handle)
