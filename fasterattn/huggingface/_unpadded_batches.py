"""Which tokens of a batch a model must compute: the real ones, and any that a head reads."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from fasterattn._adapters.unpadded import tokens
from fasterattn._core.torch_internals import may_depend_on_values
from fasterattn.huggingface import _batches, _unpadded_models
from fasterattn.huggingface._architectures import FUSED_MASKS, has
from fasterattn.huggingface._batches import Given
from fasterattn.huggingface._calls import PADDED, Call, Unpadding

_IGNORED_LABEL = -100
# The parameters that the sweep has tried. Another may make the model read its padding.
_TRIED = frozenset(
    {
        "attention_mask", "cache", "cache_position", "input_ids", "inputs_embeds", "labels",
        "logits_to_keep", "output_attentions", "output_hidden_states", "past_key_values",
        "position_ids", "return_dict", "token_type_ids", "use_cache",
    }
)  # fmt: skip


def plan(
    model: PreTrainedModel, parameters: tuple[str, ...], given: Given, outer: Call | None
) -> Unpadding:
    text, mask = _batches.text_of(given), given.get("attention_mask")
    if not may_depend_on_values() or (outer is not None and outer.unpadding is PADDED):
        return PADDED
    if given.get("start_positions") is not None:  # that loss is a softmax over the whole row
        return PADDED
    is_known = _unpadded_models.known_class(model) is not None
    if is_known and _asks_for_more(model, parameters, given):
        return PADDED
    real = None
    if text is not None and tokens.can_read(mask) and mask.dim() == 2 and len(mask) == len(text):
        real = mask[:, -text.shape[1] :] != 0  # a cache's tokens come first
        if is_known and (real.shape != text.shape[:2] or not tokens.is_worth_leaving_out(real)):
            return PADDED
    if reason := _unpadded_models.obstacle(model):
        warnings.warn(f"fasterattn runs this batch padded, as {reason}", stacklevel=1)
        return PADDED
    if real is None or not is_known:
        return Unpadding(None, None if text is None else _labelled(given, text))

    read = _read_by_head(model, parameters, given, real)
    inherited = outer.unpadding.read if outer and outer.unpadding else None
    if inherited is not None and inherited.shape == real.shape:
        read = read | inherited.to(read.device)
    if not has(type(model.config), FUSED_MASKS):  # additive masks show an empty row all its keys
        read = read | ~real.any(1, keepdim=True)
    return Unpadding(tokens.if_it_pays(real, read), read)


def _asks_for_more(model: PreTrainedModel, parameters: tuple[str, ...], given: Given) -> bool:
    """Than tokens' own results: router logits, for one, are expected for the whole batch."""
    untried = [
        name
        for name, argument in given.items()
        if name not in _TRIED and argument is not None and argument is not False
    ]
    is_asked = any(name in parameters or name.startswith("output_") for name in untried)
    return is_asked or bool(model.config.__dict__.get("output_router_logits"))


def _labelled(given: Given, text: Tensor) -> Tensor | None:
    """Where a loss may look: at a position with a label, or at the one that predicts it."""
    labels = given.get("labels") if given.get("shift_labels") is None else given["shift_labels"]
    if not isinstance(labels, Tensor) or labels.shape[:2] != text.shape[:2]:
        return None
    return _with_the_one_before((labels != _IGNORED_LABEL).reshape(*text.shape[:2], -1).any(2))


def _read_by_head(
    model: PreTrainedModel, parameters: tuple[str, ...], given: Given, real: Tensor
) -> Tensor:
    """`[B, L]`."""
    read, length = torch.zeros_like(real), real.shape[1]
    is_causal = any(module.__dict__.get("is_causal") for module in model.modules())
    if not is_causal or model.config.__dict__.get("is_decoder"):  # that is an encoder's setting
        read |= tokens.first_position(real)
    if _batches.classifies(type(model)):
        if is_causal:
            read.scatter_(
                1, _last_token(model, given, length).to(read.device).expand(len(read), 1), True
            )
        return read
    if (labelled := _labelled(given, real)) is not None:
        read |= labelled.to(read.device)
    if model.can_generate() and labelled is None:
        last = given.get("logits_to_keep", 0) if "logits_to_keep" in parameters else 1
        if isinstance(last, Tensor):
            read[:, last.to(read.device)] = True
        elif last:
            read[:, -last:] = True
        if torch.is_grad_enabled() and not isinstance(last, Tensor) and not last:
            read |= _with_the_one_before(real)  # the caller may take the loss
    return read


def _with_the_one_before(positions: Tensor) -> Tensor:
    return positions | functional.pad(positions[:, 1:], (0, 1))


def _last_token(model: PreTrainedModel, given: Given, length: int) -> Tensor:
    """`[B or 1, 1]`: a decoder's classifier finds it by the ids, whatever the mask says."""
    ids: Any = given.get("input_ids")
    if ids is None or (pad := getattr(model.config, "pad_token_id", None)) is None:
        return torch.tensor([[length - 1]])
    return (torch.arange(length, device=ids.device) * (ids != pad)).argmax(1, keepdim=True)
