"""Sees whether code that we cannot vouch for leads to our attention, and raises if it does not.

Nothing is ever reset once attention was reached, so threads may share a model. Under the compiler
the marks are made while it traces, and leave nothing in the graph.
"""

import weakref
from typing import Any

from torch.nn import Module

from fasterattn._core.torch_internals import remove_hooks, run_while_tracing

_WATCHED = "_fasterattn_watched"
_reached, _weights_read = weakref.WeakSet[Module](), weakref.WeakSet[Module]()


def watch(module: Module) -> None:
    """Each call of `module` must reach `attends`."""
    _start(module)
    remove_hooks(module, _require_reached)
    module.register_forward_hook(_require_reached)


def watch_parent(parent: Module, child: Module) -> None:
    """A call of `parent` may leave the child out, but may not use its weights without it."""
    _start(child)
    remove_hooks(parent, _forget_reads, _require_no_way_round)
    parent.register_forward_pre_hook(_forget_reads)
    parent.register_forward_hook(_require_no_way_round)


def stop(module: Module) -> None:
    vars(module).pop(_WATCHED, None)
    remove_hooks(module, _require_reached, _forget_reads, _require_no_way_round)


def attends(module: Any) -> None:
    if _WATCHED in module.__dict__:
        _mark_reached(module)


def reads_weights(module: Module) -> None:
    if _WATCHED in module.__dict__:
        _mark_read(module)


def _start(module: Module) -> None:
    vars(module)[_WATCHED] = True
    _reached.discard(module)


@run_while_tracing
def _mark_reached(module: Module) -> None:
    _reached.add(module)


@run_while_tracing
def _mark_read(module: Module) -> None:
    _weights_read.add(module)


@run_while_tracing
def _unmark_children(parent: Module) -> None:
    _weights_read.difference_update(parent.children())


@run_while_tracing
def _is_reached(module: Module) -> bool:
    return module in _reached


@run_while_tracing
def _went_round(parent: Module) -> bool:
    return any(child in _weights_read and child not in _reached for child in parent.children())


def _forget_reads(parent: Module, _: object) -> None:
    _unmark_children(parent)


def _require_reached(module: Module, *_: object) -> None:
    if not _is_reached(module):
        raise ValueError(
            f"{type(module).__name__} has a forward that does not call fasterattn's attention "
            "(call the module's own forward; or revert the model, and use fasterattn.activate() if "
            "that code calls scaled_dot_product_attention)"
        )


def _require_no_way_round(parent: Module, *_: object) -> None:
    if _went_round(parent):
        raise ValueError(
            f"{type(parent).__name__} goes round its MultiheadAttention (call the module itself; "
            "or revert the model, and use fasterattn.activate() if it calls torch's attention)"
        )
