"""Keeps the module names that pickles of 0.1.0 hold, and lets `torch.load` open a mask."""

import sys

import torch

from fasterattn._adapters import activate, sdpa, textbook
from fasterattn._core import sparse_mask
from fasterattn._functional import attention

_MOVED = {
    "_activate": activate,
    "_attention": attention,
    "_sdpa": sdpa,
    "_sparse_mask": sparse_mask,
    "_textbook": textbook,
}


def keep_module_names() -> None:
    sys.modules.update({f"fasterattn.{name}": module for name, module in _MOVED.items()})
    # `torch.serialization.safe_globals` admits a class only under the name that a file gives it.
    sparse_mask.SparseMask.__module__ = "fasterattn._sparse_mask"
    # With its name, so that leaving a caller's own `safe_globals([SparseMask])` does not remove it.
    named = (sparse_mask.SparseMask, "fasterattn._sparse_mask.SparseMask")
    torch.serialization.add_safe_globals([named])
