"""What each architecture may be given, by the table that the architecture sweep writes.

One that the table does not list gets what is right for any model: the masks that eager attention
gets, and no packed batch.
"""

import json
import sys
from importlib import resources
from typing import Any

import torch
from transformers import PreTrainedModel

FUSED_MASKS = "fused masks"  # bool, or left out where the layer's `is_causal` says it all
# Its SDPA and its eager attention give other results, so fused masks serve only in place of SDPA.
TWO_RESULTS = "two results"
PACKING = "packing"  # each sequence of a packed batch gets what it would get alone
POSITIONS_AFTER_PADDING = "positions after padding"  # they start at `pad_token_id + 1`
WEIGHTS_BEFORE_SINKS = "weights before sinks"  # it reports them before the sinks take a share

_STORED = json.loads((resources.files(__package__) / "architectures.json").read_text("utf-8"))
TABLE = {trait: set(names) for trait, names in _STORED["traits"].items()}  # of config classes
_MPNET = "transformers.models.mpnet.modeling_mpnet"  # see `_mpnet`
_declining: set[type] = set()


@torch.compiler.assume_constant_result
def has(config_class: type, trait: str) -> bool:
    if trait == FUSED_MASKS and config_class in _declining:
        return False
    return is_transformers(config_class) and config_class.__name__ in TABLE[trait]


def heed(model: PreTrainedModel) -> None:
    """What a model declares outranks the table, which is of one release of transformers."""
    if not declares_fused_masks(model):
        _declining.add(type(model.config))


def declares_fused_masks(model: PreTrainedModel) -> bool:
    """Gemma 2 and GPT-OSS opt out of SDPA only because it lacks their options."""
    return model._supports_sdpa or (
        model._supports_flash_attn and model._supports_attention_backend
    )


def is_recurrent(config: Any) -> bool:
    """Whether some layers mix tokens in another way than by softmax attention."""
    kinds = getattr(config, "layer_types", None) or ()
    return any(x == "linear_attention" or not x.endswith("attention") for x in kinds)


def is_mpnet(module: Any) -> bool:
    return any(base.__module__ == _MPNET for base in type(module).__mro__)


def is_transformers(cls: type) -> bool:
    return cls.__module__.startswith("transformers.models.")


def author_of_forward(cls: type) -> type:
    return next((base for base in cls.__mro__ if "forward" in vars(base)), object)


def extends_transformers(module: Any) -> bool:
    return any(is_transformers(base) for base in type(module).__mro__)


def may_call_interface(module: Any) -> bool:
    """Whether its class, or one that it extends, is in a file that has the attention registry."""
    bases = [base for base in type(module).__mro__ if base not in PreTrainedModel.__mro__]
    files = [sys.modules.get(base.__module__) for base in bases]
    return is_mpnet(module) or any(hasattr(file, "ALL_ATTENTION_FUNCTIONS") for file in files)
