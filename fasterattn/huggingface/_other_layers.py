"""The parts of a model, other than attention, that a packed batch depends on."""

import inspect
from typing import Any

import torch
from transformers import PreTrainedModel

_RECURRENT = frozenset({"conv", "hybrid", "hybrid_sliding", "linear_attention"})
# These mix tokens outside the attention interface and never read `seq_idx`. No flag shows it; the
# architecture sweep does.
_ALWAYS_MIXING = frozenset({"inkling_text", "jamba", "longt5", "minimax", "recurrent_gemma"})
_PAD = "pad the batch instead of packing it"


def check_packable(model: PreTrainedModel, keywords: dict[str, Any]) -> None:
    """Refuses offsets unless each sequence can get what it would get alone."""
    config = model.config
    is_recurrent = not _RECURRENT.isdisjoint(getattr(config, "layer_types", None) or ())
    is_relative = hasattr(config, "rope_parameters") or hasattr(
        config, "relative_attention_num_buckets"
    )
    if config.model_type in _ALWAYS_MIXING or getattr(config, "trigram_input", False):
        reason, advice = "mixes tokens outside its attention", _PAD
    elif is_recurrent and keywords.get("seq_idx") is None:
        reason = "has recurrent or convolutional layers"
        advice = f"pass seq_idx too (the collator's return_seq_idx=True), or {_PAD}"
    elif not is_relative and _takes_no_positions(type(model)):
        reason, advice = "counts positions from the start of the row", _PAD
    elif _has_two_directions(config, keywords):
        reason, advice = "makes a causal mask for layers that are flagged as bidirectional", _PAD
    else:
        return
    raise ValueError(
        f"{config.model_type} {reason}, so fasterattn cannot apply cu_seq_lens_q; {advice}"
    )


def _has_two_directions(config: Any, keywords: dict[str, Any]) -> bool:
    """Whether a sequence alone would follow the layers' flag, and a packed one the model's mask."""
    if config.model_type not in ("gemma", "gemma2", "paligemma"):
        return False
    is_told = any(keywords.get(name) is not None for name in ("attention_mask", "token_type_ids"))
    return not is_told and bool(getattr(config, "text_config", config).use_bidirectional_attention)


@torch.compiler.assume_constant_result
def _takes_no_positions(model_class: Any) -> bool:
    """Of transformers' text models. Any other may have no positions, or take them in other ways."""
    parameters = inspect.signature(model_class.forward).parameters
    is_known = model_class.forward.__module__.startswith("transformers.")
    return is_known and "input_ids" in parameters and "position_ids" not in parameters
