"""The regression cases for a function with the signature of torch's SDPA."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Draw = Callable[..., Tensor]  # normal values of the given sizes


class Case(NamedTuple):
    """A case tries one thing where it can, so that a refusal of that costs no other coverage."""

    queries: int = 67  # past tiles of 16, 32 and 64
    keys: int = 67
    features: int = 64
    value_features: int | None = None
    batch: int = 2
    heads: int = 2
    key_heads: int | None = None
    is_causal: bool = False
    scale: float | None = None
    mask: Callable[[Draw, "Case"], Tensor] | None = None
    learns_mask: bool = False
    query_gain: int = 1
    layout: Callable[[Tensor], Tensor] = Tensor.contiguous


def _shared_mask(draw: Draw, case: Case) -> Tensor:
    return draw(case.queries, case.keys) > 0


def _full_mask(draw: Draw, case: Case) -> Tensor:
    return _bias(draw, case) > 0


def _padding(draw: Draw, case: Case) -> Tensor:
    """[2, 1, 1, S]. Left padding hides whole tiles before a running maximum has any value."""
    keys = torch.arange(case.keys, device="cpu")
    return torch.stack([keys < case.keys - 20, keys >= case.keys - 20])[:, None, None]


def _hidden_rows(draw: Draw, case: Case) -> Tensor:
    mask = _full_mask(draw, case)
    mask[:, :, ::11] = False
    return mask


def _bias(draw: Draw, case: Case) -> Tensor:
    return draw(case.batch, case.heads, case.queries, case.keys)


def _shared_bias(draw: Draw, case: Case) -> Tensor:
    return draw(1, case.heads, case.queries, case.keys)


def _bias_with_holes(draw: Draw, case: Case) -> Tensor:
    return _bias(draw, case).masked_fill(~_full_mask(draw, case), -math.inf)


def _bias_with_hidden_rows(draw: Draw, case: Case) -> Tensor:
    return _bias(draw, case).masked_fill(~_hidden_rows(draw, case), -math.inf)


def _low_bias(draw: Draw, case: Case) -> Tensor:
    """Every exponential underflows, unless the row's own maximum is subtracted."""
    bias = _bias(draw, case)
    return bias - (800 if bias.dtype is torch.float64 else 120)


def _tokens_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _features_first(tensor: Tensor) -> Tensor:
    return tensor.mT.contiguous().mT


def _among_nan(tensor: Tensor) -> Tensor:
    """A slice of a longer buffer, as of a KV cache. Reading past either end shows."""
    return torch.nn.functional.pad(tensor, (0, 0, 8, 8), value=math.nan)[:, :, 8:-8]


CASES = {
    "whole tiles": Case(128, 128),
    "odd lengths": Case(),
    "short": Case(5, 5, heads=8),
    "past 256": Case(257, 257, features=32, batch=1),
    "more keys": Case(19, 1031, features=32, batch=1),
    "more queries": Case(515, 19, features=32, batch=1),
    "decode": Case(1, 301, heads=4),
    "head size 40": Case(features=40),
    "head size 128": Case(features=128, batch=1),
    "narrower values": Case(value_features=32),
    "causal, whole tiles": Case(128, 128, is_causal=True),
    "causal": Case(131, 131, batch=1, is_causal=True),
    "causal, more keys": Case(35, 131, is_causal=True),
    "causal, more queries": Case(131, 35, is_causal=True),
    "scale": Case(scale=0.07),
    "grouped heads": Case(batch=1, heads=6, key_heads=2),
    "one key head": Case(batch=2, heads=3, key_heads=1),
    "grouped decode": Case(1, 131, heads=6, key_heads=2),
    "bool mask": Case(mask=_full_mask),
    "shared bool mask": Case(35, 67, mask=_shared_mask),
    "padding mask": Case(19, 277, mask=_padding),
    "hidden rows": Case(mask=_hidden_rows),
    "float mask": Case(mask=_bias_with_holes),
    "float mask, hidden rows": Case(mask=_bias_with_hidden_rows),
    "learned float mask": Case(mask=_shared_bias, learns_mask=True),
    "large scores": Case(query_gain=40),  # exp overflows float32 from 89
    "low scores": Case(mask=_low_bias),
    "tokens before heads": Case(layout=_tokens_first),
    "features before tokens": Case(layout=_features_first),
    "slices": Case(layout=_among_nan),
}


def inputs(
    case: Case, dtype: torch.dtype, device: torch.device, seed: int
) -> tuple[dict[str, Any], Tensor]:
    """The arguments that differ from SDPA's defaults, and a gradient for the output.

    A seed gives the same values in each call, and leaves torch's own generator alone.
    """
    generator = torch.Generator("cpu").manual_seed(seed)
    # float64 values fill their mantissas, so that a detour through float32 shows.
    drawn = torch.promote_types(dtype, torch.float32)

    def draw(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, dtype=drawn, device="cpu").to(dtype)

    def operand(heads: int, length: int, features: int, gain: int = 1) -> Tensor:
        return case.layout(gain * draw(case.batch, heads, length, features).to(device))

    key_heads, width = case.key_heads or case.heads, case.value_features or case.features
    arguments: dict[str, Any] = {
        "query": operand(case.heads, case.queries, case.features, case.query_gain),
        "key": operand(key_heads, case.keys, case.features),
        "value": operand(key_heads, case.keys, width),
    }
    if case.mask is not None:
        arguments["attn_mask"] = case.mask(draw, case).to(device)
    if case.is_causal:
        arguments["is_causal"] = True
    if case.scale is not None:
        arguments["scale"] = case.scale
    if key_heads != case.heads:
        arguments["enable_gqa"] = True
    return arguments, operand(case.heads, case.queries, width)
