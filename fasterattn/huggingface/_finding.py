"""Finds the models and layers that `convert` can switch, and says why it cannot switch others."""

from dataclasses import dataclass, field

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from fasterattn._adapters import wrappers
from fasterattn.huggingface._architectures import has_own_attention
from fasterattn.huggingface._switching import NAME, is_layer

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"


@dataclass
class Found:
    """What a module holds of transformers' attention."""

    models: list[PreTrainedModel] = field(default_factory=list)  # outermost, and can be switched
    layers: list[Module] = field(default_factory=list)  # of a switched model that is not held
    obstacles: set[str] = field(default_factory=set)  # why any attention cannot be switched


def find(root: Module) -> Found:
    found, covered = Found(), set[Module]()
    for module in root.modules():
        is_model = isinstance(module, PreTrainedModel)
        if module in covered or not (is_model or is_layer(module)):
            continue
        covered.update(module.modules())
        # Code that is not transformers' would misread the masks, so none of its model is switched.
        if replaced := _replaced_attention(module):
            found.obstacles |= replaced
        elif isinstance(module, PreTrainedModel):
            if _holds_attention_layer(module):
                found.models.append(module)
            found.obstacles |= _own_attention(module)
        elif _runs_ours(module):
            found.layers.append(module)
        else:
            found.obstacles.add(
                f"{type(module).__name__} belongs to a Hugging Face model that is not converted "
                "(convert the whole model first)"
            )
    return found


def _runs_ours(layer: Module) -> bool:
    config = getattr(layer, "config", None)
    return getattr(config, "_attn_implementation", None) == NAME


def _replaced_attention(model: Module) -> set[str]:
    """The attention layers whose `forward`, or whose place in a block, other code has taken."""
    layers = {module for module in model.modules() if is_layer(module)}
    replaced = [layer for layer in layers if _INTERFACE not in wrappers.names_read(layer)]

    blocks = [module for module in model.modules() if _is_from_transformers(module)]
    children = [((type(b), name), child) for b in blocks for name, child in b.named_children()]
    places = {place for place, child in children if child in layers}
    replaced += [
        child
        for place, child in children
        if place in places and _is_foreign(child) and layers.isdisjoint(child.modules())
    ]
    return {
        f"{type(module).__name__} runs code that does not call transformers' attention interface "
        "(restore the model's own layer and forward, or use fasterattn.activate() if that code "
        "calls scaled_dot_product_attention)"
        for module in replaced
    }


def _is_from_transformers(module: Module) -> bool:
    return any(base.__module__.startswith("transformers.models.") for base in type(module).__mro__)


def _is_foreign(module: Module) -> bool:
    """Hybrid and pruned models have other modules of transformers or torch in such a place."""
    is_known = type(module).__module__.startswith(("transformers.", "torch."))
    return not is_known or isinstance(module, torch.jit.ScriptModule)


def _own_attention(model: PreTrainedModel) -> set[str]:
    return {
        f"{each.config.model_type} does not call transformers' attention interface (use "
        "fasterattn.activate() if it calls scaled_dot_product_attention)"
        for each in model.modules()
        if isinstance(each, PreTrainedModel)
        and has_own_attention(type(each.config))
        and not _holds_attention_layer(each)
        and _mentions_attention(each)
    }


def _holds_attention_layer(model: Module) -> bool:
    return any(is_layer(module) for module in model.modules())


def _mentions_attention(model: PreTrainedModel) -> bool:
    return any(
        "Attention" in type(module).__name__ and not isinstance(module, torch.nn.MultiheadAttention)
        for module in model.modules()
    )
