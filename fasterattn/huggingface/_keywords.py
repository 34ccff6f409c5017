"""The keywords that reach a layer's attention and that it has no use for.

Models pass on whatever their batch held, so being unknown is no reason to refuse one.
"""

from typing import Any

import torch
from torch import Tensor

from fasterattn.huggingface._architectures import eager_attention_reads, only_passes_on
from fasterattn.huggingface._calls import MODEL_MASK

# Layers name these themselves, and no attention function needs them for a plain call.
HARMLESS = frozenset(
    {
        MODEL_MASK,
        "cache_position",
        "encoder_attention_mask",
        "encoder_hidden_states",
        "labels",
        "num_items_in_batch",
        "output_hidden_states",
        "position_embeddings",
        "position_ids",
        "use_cache",
    }
)
# Other kernels, or earlier releases of transformers, let these change attention.
_FOR_OTHER_KERNELS = frozenset(
    {
        "alibi_slopes",
        "attention_bias",
        "attn_bias",
        "attn_mask",
        "block_mask",
        "block_table",
        "cross_attn_head_mask",
        "decoder_head_mask",
        "head_mask",
        "key_padding_mask",
        "layer_head_mask",
        "mask_mod",
        "score_mod",
        "window_size",
    }
)


def check_unused(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    for name, argument in keywords.items():
        if argument is not None and name not in HARMLESS and _matters(type(module), name, argument):
            raise refusal(module, name)


def refusal(module: torch.nn.Module, name: str) -> ValueError:
    return ValueError(
        f"{type(module).__name__} passed {name} to its attention, and fasterattn cannot apply it; "
        'leave it out of the call, or load this model with attn_implementation="eager"'
    )


def _matters(layer_class: type, name: str, argument: Any) -> bool:
    if name in _FOR_OTHER_KERNELS or eager_attention_reads(layer_class, name):
        return True
    if only_passes_on(layer_class, name):
        return False
    if isinstance(argument, Tensor):
        return argument.is_floating_point() or argument.dtype is torch.bool or "mask" in name
    return name.endswith("_mod")
