"""The mask function that transformers calls once for each forward pass."""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, eager_mask, sdpa_mask

from fasterattn.huggingface import _packed
from fasterattn.huggingface._architectures import (
    has_own_attention,
    relies_on_causal_flags,
    takes_fused_masks,
)
from fasterattn.huggingface._calls import running


def make_mask(*arguments: Any, config: Any = None, **options: Any) -> Tensor | None:
    """A truthful 4-D mask, or None, in the form that the model's own code can read.

    Plain padding comes as a view with stride 0 along the queries, and plain causality as None.
    """
    if has_own_attention(type(config)):
        if not torch.compiler.is_compiling():
            warnings.warn(
                f"{config.model_type} models do not call transformers' attention interface, so "
                "this one runs its own attention, not fasterattn's",
                stacklevel=1,
            )
        return eager_mask(*arguments, config=config, **options)

    # A composite model may make the mask for its parts.
    parts = [getattr(config, name, None) for name in getattr(config, "sub_configs", ())]
    classes = [type(each) for each in (config, *parts)]
    make = sdpa_mask if all(takes_fused_masks(each) for each in classes) else eager_mask
    # With no mask, a layer follows its own flag: one that nothing else reads, or that the caller
    # has overruled with `is_causal=False`, which transformers notes in the config.
    if options.get("allow_is_bidirectional_skip"):
        has_true_flags = all(relies_on_causal_flags(each) for each in classes)
        is_overruled = not getattr(config, "is_causal", True)
        options["allow_is_bidirectional_skip"] = has_true_flags and not is_overruled
    if running.call.offsets is not None and _is_chunked(config, options):
        options["mask_function"] = _chunks_within_sequences(running.call.offsets[0], options)

    if options.get("mask_function") is bidirectional_mask_function and "q_length" in options:
        queries, options["q_length"] = options["q_length"], 1
        row = make(*arguments, config=config, **options)
        return None if row is None else row.expand(-1, -1, queries, -1)
    return make(*arguments, config=config, **options)


def _is_chunked(config: Any, options: dict[str, Any]) -> bool:
    size = getattr(config, "attention_chunk_size", None)
    return size is not None and size == options.get("local_size")


def _chunks_within_sequences(starts: Tensor, options: dict[str, Any]) -> Any:
    """transformers counts Llama 4's chunks from the start of the row if there is a cache."""
    batch, length = options["batch_size"], options["q_length"]
    if options["kv_length"] != length or options.get("use_vmap"):
        raise ValueError(
            "fasterattn cannot place the chunks of packed sequences after a filled cache, or under "
            "a mask function of the model's own; pad the batch instead of packing it"
        )
    starts = _packed.checked_offsets("q", starts, options["device"])
    tokens, sequence = _packed.locate(starts, batch, length)
    chunk_start = tokens - (tokens - starts[sequence]) % options["local_size"]

    def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (chunk_start[row, query] == chunk_start[row, key])

    return is_visible
