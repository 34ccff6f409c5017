"""One training step of distilgpt2, on a chosen attention."""

import copy
from unittest import mock

import torch
import transformers

import fasterattn
from fasterattn import backends

NAME = "distilbert/distilgpt2"
TEXT = (
    "Ada Lovelace wrote to the Royal Society about a machine that could work on music as well as "
    "on numbers."
)
TOP_K = 6


def load():
    """The model, with no dropout, and the text's tokens."""
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids
    return transformers.AutoModelForCausalLM.from_pretrained(NAME).eval(), tokens


def step(model, tokens, backend=None, top_k=None):
    """The logits, and the gradients of the attention layers' projections.

    With no `backend`, the model keeps its own attention.
    """
    model = copy.deepcopy(model)
    if backend is not None:
        fasterattn.convert(model, top_k=top_k)
    weights = [block.attn.c_attn.weight for block in model.transformer.h]
    with (
        mock.patch.object(backends, "choose", lambda *_: backend),
        mock.patch.object(backends.cpu, "forward_if_simple", lambda *_: None),
    ):
        logits = model(tokens, use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:])
    return logits.detach(), torch.stack(torch.autograd.grad(loss, weights))
