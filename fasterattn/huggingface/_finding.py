"""Finds the models and layers that `convert` can switch, and says why it cannot switch others.

Attention layers are told by their names. That decides only what is refused or watched.
"""

from dataclasses import dataclass, field

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from fasterattn._adapters import wrappers
from fasterattn.huggingface._architectures import (
    author_of_forward,
    extends_transformers,
    is_mpnet,
    is_transformers,
    may_call_interface,
)
from fasterattn.huggingface._places import place_of

_MPNET_AUTHORS = ("builtins", "fasterattn.", "torch.", "transformers.")


@dataclass
class Found:
    """What a module holds of transformers' attention."""

    parts: list[Module] = field(default_factory=list)  # models, or parts of one that is ours
    doubtful: list[Module] = field(default_factory=list)  # layers with other code round them
    obstacles: set[str] = field(default_factory=set)  # why any attention cannot be switched


def find(root: Module) -> Found:
    found = Found()
    for part in outermost(root):
        layers = [module for module in part.modules() if is_layer(module)]
        # Code that is not transformers' would misread the masks, so none of its model is switched.
        if replaced := [*filter(_is_replaced, layers), *_in_place_of(layers, part)]:
            found.obstacles |= {
                f"{type(module).__name__} runs code that does not call transformers' attention "
                "interface (restore the model's own layer and forward, or use "
                "fasterattn.activate() if that code calls scaled_dot_product_attention)"
                for module in replaced
            }
        elif isinstance(part, PreTrainedModel) or place_of(part):
            found.parts += [part] if layers else []
            found.doubtful += filter(_is_wrapped, layers)
            found.obstacles |= {
                f"{each.config.model_type} does not call transformers' attention interface (use "
                "fasterattn.activate() if it calls scaled_dot_product_attention)"
                for each in part.modules()
                if isinstance(each, PreTrainedModel) and has_own_attention(each)
            }
        else:
            found.obstacles.add(
                f"{type(part).__name__} belongs to a Hugging Face model that is not converted "
                "(convert the whole model first)"
            )
    return found


def outermost(module: Module) -> list[Module]:
    """The models in it, and any parts of a model that it does not hold."""
    if isinstance(module, PreTrainedModel) or place_of(module) or is_layer(module):
        return [module]
    return [*dict.fromkeys(part for child in module.children() for part in outermost(child))]


def has_own_attention(model: PreTrainedModel) -> bool:
    others = [x for x in model.modules() if not isinstance(x, torch.nn.MultiheadAttention)]
    named = [module for module in others if "Attention" in type(module).__name__]
    return bool(named) and not any(map(is_layer, others))


def is_layer(module: Module) -> bool:
    names = "".join(base.__name__ for base in type(module).__mro__).lower()
    is_named = "attention" in names or "attn" in names or "is_causal" in vars(module)
    return is_named and not isinstance(module, PreTrainedModel) and may_call_interface(module)


def _is_replaced(layer: Module) -> bool:
    if is_mpnet(layer) and not any(map(is_layer, layer.children())):
        written = [x for x in type(layer).__mro__ if not x.__module__.startswith(_MPNET_AUTHORS)]
        if written:  # so it would not get our subclass
            return True
    is_unrelated = not any(map(is_transformers, author_of_forward(type(layer)).__mro__))
    return wrappers.runs_another_module(layer) or (is_unrelated and extends_transformers(layer))


def _is_wrapped(layer: Module) -> bool:
    """Hooks that say what they wrap, as accelerate's do, are taken at their word."""
    forward, cls = wrappers.wrapped_forward(layer), type(layer)
    is_theirs = is_transformers(author_of_forward(cls)) or is_mpnet(layer)
    is_rewritten = extends_transformers(layer) and not is_theirs
    is_innermost = not any(map(is_layer, layer.children()))
    return is_innermost and (is_rewritten or not wrappers.is_forward_of(forward, layer, cls))


def _in_place_of(layers: list[Module], model: Module) -> list[Module]:
    """Other code's modules, where like blocks have an attention layer."""
    known = set(layers)
    blocks = [module for module in model.modules() if extends_transformers(module)]
    children = [((type(b), name), child) for b in blocks for name, child in b.named_children()]
    places = {place for place, child in children if child in known}
    return [
        child
        for place, child in children
        if place in places and _is_foreign(child) and known.isdisjoint(child.modules())
    ]


def _is_foreign(module: Module) -> bool:
    """Hybrid and pruned models have other modules of transformers or torch in such a place."""
    is_known = type(module).__module__.startswith(("transformers.", "torch."))
    return not is_known or isinstance(module, torch.jit.ScriptModule)
