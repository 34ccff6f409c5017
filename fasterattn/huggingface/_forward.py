"""The attention function that transformers calls in each layer."""

from typing import Any

import torch
from torch import Tensor

from fasterattn._core import checks
from fasterattn._functional.attention import attention
from fasterattn.huggingface import _keywords, _packed, _packed_checks, _selected, _weights
from fasterattn.huggingface._architectures import relies_on_causal_flags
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
    if others and not _keywords.HARMLESS.issuperset(others):
        _keywords.check_unused(module, others)
    mask, bias = attention_mask, position_bias
    if mask is not None and getattr(mask, "dtype", None) is not torch.bool:
        checks.check_tensor("attention_mask", mask)
        if not mask.is_floating_point():
            raise TypeError(f"attention_mask must be bool or additive here, got {mask.dtype}")
        bias = mask if bias is None else bias + mask
        mask = None
    needs_flag = attention_mask is None and query.shape[2] > 1  # a tensor under torch.jit.trace
    selection = module.__dict__.get(TOP_K_ATTRIBUTE)  # a module is slow to find nothing by getattr
    options: dict[str, Any] = {
        "mask": mask,
        "bias": bias,
        "causal": _is_causal(module, is_causal) if needs_flag else False,
        "query_offset": 0,
        "top_k": None if selection is None else selection.top_k,
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux if sinks is None else sinks,
        # Some models pass it in eval too.
        "dropout_p": dropout if dropout and getattr(module, "training", True) else 0.0,
    }
    if indices is not None:
        options |= _selected.by_key(module, indices, query, key)
    if block_indices is not None:
        options |= _selected.by_block(module, block_indices, key.shape[2], mask, others)

    need_weights, weights_aside = bool(output_attentions), False
    if not need_weights and _weights.are_wanted():
        # A layer that runs again will not know of the wish, and must take the same route.
        weights_aside = may_run_again()
        need_weights = not weights_aside
    is_simple = not need_weights and (options["sinks"] is None or options["sinks"].dim() < 2)

    output = weights = None
    is_told = cu_seq_lens_q is not None or cu_seq_lens_k is not None
    if offsets := (cu_seq_lens_q, cu_seq_lens_k) if is_told else running.call.offsets:
        causal = _is_causal(module, is_causal)
        packing = _packed.describe(query, key, offsets[0], offsets[1], causal, sliding_window)
        if "indices" in options:
            _packed_checks.require_own_keys(packing, options, module)
        elif not is_told and may_run_again():
            _packed_checks.require_apart(packing, attention_mask, module)
        else:
            is_fused = is_simple and position_bias is None
            if is_fused and _packed_checks.covers(packing, attention_mask):
                longest = max_length_q, max_length_k
                output = _packed.attention(query, key, value, packing, longest, options)
            if output is None or weights_aside:
                # A mask that came with the offsets already holds causality and the window.
                within = _packed.visible(packing, by_position=attention_mask is None)
                options.update(mask=within if mask is None else mask & within, causal=False)

    if output is None:
        if is_simple:
            output = attention(query, key, value, **options)
        else:
            output, weights = _weights.attend_with_sinks(
                module, query, key, value, need_weights, **options
            )
        output = output.transpose(1, 2).contiguous()
    if weights_aside:
        weights = _weights.outside_checkpoint(module, query, key, value, options)
    return output, weights


def _is_causal(module: torch.nn.Module, is_causal: bool | None) -> bool:
    """What the call says, or else the layer's flag, or else what transformers would assume."""
    if is_causal is None:
        is_causal = getattr(module, "is_causal", None)
    if is_causal is None:
        return relies_on_causal_flags(type(getattr(module, "config", None)))
    return bool(is_causal)
