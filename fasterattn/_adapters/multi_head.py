"""The arithmetic of `torch.nn.MultiheadAttention`, for the module and for torch's function."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fasterattn._adapters.blocking_masks import compact_copy, mask_and_bias
from fasterattn._adapters.unpadded import attention as unpadded
from fasterattn._core import checks
from fasterattn._core.fx import leaf
from fasterattn._core.settings import Settings


class Layer(NamedTuple):
    """A module's parameters and settings, each read once: a parametrization runs at each read."""

    heads: int
    in_weights: tuple[Tensor, ...]  # of the query, the key and the value; or one that stacks them
    in_bias: Tensor | None
    out_weight: Tensor
    out_bias: Tensor | None
    bias_k: Tensor | None
    bias_v: Tensor | None
    add_zero_attn: bool
    dropout: float
    settings: Settings
    batch_first: bool = False
    operands: unpadded.Operands | None = None  # if they are packed, which says what is padding
    static_k: Tensor | None = None  # `[B * H, S, head_dim]`, in place of the projected key
    static_v: Tensor | None = None


def forward(
    layer: Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None,
    need_weights: bool,
    attn_mask: Tensor | None,
    average_attn_weights: bool,
    is_causal: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the weights after dropout unless `need_weights` is False."""
    _check_inputs(layer, query, key, value)
    batched = query.dim() == 3
    query, key, value = (_split_heads(layer, x) for x in _project(layer, query, key, value))
    if layer.static_k is not None:
        key = layer.static_k.unflatten(0, query.shape[:2])
    if layer.static_v is not None:
        value = layer.static_v.unflatten(0, query.shape[:2])

    scores_shape = (*query.shape[:3], key.shape[2])
    if layer.operands is not None:
        key_padding_mask = ~layer.operands.queries.real.to(query.device)
        batch, length = key_padding_mask.shape
        scores_shape = (batch, layer.heads, length, length)
    if attn_mask is not None:
        checks.check_tensor("attn_mask", attn_mask)
    # torch hands `attn_mask` itself to SDPA only here. Elsewhere the hint does not stand in for
    # it, and backward does not read it, so that callers may edit it.
    is_handed_on = key_padding_mask is None and not need_weights
    causal = bool(is_causal) and (attn_mask is None or is_handed_on)
    keys = scores_shape[3] + (layer.bias_k is not None) + layer.add_zero_attn
    if causal and attn_mask is None and keys != scores_shape[3]:  # all rows see the extra keys
        attn_mask, causal = query.new_ones(scores_shape[2:], dtype=torch.bool).triu(1), False
    mask, bias = mask_and_bias(
        None if causal else attn_mask, key_padding_mask, query, scores_shape, keys
    )
    operands = layer.operands
    if operands is not None and keys != scores_shape[3]:  # each row needs its own
        key, value = map(operands.queries.unpack_heads, (key, value))
        operands = operands._replace(keys=None)
    key, value = _with_extra_keys(layer, key, value)
    if bias is not None and not is_handed_on and _has_backward(query, key, value, bias):
        bias = compact_copy(bias)
    output, weights = unpadded.attend(
        operands, query, key, value, need_weights, dropout_p=layer.dropout,
        mask=mask, bias=bias, causal=causal, query_offset=0, **layer.settings._asdict(),
    )  # fmt: skip

    if weights is not None:
        weights = weights.mean(1) if average_attn_weights else weights
        weights = weights if batched else weights.squeeze(0)
    tokens = output.transpose(1, 2) if layer.batch_first else output.permute(2, 0, 1, 3)
    if not batched:
        tokens = tokens.squeeze(0 if layer.batch_first else 1)
    return functional.linear(tokens.flatten(-2), layer.out_weight, layer.out_bias), weights


@leaf
def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
    **settings: Any,
) -> tuple[Tensor, Tensor | None]:
    """The function of this name in `torch.nn.functional`, plus the fields of `Settings`."""
    separate = q_proj_weight, k_proj_weight, v_proj_weight
    layer = Layer(
        num_heads, separate if use_separate_proj_weight else (in_proj_weight,), in_proj_bias,
        out_proj_weight, out_proj_bias, bias_k, bias_v, add_zero_attn,
        dropout_p if training else 0.0, Settings(**settings),
        static_k=static_k, static_v=static_v,
    )  # fmt: skip
    return forward(
        layer, query, key, value, key_padding_mask,
        need_weights, attn_mask, average_attn_weights, is_causal,
    )  # fmt: skip


def _check_inputs(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> None:
    batch_axis = 0 if layer.batch_first else 1
    for n, (name, x) in enumerate((("query", query), ("key", key), ("value", value))):
        checks.check_tensor(name, x)
        features = layer.in_weights[n % len(layer.in_weights)].shape[-1]
        if x.dim() not in (2, 3) or x.shape[-1] != features:
            axes = "batch, length" if layer.batch_first else "length, batch"
            raise ValueError(
                f"{name} has shape {list(x.shape)}, expected [{axes}, {features}] or "
                f"[length, {features}]"
            )
        if x.dim() != query.dim() or (
            x.dim() == 3 and x.shape[batch_axis] != query.shape[batch_axis]
        ):
            raise ValueError(
                f"{name} has shape {list(x.shape)}, expected the rank and the batch size of "
                f"the query, {list(query.shape)} (batch_first is {layer.batch_first})"
            )


def _project(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    weights, bias = layer.in_weights, layer.in_bias
    if len(weights) == 1:
        if query is key is value:
            return functional.linear(query, weights[0], bias).chunk(3, -1)
        weights = weights[0].chunk(3)
    biases = (None,) * 3 if bias is None else bias.chunk(3)
    return tuple(map(functional.linear, (query, key, value), weights, biases))


def _split_heads(layer: Layer, projected: Tensor) -> Tensor:
    """A `[B, H, length, head_dim]` view."""
    *tokens, width = projected.shape  # the TorchScript exporter fixes these in `unflatten`
    heads = projected.view(*tokens, layer.heads, width // layer.heads)
    if heads.dim() == 3:
        return heads[None].transpose(1, 2)
    return heads.transpose(1, 2) if layer.batch_first else heads.permute(1, 2, 0, 3)


def _with_extra_keys(layer: Layer, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    if layer.bias_k is not None and layer.bias_v is not None:
        shape = (key.shape[0], -1, -1, -1)
        key = torch.cat([key, _split_heads(layer, layer.bias_k).expand(shape)], 2)
        value = torch.cat([value, _split_heads(layer, layer.bias_v).expand(shape)], 2)
    if layer.add_zero_attn:
        key, value = functional.pad(key, (0, 0, 0, 1)), functional.pad(value, (0, 0, 0, 1))
    return key, value


def _has_backward(*inputs: Tensor) -> bool:
    """A trace may have one later, and must be the same graph with gradients and without."""
    is_learned = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    return is_learned or torch.jit.is_tracing()
