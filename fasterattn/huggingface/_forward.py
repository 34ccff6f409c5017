"""The attention function that transformers calls in each layer."""

from typing import Any

import torch
from torch import Tensor

from fasterattn._adapters import witness
from fasterattn._adapters.common import require
from fasterattn._adapters.unpadded import attention as unpadded
from fasterattn._core import checks
from fasterattn._core.recomputation import as_in_first_run
from fasterattn._core.settings import EXACT
from fasterattn._functional.attention import attention
from fasterattn.huggingface import _keywords, _packed, _packed_checks, _selected, _weights
from fasterattn.huggingface._calls import NAME, running
from fasterattn.huggingface._narrow import for_the_kernels
from fasterattn.huggingface._places import place_of, settings_of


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
    witness.attends(module)
    need_weights = bool(output_attentions) or _weights.are_wanted(running.call)
    settings = settings_of(module, running.call.settings if running.call else EXACT)
    call, settings, need_weights, operands = as_in_first_run(
        module, (running.call, settings, need_weights, unpadded.layer.own)
    )
    if others and not _keywords.HARMLESS.issuperset(others):
        _keywords.check_unused(module, others, call)
    if call is None:
        _refuse_unseen_packing(module, cu_seq_lens_q, others.get("position_ids"), attention_mask)
    key, value = for_the_kernels(key, query), for_the_kernels(value, query)
    mask, bias = attention_mask, position_bias
    if mask is not None and getattr(mask, "dtype", None) is not torch.bool:
        checks.check_tensor("attention_mask", mask)
        if not mask.is_floating_point():
            raise TypeError(f"attention_mask must be bool or additive here, got {mask.dtype}")
        bias = mask if bias is None else bias + mask
        mask = None
    queries = query.shape[2] if operands is None else operands.queries.shape[1]
    needs_flag = attention_mask is None and queries > 1  # a tensor under torch.jit.trace
    options: dict[str, Any] = {
        "mask": mask,
        "bias": bias,
        "causal": _is_causal(module, is_causal) if needs_flag else False,
        "query_offset": 0,
        **settings._asdict(),
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux if sinks is None else sinks,
        # Some models pass it in eval too.
        "dropout_p": dropout if dropout and getattr(module, "training", True) else 0.0,
    }
    if indices is not None:
        options |= _selected.by_key(module, indices, query, key, call)
    if block_indices is not None:
        positions = others.get("cache_position")
        options |= _selected.by_block(module, block_indices, key.shape[2], mask, positions, call)
    is_simple = not need_weights and (options["sinks"] is None or options["sinks"].dim() < 2)

    output = weights = None
    # Those of the batch reach every layer that passes its keywords on, whatever its tokens are.
    offsets: Any = call and call.offsets
    is_told = cu_seq_lens_q is not None or cu_seq_lens_k is not None
    if is_told and not (call and "cu_seq_lens_q" in call.keywords):
        offsets = cu_seq_lens_q, cu_seq_lens_k, None
    if offsets:
        causal = _is_causal(module, is_causal)
        packing = _packed.describe(
            query, key, offsets[0], offsets[1], offsets[2], causal, sliding_window
        )
        if "indices" in options:
            _packed_checks.require_own_keys(packing, options, module)
        else:
            is_fused = is_simple and position_bias is None
            if is_fused and _packed_checks.covers(packing, attention_mask):
                longest = max_length_q, max_length_k
                output = _packed.attention(query, key, value, packing, longest, options)
            if output is None:
                # A mask that came with the offsets already holds causality and the window.
                within = _packed.visible(packing, by_position=attention_mask is None)
                options.update(mask=within if mask is None else mask & within, causal=False)

    if operands is not None:
        if key.shape[2] != operands.queries.count:  # they came from a cache that holds more
            operands = operands._replace(keys=None)
        if is_simple and "indices" not in options:
            window = _packed.window_of(_is_causal(module, is_causal), sliding_window)
            output = unpadded.attend_packed(operands, query, key, value, options, window)
        if output is not None:
            return output.transpose(1, 2).contiguous(), None
        query, key, value = operands.unpack(query, key, value)

    if output is None:
        if is_simple:
            output = attention(query, key, value, **options)
        else:
            output, weights = _weights.attend_with_sinks(
                module, query, key, value, need_weights, **options
            )
        output = output.transpose(1, 2)
        output = output.contiguous() if operands is None else operands.queries.pack(output)
    return output, weights


def _is_causal(module: torch.nn.Module, is_causal: bool | None) -> bool:
    """What the call says, or else what the model's own implementation would do."""
    if is_causal is not None:
        return bool(is_causal)
    place = place_of(module)
    return (place is None or place.follows_flags) and bool(getattr(module, "is_causal", True))


def _refuse_unseen_packing(
    module: torch.nn.Module, starts: Tensor | None, positions: Any, mask: Tensor | None
) -> None:
    """A model whose config was given our name by hand has no entry to check its batch."""
    config = getattr(module, "config", None)
    if place_of(module) is None and getattr(config, "_attn_implementation", None) == NAME:
        is_packed = torch.tensor(starts is not None)
        if mask is None and isinstance(positions, Tensor):
            is_packed = is_packed | (positions.diff() < 1).any()
        require(~is_packed, "call fasterattn.convert(model) before you give it a packed batch")
