"""Compares a small Hugging Face model on fasterattn with the same one on eager attention."""

import inspect

import pytest
import torch
from drop_ins import tiny_models
from drop_ins.agreement import assert_agrees
from transformers.masking_utils import AttentionMaskInterface, eager_mask

import fasterattn

SETTINGS = {"gemma2": {"attn_logit_softcapping": 0.1, "query_pre_attn_scalar": 1}}  # so it bites
_FROM_INDICES = "build_attention_mask_from_topk"


class Applied(torch.nn.Module):
    """`function(model)` as a module, so that the model's parameters get their gradients checked."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self):
        return self.function(self.model)


def build(model_type, attention="fasterattn", **settings):
    fasterattn.huggingface.register()
    return tiny_models.build(model_type, attention, **SETTINGS.get(model_type, {}), **settings)


def assert_matches_eager(model, function, eager_function=None, **settings):
    """`settings` are those that `model` was built with."""
    eager = build(model.config.model_type, "eager", **settings).train(model.training)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(AttentionMaskInterface._global_mapping, "eager", _finite(eager_mask))
        if from_indices := vars(source := inspect.getmodule(eager)).get(_FROM_INDICES):
            patch.setattr(source, _FROM_INDICES, _finite(from_indices))
        assert_agrees(Applied(model, function), Applied(eager, eager_function or function))


def _finite(make_mask):
    """Eager attention's softmax is float32, where a float64 mask would turn padded rows to NaN."""

    def clamped(*arguments, **options):
        mask = make_mask(*arguments, **options)
        return mask if mask is None else mask.clamp(min=torch.finfo(torch.float32).min)

    return clamped
