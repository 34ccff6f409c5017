"""Fused masked and exact top-k attention for PyTorch."""

from fasterattn._attention import attention, attention_weights, varlen_attention
from fasterattn._sparse_mask import SparseMask

__version__ = "0.1.0"

__all__ = ["SparseMask", "attention", "attention_weights", "varlen_attention"]
