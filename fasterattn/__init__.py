"""Fused masked and exact top-k attention for PyTorch."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from fasterattn import _released, layers
from fasterattn import flash_attn as flash_attn  # not in __all__: it would hide FlashAttention's
from fasterattn import nn as nn  # not in __all__: a star import would hide torch.nn
from fasterattn._adapters.activate import activate, deactivate
from fasterattn._adapters.sdpa import scaled_dot_product_attention
from fasterattn._adapters.textbook import masked_self_attention, self_attention, sparse_attention
from fasterattn._convert import convert, revert
from fasterattn._core.quantised import dequantize, quantize
from fasterattn._core.sparse_mask import SparseMask
from fasterattn._functional.attention import (
    attention,
    attention_weights,
    top_k_indices,
    varlen_attention,
)

_released.keep_module_names()

__version__ = "0.2.0"

__all__ = [
    "SparseMask",
    "activate",
    "attention",
    "attention_weights",
    "convert",
    "deactivate",
    "dequantize",
    "layers",
    "masked_self_attention",
    "quantize",
    "revert",
    "scaled_dot_product_attention",
    "self_attention",
    "sparse_attention",
    "top_k_indices",
    "varlen_attention",
]

# Imported on first use: few programs need them, and some need optional or slow packages.
_LAZY_MODULES = ("distributed", "huggingface", "plot", "testing")

if TYPE_CHECKING:
    from fasterattn import distributed as distributed
    from fasterattn import huggingface as huggingface
    from fasterattn import plot as plot
    from fasterattn import testing as testing
else:

    def __getattr__(name: str) -> ModuleType:
        if name in _LAZY_MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
