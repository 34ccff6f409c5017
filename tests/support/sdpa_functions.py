"""Functions with the signature of torch's SDPA: correct ones, and ones with a planted fault."""

import math

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import fasterattn


def _scores(query, key, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is None:
        return scores
    is_bool = attn_mask.dtype is torch.bool
    return scores.masked_fill(~attn_mask, -math.inf) if is_bool else scores + attn_mask


def textbook(query, key, value, **options):
    scores = _scores(query, key, **options)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    return weights @ value.repeat_interleave(query.shape[1] // value.shape[1], 1)


def online(query, key, value, *, tile=128, first_max=None, **options):
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = _scores(query.to(wide), key.to(wide), **options)
    value = value.to(wide).repeat_interleave(query.shape[1] // value.shape[1], 1)
    row_max = torch.full_like(scores[..., :1], first_max or torch.finfo(wide).min)
    total, output = 0, 0
    for part, values in zip(scores.split(tile, -1), value.split(tile, -2), strict=True):
        new_max = torch.maximum(row_max, part.detach().amax(-1, keepdim=True))
        weights, decay = (part - new_max).exp(), (row_max - new_max).exp()
        total = total * decay + weights.sum(-1, keepdim=True)
        output, row_max = output * decay + weights @ values, new_max
    return (output / total.masked_fill(total == 0, 1)).to(query.dtype)


def torch_math(*operands, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(*operands, **options)


def torch_flash(*operands, **options):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return sdpa(*operands, **options)


CORRECT = {
    "textbook": textbook,
    "online": online,
    "torch math": torch_math,
    "torch flash": torch_flash,
    "ours": fasterattn.scaled_dot_product_attention,
}


def causal_off_by_one(query, key, value, is_causal=False, **options):
    if is_causal:
        options["attn_mask"] = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(1)
    return sdpa(query, key, value, **options)


def causal_bottom_right(query, key, value, is_causal):
    offset = key.shape[2] - query.shape[2]
    return fasterattn.attention(query, key, value, causal=is_causal, query_offset=offset)


def loses_the_last_keys(query, key, value):
    whole = key.shape[2] // 64 * 64
    return sdpa(query, key[:, :, :whole], value[:, :, :whole])


def loses_the_last_queries(query, key, value):
    whole = torch.arange(query.shape[2])[:, None] < query.shape[2] // 64 * 64
    return sdpa(query, key, value) * whole


def nan_on_a_hidden_row(query, key, value, **options):
    return _scores(query, key, **options).softmax(-1) @ value


def mean_on_a_hidden_row(query, key, value, attn_mask):
    return _scores(query, key).masked_fill(~attn_mask, -1e4).softmax(-1) @ value


def ignores_options(query, key, value, **options):
    return sdpa(query, key, value)


def scales_by_the_values(query, key, value):
    return sdpa(query, key, value, scale=value.shape[-1] ** -0.5)


def deals_heads_in_turn(query, key, value, enable_gqa):
    group = query.shape[1] // key.shape[1]
    return sdpa(query, key.repeat(1, group, 1, 1), value.repeat(1, group, 1, 1))


def ignores_strides(*operands):
    return sdpa(*(x.as_strided(x.shape, x.contiguous().stride()) for x in operands))


def subtracts_no_maximum(query, key, value):
    weights = _scores(query, key).float().exp()
    return (weights / weights.sum(-1, keepdim=True)).to(value.dtype) @ value


def starts_the_maximum_near_zero(*operands, **options):
    return online(*operands, first_max=-1, **options)


def computes_in_less_precision(*operands):
    dtype = operands[0].dtype
    narrower = {torch.float64: torch.float32, torch.float32: torch.float16}
    return sdpa(*(x.to(narrower.get(dtype, torch.float8_e5m2)).to(dtype) for x in operands))


# Each fault of the output, and a case of `fasterattn check --function` that must show it.
WRONG_OUTPUTS = [
    (causal_off_by_one, "causal"),
    (causal_bottom_right, "causal, more keys"),
    (loses_the_last_keys, "odd lengths"),
    (loses_the_last_queries, "odd lengths"),
    (nan_on_a_hidden_row, "hidden rows"),
    (nan_on_a_hidden_row, "float mask, hidden rows"),
    (mean_on_a_hidden_row, "hidden rows"),
    (ignores_options, "scale"),
    (ignores_options, "padding mask"),
    (ignores_options, "float mask"),
    (scales_by_the_values, "narrower values"),
    (deals_heads_in_turn, "grouped heads"),
    (ignores_strides, "tokens before heads"),
    (ignores_strides, "features before tokens"),
    (ignores_strides, "slices"),
    (subtracts_no_maximum, "large scores"),
    (starts_the_maximum_near_zero, "low scores"),
    (computes_in_less_precision, "whole tiles"),
]
