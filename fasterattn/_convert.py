"""Switches an existing model to fasterattn's kernels, and back."""

import warnings
from typing import Any, TypeVar

import torch
from torch.nn import Module

from fasterattn import _unpad, layers, nn
from fasterattn._adapters import witness, wrappers
from fasterattn._core import checks
from fasterattn._core.settings import Precision, Settings

Model = TypeVar("Model", bound=Module)

_TORCHS = torch.nn.MultiheadAttention
_OURS = (nn.MultiheadAttention, layers.MultiHeadAttention)
_BEFORE = "_fasterattn_before"  # on a module: the first values of the attributes that `convert` set
_OR_ACTIVATE = "use fasterattn.activate() if it calls scaled_dot_product_attention"


def convert(
    model: Model, *, top_k: int | None = None, precision: Precision = "highest", unpad: bool = False
) -> Model:
    """Switches the attention of a torch.nn, `fasterattn.layers` or Hugging Face model, in place.

    The parameters stay the same objects, so optimisers and checkpoints keep working. Call it again
    to change the settings, on the model or on some of its layers. If nothing can be converted, it
    raises and changes nothing. If only some attention can, it warns of the rest.

    Args:
        model: It is changed in place.
        top_k: Keep each query's k best keys, ties included; None keeps all.
        precision: `"high"` or `"low"` lets inference round, as in `fasterattn.attention`.
        unpad: No layer computes the tokens that a batch's padding mask hides. Results at those
            positions are then finite, and otherwise unspecified. It raises if the model cannot be
            run so.

    Returns:
        `model`.
    """
    _check_model(model)
    settings = Settings(top_k, precision).checked()
    unpad = checks.flag("unpad", unpad)

    verdicts = {module: _obstacle(module) for module in model.modules() if _is_attention(module)}
    verdicts |= _bypassed(model)
    attentions = {module for module, obstacle in verdicts.items() if obstacle is None}
    obstacles = {obstacle for obstacle in verdicts.values() if obstacle is not None}
    pretrained: list[Module] = []
    doubtful = [module for module in attentions if _has_other_forward(module)]
    if _uses_transformers(model):
        from fasterattn.huggingface import _adoption, _finding

        found = _finding.find(model)
        pretrained, doubtful = found.parts, doubtful + found.doubtful
        obstacles |= found.obstacles

    name, reasons = type(model).__name__, "; ".join(sorted(obstacles))
    if not (attentions or pretrained):
        reasons = reasons or (
            "it holds no torch.nn.MultiheadAttention, fasterattn.layers attention or Hugging Face "
            f"attention ({_OR_ACTIVATE})"
        )
        raise ValueError(f"found no attention to convert in {name}: {reasons}")
    if unpad and (reason := _refusal_to_unpad(model, attentions, pretrained)):
        raise ValueError(f"cannot unpad {name}: {reason}; convert it without unpad=True")
    if obstacles:
        warnings.warn(f"some attention in {name} is not converted: {reasons}", stacklevel=2)

    for part in pretrained:
        _adoption.switch(part, settings, unpad)
    for encoder in _encoders(model, attentions):
        if vars(encoder).get(_BEFORE, vars(encoder)).get("use_nested_tensor"):
            _overwrite(encoder, "use_nested_tensor", _unpad.UnlessTraced())
    (_unpad.turn_on if unpad else _unpad.turn_off)(model)
    for module in attentions:
        for setting, value in settings._asdict().items():
            _overwrite(module, setting, value)
        if isinstance(module, _TORCHS):
            nn._adopt(module)
    for module in doubtful:
        witness.watch(module)
    for parent, child in _parents(model):
        if child in attentions and not type(parent).__module__.startswith("torch.nn."):
            witness.watch_parent(parent, child)
    return model


def revert(model: Model) -> Model:
    """Undoes every `convert` of `model`, in place. What was not converted stays as it is.

    If it cannot, it raises and changes nothing.

    Returns:
        `model`.
    """
    _check_model(model)
    adopted = {module for module in model.modules() if _is_adopted(module)}
    pinned = (not wrappers.follows_its_class(module) for module in adopted)
    pairs = [(parent, child) for parent, child in _parents(model) if child in adopted]
    kept = (wrappers.keeps_forward_of(*pair, nn.MultiheadAttention) for pair in pairs)
    if any(pinned) or any(kept):
        raise ValueError(
            f"cannot revert {type(model).__name__}: a wrapper holds the forward of a converted "
            "MultiheadAttention (remove the wrapper, revert, and wrap again)"
        )
    if _uses_transformers(model):
        from fasterattn.huggingface import _adoption

        for submodel in _adoption.models_to_revert(model):
            _adoption.switch_back(submodel)

    _unpad.turn_off(model)
    for module in model.modules():
        witness.stop(module)
        vars(module).update(vars(module).pop(_BEFORE, {}))
    for module in adopted:
        nn._hand_back(module)
    return model


def _check_model(model: object) -> None:
    if not isinstance(model, Module):
        advice = "; pass its .model" if hasattr(model, "model") else ""
        advice = "; put them in a ModuleList" if isinstance(model, list | tuple) else advice
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}{advice}")


def _uses_transformers(model: Module) -> bool:
    """Other models must convert whether transformers is missing, too old, or slow to import."""
    modules = list(model.modules())
    classes = {type(x) for module in modules for x in (module, vars(module).get("config"))}
    return any(b.__module__.startswith("transformers.") for cls in classes for b in cls.__mro__)


def _is_attention(module: Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return "Attention" in getattr(module, "original_name", "")
    return isinstance(module, (_TORCHS, *_OURS))


def _is_adopted(module: Module) -> bool:
    return (
        isinstance(module, nn.MultiheadAttention)
        and module._was_torchs
        and wrappers.written_subclass(type(module), nn.MultiheadAttention) is None
    )


def _obstacle(module: Module) -> str | None:
    """Why converting this attention module would have no effect, and what to do about it."""
    name = type(module).__name__
    if isinstance(module, torch.jit.ScriptModule):
        return f"{module.original_name} is TorchScript (convert the model that it was made from)"
    if isinstance(module, _OURS) and not wrappers.runs_another_module(module):
        return None
    if isinstance(module, _OURS):
        return f"{name} has a forward that does not call fasterattn's (call it, or {_OR_ACTIVATE})"
    forward = _TORCHS.forward
    if hasattr(forward, "__wrapped__") or forward.__module__ != _TORCHS.__module__:
        return f"torch.nn.MultiheadAttention.forward is patched (undo that, or {_OR_ACTIVATE})"
    if subclass := wrappers.written_subclass(type(module), _TORCHS):
        return (
            f"{subclass.__name__} subclasses torch.nn.MultiheadAttention (derive it from "
            "fasterattn.nn.MultiheadAttention; if it is a library's, convert the model before it "
            "is patched or quantised, or use fasterattn.activate())"
        )
    if not wrappers.follows_its_class(module):
        return (
            f"{name} has a forward that does not call torch's, or holds it out of reach (convert "
            f"the model before it is wrapped, or {_OR_ACTIVATE})"
        )
    return None


def _refusal_to_unpad(model: Module, attentions: set[Any], pretrained: list[Module]) -> str | None:
    blocks = _unpad.layers_of(model)
    reasons = [*map(_unpad.obstacle, blocks)]
    if not attentions.issuperset(
        x for block in blocks for x in block.modules() if _is_attention(x)
    ):
        reasons.append("the attention of some of its layers cannot be converted")
    if pretrained:
        from fasterattn.huggingface import _adoption

        reasons += map(_adoption.refusal_to_unpad, pretrained)
    elif not blocks:
        reasons.append(
            "it holds no torch.nn.TransformerEncoderLayer, layer of fasterattn.layers or Hugging "
            "Face model"
        )
    return next(filter(None, reasons), None)


def _has_other_forward(module: Module) -> bool:
    own = (_TORCHS.forward, *(cls.forward for cls in _OURS))
    return "forward" in vars(module) or type(module).forward not in own


def _bypassed(model: Module) -> dict[Module, str]:
    """The modules whose parent holds torch's forward of them, and what to do about it."""
    return {
        child: f"{type(parent).__name__} goes round its {type(child).__name__} (call the module "
        "itself, or use fasterattn.activate() if the parent calls torch's attention)"
        for parent, child in _parents(model)
        if wrappers.keeps_forward_of(parent, child, _TORCHS)
    }


def _parents(model: Module) -> list[tuple[Module, Module]]:
    """Each MultiheadAttention, after the module that holds it."""
    pairs = ((parent, child) for parent in model.modules() for child in parent.children())
    return [(parent, child) for parent, child in pairs if isinstance(child, _TORCHS)]


def _encoders(model: Module, attentions: set[Any]) -> list[torch.nn.TransformerEncoder]:
    return [
        module
        for module in model.modules()
        if isinstance(module, torch.nn.TransformerEncoder)
        and not attentions.isdisjoint(module.modules())
    ]


def _overwrite(module: Module, name: str, value: object) -> None:
    attributes = vars(module)
    attributes[_BEFORE] = {name: attributes.get(name), **attributes.get(_BEFORE, {})}
    attributes[name] = value
