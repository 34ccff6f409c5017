"""The weights of `output_attentions=True`, and the sinks that need more than the kernel's."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from fasterattn._adapters.common import attend
from fasterattn._core import checks
from fasterattn._functional.attention import attention
from fasterattn.huggingface._calls import running

# These report their weights before the sinks take a share. No flag shows it; the sweep does.
_WEIGHTS_BEFORE_SINKS = frozenset({"granite_swa", "granitemoe_swa"})


def are_wanted() -> bool:
    """Whether the model wants weights from a layer that it has not told so."""
    if running.call.wants_weights:
        return True
    # A config or a keyword may also name one kind of weights for transformers' hooks to collect.
    if torch.compiler.is_compiling() and not _active_collector.compiling:
        return False
    collecting = _active_collector.get()
    return bool(collecting) and any(name.endswith("attentions") for name in collecting)


def attend_with_sinks(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    need_weights: bool,
    sinks: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """`attend`, but `sinks` may also be `[B, H, L, 1]`: one for each query, not each head."""
    model_type = getattr(getattr(module, "config", None), "model_type", None)
    before_sinks = need_weights and model_type in _WEIGHTS_BEFORE_SINKS
    if sinks is None or (sinks.dim() < 2 and not before_sinks):
        return attend(query, key, value, need_weights, sinks=sinks, **options)
    # A sink leaves the keys `sigmoid(lse - sink)` of the weight, so it can be applied after.
    sinks = sinks.view(-1, 1, 1) if sinks.dim() < 2 else sinks
    checks.check_broadcasts("sinks", sinks.shape, (*query.shape[:3], 1))
    output, lse = attention(query, key, value, return_lse=True, **options)
    share = torch.sigmoid(lse[..., None] - sinks)
    if not need_weights:
        return (output * share).to(output.dtype), None
    output, weights = attend(query, key, value, True, **options)
    assert weights is not None
    reported = weights if before_sinks else (weights * share).to(weights.dtype)
    return (output * share).to(output.dtype), reported


def outside_checkpoint(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
) -> Tensor | None:
    """The weights before dropout. A checkpoint's second run may leave this out: it draws no random
    numbers, and keeps its own saved tensors."""
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        without_dropout: dict[str, Any] = options | {"dropout_p": 0.0}
        return attend_with_sinks(module, query, key, value, True, **without_dropout)[1]
