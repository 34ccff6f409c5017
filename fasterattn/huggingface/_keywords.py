"""The keywords that reach a layer's attention and that it has no use for.

Models pass on whatever their batch held. What the attention of transformers' own layers reads is
known, and a test compares it with their source. Any other layer's may read anything.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.utils import TransformersKwargs

from fasterattn.huggingface._architectures import author_of_forward, is_transformers
from fasterattn.huggingface._calls import Call

# Models name these themselves, and no attention function needs them for a plain call.
HARMLESS = frozenset(
    {
        *TransformersKwargs.__annotations__,
        "cache_position",
        "deterministic",
        "encoder_attention_mask",
        "encoder_hidden_states",
        "labels",
        "position_embeddings",
        "return_dict",
        "shift_labels",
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


def check_unused(module: torch.nn.Module, keywords: dict[str, Any], call: Call | None) -> None:
    for name, argument in keywords.items():
        if argument is None or name in HARMLESS:
            continue
        if name in _FOR_OTHER_KERNELS or not _is_known(type(module)):
            raise refusal(module, name)
        # A later release of transformers may give its attention a new one.
        is_own = call is not None and name not in call.keywords
        if is_own and isinstance(argument, Tensor) and _could_score(name, argument):
            raise refusal(module, name)


def refusal(module: torch.nn.Module, name: str) -> ValueError:
    return ValueError(
        f"{type(module).__name__} passed {name} to its attention, and fasterattn cannot apply it; "
        'leave it out of the call, or load this model with attn_implementation="eager"'
    )


@torch.compiler.assume_constant_result
def _is_known(layer_class: type) -> bool:
    return is_transformers(author_of_forward(layer_class))


def _could_score(name: str, argument: Tensor) -> bool:
    return argument.is_floating_point() or argument.dtype is torch.bool or "mask" in name
