"""Switches an existing model to fasterattn's kernels."""

import warnings
from typing import Any, TypeVar

import torch

from fasterattn import layers, nn
from fasterattn._core import checks

Model = TypeVar("Model", bound=torch.nn.Module)


def convert(model: Model, *, top_k: int | None = None) -> Model:
    """Switches the attention of a torch.nn, `fasterattn.layers` or Hugging Face model, in place.

    The parameters stay the same objects, so optimisers and checkpoints keep working. Call it again
    to change `top_k`; None is dense. If nothing can be converted, it raises and changes nothing.

    Returns:
        `model`.
    """
    if not isinstance(model, torch.nn.Module):
        advice = "; pass its .model" if hasattr(model, "model") else ""
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}{advice}")
    top_k = None if top_k is None else checks.count("top_k", top_k, 1)

    modules = list(model.modules())
    textbook = [module for module in modules if isinstance(module, layers.MultiHeadAttention)]
    multihead = [module for module in modules if _is_plain_multihead(module)]
    obstacles = {
        f"{type(module).__name__} subclasses torch.nn.MultiheadAttention (derive it from "
        "fasterattn.nn.MultiheadAttention)"
        for module in modules
        if isinstance(module, torch.nn.MultiheadAttention) and not _is_plain_multihead(module)
    }
    pretrained: list[Any] = []
    # Other models must convert whether transformers is missing, too old, or merely slow to import.
    bases = {base for module in modules for base in type(module).__mro__}
    if any(base.__module__.startswith("transformers.") for base in bases):
        from fasterattn.huggingface import _switching

        pretrained, refusals = _switching.find_models(model)
        obstacles |= refusals

    if not (textbook or multihead or pretrained):
        reason = "; ".join(sorted(obstacles)) or (
            "it holds no torch.nn.MultiheadAttention, fasterattn.layers attention or Hugging Face "
            "model. If it calls scaled_dot_product_attention, use fasterattn.activate()"
        )
        raise ValueError(f"found no attention to convert in {type(model).__name__}: {reason}")
    if obstacles:
        warnings.warn(
            f"some attention in {type(model).__name__} is not converted: "
            + "; ".join(sorted(obstacles)),
            stacklevel=2,
        )

    for submodel in pretrained:
        _switching.switch(submodel, top_k)
    for layer in textbook:
        layer.top_k = top_k
    for module in multihead:
        nn._adopt(module, top_k)  # type: ignore[arg-type]
    for module in modules:
        if isinstance(module, torch.nn.TransformerEncoder):
            module.use_nested_tensor = False  # nesting pays only in torch's own fused layer
    return model


def _is_plain_multihead(module: Any) -> bool:
    return type(module) is torch.nn.MultiheadAttention or isinstance(module, nn.MultiheadAttention)
