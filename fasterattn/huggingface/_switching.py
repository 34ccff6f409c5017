"""Registers the implementation with transformers, and switches loaded models to it and back."""

from dataclasses import dataclass
from typing import Any

from torch.nn import Module
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)

from fasterattn.huggingface import _configs
from fasterattn.huggingface._architectures import (
    calls_interface,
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


def switch(model: PreTrainedModel, top_k: int | None) -> None:
    register()
    _recall_if_released(model)
    _configs.remember(model, NAME)
    model.set_attn_implementation(NAME)
    for module in model.modules():
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig) and calls_interface(type(module)):
            # transformers misses copies of a config, and classes whose source it cannot find.
            # A layer that it missed would misread the masks made for the rest.
            config._attn_implementation_internal = NAME
    select(model, top_k)


def select(part: Module, top_k: int | None) -> None:
    selection = Selection(top_k)
    # On every module: one that reaches the interface through a helper cannot be told apart.
    for module in part.modules():
        vars(module)[TOP_K_ATTRIBUTE] = selection


def is_layer(module: object) -> bool:
    cls: type = type(module)
    return is_attention_layer(cls)


def find_switched(root: Module) -> list[PreTrainedModel]:
    """The outermost models in `root`. Raises if it holds only a part of a switched one."""
    models, covered = [], set[Module]()
    for module in root.modules():
        if module in covered:
            continue
        if isinstance(module, PreTrainedModel):
            covered.update(module.modules())
            models.append(module)
            is_part = _configs.is_part(module, root)
        else:
            is_part = TOP_K_ATTRIBUTE in vars(module) and is_layer(module)
        if is_part:
            raise ValueError(
                f"{type(module).__name__} is part of a converted Hugging Face model, whose parts "
                "share one attention implementation: revert the whole model, or convert this "
                "part with top_k=None to make it dense"
            )
    return models


def switch_back(model: PreTrainedModel, root: Module) -> None:
    """`root` is all that is being reverted."""
    _recall_if_released(model)
    _configs.restore(model, root, NAME)
    for module in model.modules():
        vars(module).pop(TOP_K_ATTRIBUTE, None)


def _recall_if_released(model: PreTrainedModel) -> None:
    """A model that 0.1.0 converted and pickled does not say what it ran before."""
    if TOP_K_ATTRIBUTE in vars(model) and not _configs.is_remembered(model):
        _configs.remember_defaults(model)
