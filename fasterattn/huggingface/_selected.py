"""Layers that choose their own keys, and pass `indices` or `block_indices`."""

from typing import Any

import torch
from torch import Tensor

from fasterattn.huggingface._calls import Call
from fasterattn.huggingface._keywords import check_unused, refusal


def by_key(
    module: torch.nn.Module, indices: Any, query: Tensor, key: Tensor, call: Call | None
) -> dict[str, Any]:
    """The options of `attention`. DeepSeek V3.2 and its kin share `[B, L, n]` among the heads.

    A batch may have a key of this name too. Then its shape must say that it lists no keys.
    """
    shape = list(indices.shape) if isinstance(indices, Tensor) else []
    lists_keys = len(shape) in (3, 4) and shape[-2] == query.shape[2]
    if lists_keys == (call is not None and "indices" in call.keywords):
        raise refusal(module, "indices")
    if not lists_keys:
        check_unused(module, {"indices": indices}, call)
        return {}
    return {
        "indices": indices[:, None] if indices.dim() == 3 else indices,
        "query_offset": key.shape[2] - query.shape[2],  # hides no key that a cache holds
    }


def by_block(
    module: torch.nn.Module,
    block_indices: Tensor,
    keys: int,
    mask: Tensor | None,
    positions: Tensor | None,
    call: Call | None,
) -> dict[str, Any]:
    """The options of `attention` for MiniMax M3, whose layers pass no mask.

    A block may hold later tokens, padding and a cache's empty slots. `positions` tell of the first
    and the last, and only the model's own mask tells of the padding.
    """
    block_size = getattr(getattr(module, "config", None), "index_block_size", None)
    if block_size is None:
        raise refusal(module, "block_indices")
    options = {"indices": block_indices, "index_block_size": block_size}
    if positions is None:
        return options
    if call is None:
        raise ValueError(
            f"{type(module).__name__} passed block_indices, and fasterattn cannot tell which keys "
            "are padding; call the whole model, not this layer alone"
        )
    slots = torch.arange(keys, device=positions.device)
    if mask is None:
        mask = _real_keys(call.mask, slots)
    if len(positions) == keys:
        return options | {"mask": mask, "causal": True}
    earlier = slots <= positions[:, None]  # a cache's length may be known only on the device
    return options | {"mask": earlier if mask is None else mask & earlier, "causal": False}


def _real_keys(model_mask: Tensor | dict[str, Tensor] | None, slots: Tensor) -> Tensor | None:
    """`[B, 1, 1, S]`: False at padding. Past the last token, it is anything."""
    if model_mask is None:
        return None
    if isinstance(model_mask, dict):  # from `generate`: running counts of tokens, right-aligned
        counts = model_mask["indexed_attention"].to(slots.device)
        is_real, slots = counts.diff() > 0, slots - counts[0, 0]
    else:
        is_real = model_mask.to(slots.device, torch.bool)
    return is_real[:, None, None, slots.clamp(max=is_real.shape[1] - 1)]
