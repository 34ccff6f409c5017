"""Registers the implementation with transformers, and switches loaded models to it."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from fasterattn.huggingface._architectures import (
    calls_interface,
    has_own_attention,
    is_attention_layer,
)
from fasterattn.huggingface._calls import NAME, watch_models
from fasterattn.huggingface._forward import TOP_K_ATTRIBUTE, attention_forward
from fasterattn.huggingface._masks import make_mask


def register() -> None:
    """Makes `attn_implementation="fasterattn"` work. Calling it again does no harm."""
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)  # without it, padding is silently lost
    watch_models()


@dataclass
class Selection:
    """A layer's `top_k`. It lives on the layer because two models may share one config."""

    top_k: int | None

    def __setstate__(self, state: dict[str, Any]) -> None:
        register()  # the model may be arriving in a new process
        self.__dict__.update(state)


def find_models(root: torch.nn.Module) -> tuple[list[PreTrainedModel], set[str]]:
    """The outermost models in `root` that can be switched, and why any attention cannot."""
    switchable: list[PreTrainedModel] = []
    obstacles: set[str] = set()
    covered: set[torch.nn.Module] = set()
    for model in root.modules():
        if not isinstance(model, PreTrainedModel):
            continue
        classes: set[type] = {type(module) for module in model.modules()}
        if not any(is_attention_layer(cls) for cls in classes):
            if has_own_attention(type(model.config)) and _mentions_attention(model):
                obstacles.add(
                    f"{model.config.model_type} does not call transformers' attention interface"
                )
        elif model not in covered:
            switchable.append(model)
            covered.update(model.modules())
    return switchable, obstacles


def switch(model: PreTrainedModel, top_k: int | None) -> None:
    register()
    model.set_attn_implementation(NAME)
    selection = Selection(top_k)
    for module in model.modules():
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig) and calls_interface(type(module)):
            # transformers misses copies of a config, and classes whose source it cannot find.
            # A layer that it missed would misread the masks made for the rest.
            config._attn_implementation_internal = NAME
        # On every module: one that reaches the interface through a helper cannot be told apart.
        setattr(module, TOP_K_ATTRIBUTE, selection)


def _mentions_attention(model: PreTrainedModel) -> bool:
    return any(
        "Attention" in type(module).__name__ and not isinstance(module, torch.nn.MultiheadAttention)
        for module in model.modules()
    )
