"""The mask function that transformers calls once for each forward pass."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, eager_mask, sdpa_mask

from fasterattn.huggingface._architectures import has_own_attention, takes_fused_masks


def make_mask(*arguments: Any, config: Any = None, **options: Any) -> Tensor | None:
    """A truthful 4-D mask, or None, in the form that the model's own code can read.

    Plain padding comes as a view with stride 0 along the queries, and plain causality as None.
    """
    # A composite model may make the mask for its parts.
    parts = [getattr(config, name, None) for name in getattr(config, "sub_configs", ())]
    if all(takes_fused_masks(type(each)) for each in (config, *parts)):
        if options.get("mask_function") is bidirectional_mask_function and "q_length" in options:
            queries, options["q_length"] = options["q_length"], 1
            row = sdpa_mask(*arguments, config=config, **options)
            return None if row is None else row.expand(-1, -1, queries, -1)
        return sdpa_mask(*arguments, config=config, **options)
    if has_own_attention(type(config)) and not torch.compiler.is_compiling():
        warnings.warn(
            f"{config.model_type} models do not call transformers' attention interface, so this "
            "one runs its own attention, not fasterattn's",
            stacklevel=1,
        )
    return eager_mask(*arguments, config=config, **options)
