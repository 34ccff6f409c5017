"""The weights of `output_attentions=True`, and the sinks that need more than the kernel's."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from fasterattn._adapters.common import attend
from fasterattn._core import checks
from fasterattn._functional.attention import attention
from fasterattn.huggingface._architectures import WEIGHTS_BEFORE_SINKS, has
from fasterattn.huggingface._calls import Call


def are_wanted(call: Call | None) -> bool:
    """Whether the model wants weights from a layer that it has not told so."""
    if call is not None and call.wants_weights:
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
    before_sinks = need_weights and has(type(getattr(module, "config", None)), WEIGHTS_BEFORE_SINKS)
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
