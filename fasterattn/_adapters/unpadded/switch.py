"""Turns a module's unpadding on and off."""

from torch.nn import Module

from fasterattn._adapters import stand_in

_UNPADS = "_fasterattn_unpads"


def turn_on(module: Module, within: stand_in.Within | None = None) -> None:
    """Without `within`, the module has a stand-in of its own that will ask `is_on`."""
    vars(module)[_UNPADS] = within
    if within is not None:
        stand_in.attach(module, "forward", within)


def turn_off(module: Module) -> None:
    if vars(module).pop(_UNPADS, None) is not None:
        stand_in.detach(module)


def is_on(module: Module) -> bool:
    return _UNPADS in module.__dict__
