"""The attention function that transformers calls in each layer."""

from typing import Any

import torch
from torch import Tensor

from fasterattn._functional.attention import attention
from fasterattn.huggingface import _keywords, _packed, _packed_checks, _selected, _weights
from fasterattn.huggingface._architectures import only_passes_on, relies_on_causal_flags
from fasterattn.huggingface._calls import may_run_again, running

TOP_K_ATTRIBUTE = "_fasterattn_top_k"


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    output_attentions: bool | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output `[B, L, H, Ev]`, and the weights `[B, H, L, S]` if they were asked for."""
    if not _keywords.HARMLESS.issuperset(others):
        _keywords.check_unused(module, others)
    if sinks is None:
        sinks = s_aux
    query_sinks = None
    if sinks is not None and sinks.dim() > 1:  # [B, H, L, 1]: one for each query, not each head
        sinks, query_sinks = None, sinks
    selection = getattr(module, TOP_K_ATTRIBUTE, None)
    options: dict[str, Any] = {
        "top_k": None if selection is None else selection.top_k,
        "scale": scaling,
        "softcap": softcap,
        "sinks": sinks,
        # Some models pass it in eval too.
        "dropout_p": dropout if dropout and getattr(module, "training", True) else 0.0,
    }
    need_weights, weights_aside = bool(output_attentions), False
    if not need_weights and _weights.are_wanted():
        # A layer that runs again will not know of the wish, and must take the same route.
        weights_aside = may_run_again()
        need_weights = not weights_aside

    mask, bias = attention_mask, position_bias
    if mask is not None and mask.dtype is not torch.bool:
        if not mask.is_floating_point():
            raise TypeError(f"attention_mask must be bool or additive here, got {mask.dtype}")
        bias = mask if bias is None else bias + mask
        mask = None
    causal = attention_mask is None and query.shape[2] > 1 and _is_causal(module, is_causal)
    shown: dict[str, Any] = {"mask": mask, "bias": bias, "causal": causal, "query_offset": 0}
    if indices is not None and not only_passes_on(type(module), "indices"):
        shown["indices"] = _selected.by_key(indices, query)
        shown["query_offset"] = key.shape[2] - query.shape[2]  # hides no key that a cache holds
    if block_indices is not None:
        shown |= _selected.by_block(module, block_indices, key.shape[2], mask, others)

    output = weights = None
    is_told = cu_seq_lens_q is not None or cu_seq_lens_k is not None
    if offsets := (cu_seq_lens_q, cu_seq_lens_k) if is_told else running.call.offsets:
        layer = type(module).__name__
        causal = _is_causal(module, is_causal)
        packing = _packed.describe(query, key, *offsets, causal, sliding_window)
        if block_indices is not None:
            raise ValueError(_packed_checks.chosen_across(layer))
        if "indices" in shown:
            _packed_checks.require_own_keys(packing, shown["indices"], layer)
        elif not is_told and may_run_again():
            _packed_checks.require_apart(packing, attention_mask, layer)
        else:
            is_simple = position_bias is None and query_sinks is None and not need_weights
            if is_simple and _packed_checks.covers(packing, attention_mask):
                output = _packed.attention(
                    query, key, value, packing,
                    max_seqlen_q=max_length_q, max_seqlen_k=max_length_k, **options,
                )  # fmt: skip
                if not weights_aside:
                    return output, None
            # A mask that came with the offsets already holds causality and the window.
            within = _packed.visible(packing, by_position=attention_mask is None)
            shown.update(mask=within if mask is None else mask & within, causal=False)

    options |= shown
    if output is None:
        if need_weights or query_sinks is not None:
            output, weights = _weights.attend_with_sinks(
                query, key, value, query_sinks, need_weights, options
            )
        else:
            output = attention(query, key, value, **options)
        output = output.transpose(1, 2).contiguous()
    if weights_aside:
        weights = _weights.outside_checkpoint(query, key, value, query_sinks, options)
    return output, weights


def _is_causal(module: torch.nn.Module, is_causal: bool | None) -> bool:
    """What the call says, or else the layer's flag, or else what transformers would assume."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", None)
    if is_causal is None:
        return relies_on_causal_flags(type(getattr(module, "config", None)))
    return bool(is_causal)
