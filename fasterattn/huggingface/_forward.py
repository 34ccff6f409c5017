"""The attention function that transformers calls in each layer."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from fasterattn._adapters.common import attend
from fasterattn._core import checks
from fasterattn._functional.attention import attention
from fasterattn.huggingface import _packed
from fasterattn.huggingface._architectures import eager_attention_reads, takes_fused_masks

TOP_K_ATTRIBUTE = "_fasterattn_top_k"

# These reach every layer and mean nothing to it. `indices` are in the mask as well.
_IRRELEVANT = frozenset(
    {
        "cache_position",
        "encoder_attention_mask",
        "encoder_hidden_states",
        "indices",
        "labels",
        "num_items_in_batch",
        "output_hidden_states",
        "position_embeddings",
        "position_ids",
        "use_cache",
    }
)
# These choose keys, in place of a mask, for kernels other than ours.
_KEY_SELECTORS = frozenset({"block_indices", "block_mask", "block_table", "window_size"})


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
    sliding_window: int | None = None,
    output_attentions: bool | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output `[B, L, H, Ev]`, and the weights `[B, H, L, S]` if they were asked for."""
    for name, argument in others.items():
        if argument is not None and name not in _IRRELEVANT:
            _refuse_if_it_matters(module, name, argument)
    if sinks is None:
        sinks = s_aux
    query_sinks = None
    if sinks is not None and sinks.dim() > 1:  # [B, H, L, 1]: one for each query, not each head
        sinks, query_sinks = None, sinks
    training = getattr(module, "training", True)
    selection = getattr(module, TOP_K_ATTRIBUTE, None)
    options: dict[str, Any] = {
        "top_k": None if selection is None else selection.top_k,
        "scale": scaling,
        "softcap": softcap,
        "sinks": sinks,
        "dropout_p": dropout if training else 0.0,  # some models pass it in eval too
    }
    need_weights = output_attentions
    if need_weights is None:
        need_weights = _wants_weights(module, training)

    mask, bias = attention_mask, position_bias
    if mask is not None and getattr(mask, "dtype", None) is not torch.bool:
        checks.check_tensor("attention_mask", mask)
        if not mask.is_floating_point():
            raise TypeError(f"attention_mask must be bool or additive here, got {mask.dtype}")
        bias = mask if bias is None else bias + mask
        mask = None

    causal = False
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        packing = _packed.describe(
            query, key, cu_seq_lens_q, cu_seq_lens_k, _is_causal(module, is_causal), sliding_window
        )
        fused = bias is None and query_sinks is None and not need_weights
        if fused and _packed.covers(packing, mask):
            output = _packed.attention(
                query, key, value, packing,
                max_seqlen_q=max_length_q, max_seqlen_k=max_length_k, **options,
            )  # fmt: skip
            return output, None
        # A mask that came with the offsets already holds causality and the window.
        within = _packed.visible(packing, by_position=attention_mask is None)
        mask = within if mask is None else mask & within
    elif attention_mask is None and query.shape[2] > 1:
        causal = _is_causal(module, is_causal)

    options.update(mask=mask, bias=bias, causal=causal, query_offset=0)
    if query_sinks is None:
        output, weights = attend(query, key, value, need_weights, **options)
    else:
        output, weights = _with_query_sinks(query, key, value, query_sinks, need_weights, options)
    return output.transpose(1, 2).contiguous(), weights


def _with_query_sinks(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor,
    need_weights: bool,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """A sink leaves the keys `sigmoid(lse - sink)` of the weight, so it can be applied after."""
    checks.check_broadcasts("sinks", sinks.shape, (*query.shape[:3], 1))
    output, lse = attention(query, key, value, return_lse=True, **options)
    share = torch.sigmoid(lse[..., None] - sinks)
    if not need_weights:
        return (output * share).to(output.dtype), None
    output, weights = attend(query, key, value, True, **options)
    assert weights is not None
    return (output * share).to(output.dtype), (weights * share).to(weights.dtype)


def _is_causal(module: torch.nn.Module, is_causal: bool | None) -> bool:
    if not takes_fused_masks(type(getattr(module, "config", None))):
        return False  # nothing else reads this architecture's flags, and some are wrong
    return bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)


def _wants_weights(module: torch.nn.Module, training: bool) -> bool:
    """Some models keep `output_attentions` from their layers and collect the weights by hooks."""
    # A checkpointed layer runs again after the collection has ended, and must take the same route.
    if training:
        return getattr(getattr(module, "config", None), "output_attentions", False)
    if torch.compiler.is_compiling() and not _active_collector.compiling:
        return False
    collecting = _active_collector.get()
    return bool(collecting) and any(name.endswith("attentions") for name in collecting)


def _refuse_if_it_matters(module: torch.nn.Module, name: str, argument: Any) -> None:
    """Models pass on whatever keywords they were given, so being unknown is not enough."""
    if (
        name in _KEY_SELECTORS
        or (isinstance(argument, Tensor) and (argument.is_floating_point() or "mask" in name))
        or name.endswith("_mod")
        or eager_attention_reads(type(module), name)
    ):
        raise ValueError(
            f"{type(module).__name__} passed {name} to its attention, and fasterattn cannot apply "
            'it; load this model with attn_implementation="eager"'
        )
