"""The mask function that transformers calls once for each forward pass."""

from typing import Any

from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, eager_mask, sdpa_mask

from fasterattn.huggingface import _packed
from fasterattn.huggingface._architectures import FUSED_MASKS, has
from fasterattn.huggingface._calls import running


def make_mask(*arguments: Any, config: Any = None, **options: Any) -> Tensor | None:
    """A truthful 4-D mask, or None, in the form that the model's own code can read.

    With fused masks, plain padding has stride 0 along the queries, and plain causality is None.
    """
    # With no mask, a layer follows its own flag, which the caller may have overruled with
    # `is_causal=False`. transformers notes that in the config.
    if not getattr(config, "is_causal", True):
        options["allow_is_bidirectional_skip"] = False
    offsets = running.call and running.call.handed_down
    if offsets and _is_chunked(config, options):
        options["mask_function"] = _chunks_within_sequences(offsets.query_starts, options)

    # A composite model may make the mask for its text.
    text_config = getattr(config, "text_config", None) or config
    is_fused = has(type(config), FUSED_MASKS) and has(type(text_config), FUSED_MASKS)
    if not is_fused or (running.call and not running.call.follows_flags):
        return eager_mask(*arguments, config=config, **options)
    if options.get("mask_function") is bidirectional_mask_function and "q_length" in options:
        queries, options["q_length"] = options["q_length"], 1
        row = sdpa_mask(*arguments, config=config, **options)
        return None if row is None else row.expand(-1, -1, queries, -1)
    return sdpa_mask(*arguments, config=config, **options)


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
    starts = starts.to(options["device"])
    tokens, sequence = _packed.locate(starts, batch, length)
    chunk_start = tokens - (tokens - starts[sequence]) % options["local_size"]

    def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (chunk_start[row, query] == chunk_start[row, key])

    return is_visible
