"""Operands that real models make, in place of random ones."""

import functools
from typing import Any

import torch
from torch import Tensor

from fasterattn._bench.models.request import Request
from fasterattn._bench.models.story import long_text

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def fill_from(name: str, *operands: Tensor) -> None:
    """With the queries, keys and values of that model's middle layer."""
    for operand, activation in zip(operands, _activations(name, operands[0].shape[2]), strict=True):
        operand.copy_(activation)


@functools.cache
def _activations(name: str, tokens: int) -> tuple[Tensor, ...]:
    from fasterattn._bench.models import loading, modes
    from fasterattn._bench.models.attention_share import intercepting

    seen = []

    def record(function: Any, layer: Any, *operands: Any, **keywords: Any) -> Any:
        seen.append(operands[:3])
        return function(layer, *operands, **keywords)

    request = Request(name, torch.device("cpu"), torch.float32, 1, "forward", long_text(), tokens)
    with intercepting(record):
        modes.forward(loading.Checkpoint(request).task(request))
    return seen[len(seen) // 2]
