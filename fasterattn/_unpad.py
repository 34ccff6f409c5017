"""`unpad=True` for torch's encoder layers and for `fasterattn.layers`.

Each layer packs its own input and pads its own output, so that any code may stand between two.
"""

import math
import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fasterattn import layers, nn
from fasterattn._adapters.stand_in import Arguments, Keywords, StandIn
from fasterattn._adapters.textbook import visible_keys
from fasterattn._adapters.unpadded import attention, switch, tokenwise
from fasterattn._adapters.unpadded.tokens import (
    Tokens,
    can_read,
    first_position,
    if_it_pays,
    is_batch,
)
from fasterattn._core.recomputation import as_in_first_run
from fasterattn._core.strides import unexpanded
from fasterattn._core.torch_internals import may_depend_on_values

_TORCHS = torch.nn.TransformerEncoderLayer
_LAYERS = (_TORCHS, layers.EncoderLayer, layers.DecoderLayer)
_MULTI_HEAD_FORWARDS = torch.nn.MultiheadAttention.forward, nn.MultiheadAttention.forward


class _Transformer(threading.local):
    reads_padding = False  # its decoder attends to the encoder's padded positions


_transformer = _Transformer()


class UnlessTraced:
    """A converted encoder's `use_nested_tensor`. A graph would keep the lengths of one batch."""

    def __bool__(self) -> bool:
        return may_depend_on_values()


def layers_of(model: Module) -> list[Module]:
    return [module for module in model.modules() if isinstance(module, _LAYERS)]


def obstacle(layer: Any) -> str | None:
    base = next(cls for cls in _LAYERS if isinstance(layer, cls))
    for name in ("forward", "_sa_block", "_ff_block"):
        if getattr(type(layer), name, None) is not getattr(base, name, None):
            return f"{type(layer).__name__} has a {name} of its own, which may mix tokens"
    if isinstance(layer, _TORCHS) and type(layer.self_attn).forward not in _MULTI_HEAD_FORWARDS:
        return f"its attention is {type(layer.self_attn).__name__}"
    return next(filter(None, map(tokenwise.obstacle, layer.children())), None)


def turn_on(model: Module) -> None:
    for layer in layers_of(model):
        switch.turn_on(layer, _run_torchs if isinstance(layer, _TORCHS) else _run_ours)
    for module in model.modules():
        if isinstance(module, torch.nn.Transformer):
            switch.turn_on(module, _run_transformer)


def turn_off(model: Module) -> None:
    for module in model.modules():
        if isinstance(module, (*_LAYERS, torch.nn.Transformer)):
            switch.turn_off(module)


def _run_torchs(forward: StandIn, layer: Any, arguments: Arguments, keywords: Keywords) -> Any:
    given = forward.by_name(arguments, keywords)
    source: Any = given.get("src")
    padding = given.get("src_key_padding_mask")
    is_barred = as_in_first_run(layer, _transformer.reads_padding)
    tokens = None
    if not is_barred and can_read(padding) and is_batch(source) and padding.dim() == 2:
        source = source if layer.self_attn.batch_first else source.transpose(0, 1)
        if not padding.requires_grad and ((padding == 0) | _blocked(padding)).all():
            tokens = _tokens_of(layer, source, padding == 0)
    if tokens is None:
        return forward.method(layer)(*arguments, **keywords)
    batch_axis = 0 if layer.self_attn.batch_first else 1
    with attention.within(tokens):
        packed = tokens.pack(source).transpose(0, batch_axis)
        output = forward.run(layer, arguments, keywords, {"src": packed})
    return tokens.unpack(output.transpose(0, batch_axis)).transpose(0, batch_axis).contiguous()


def _run_ours(forward: StandIn, layer: Any, arguments: Arguments, keywords: Keywords) -> Any:
    given = forward.by_name(arguments, keywords)
    x: Any = given.get("x")
    memory: Any = given.get("encoder_output")
    name = "tgt_mask" if layer.has_cross_attention else "mask"
    real, source_mask = _real_tokens(name, given.get(name), x), given.get("src_mask")
    has_rows = getattr(source_mask, "shape", ())[-2:-1] not in ((), (1,))
    tokens = None if real is None or has_rows else _tokens_of(layer, x, real)
    if tokens is None:
        return forward.method(layer)(*arguments, **keywords)
    changes = {"x": tokens.pack(x)}
    real_memory = _real_tokens("src_mask", source_mask, memory)
    memory_tokens = None if real_memory is None else if_it_pays(real_memory)
    if memory_tokens is not None:
        changes["encoder_output"] = memory_tokens.pack(memory)
    with attention.within(tokens, memory_tokens):
        return tokens.unpack(forward.run(layer, arguments, keywords, changes))


def _run_transformer(forward: StandIn, model: Any, arguments: Arguments, keywords: Keywords) -> Any:
    given, before = forward.by_name(arguments, keywords), _transformer.reads_padding
    padding, hidden = given.get("src_key_padding_mask"), given.get("memory_key_padding_mask")
    _transformer.reads_padding = True
    if can_read(padding) and can_read(hidden) and padding.shape == hidden.shape:
        _transformer.reads_padding = not ((padding == 0) | _blocked(hidden)).all()
    try:
        return forward.method(model)(*arguments, **keywords)
    finally:
        _transformer.reads_padding = before


def _tokens_of(layer: Module, x: Tensor, real: Tensor) -> Tokens | None:
    if not switch.is_on(layer) or real.shape != x.shape[:2]:
        return None
    # Running this layer padded would be no mend, as those before it have left the padding out.
    if reason := obstacle(layer):
        raise ValueError(
            f"{type(layer).__name__} has changed, and can no longer be unpadded: {reason}; call "
            "fasterattn.convert(model) again without unpad=True"
        )
    return if_it_pays(real, first_position(real))


def _real_tokens(name: str, mask: Any, x: Any) -> Tensor | None:
    """`[B, L]`: those that some query sees. None unless the rest can only be padding."""
    if not (can_read(mask) and is_batch(x) and mask.dim() in (3, 4)):
        return None
    visible: Any = visible_keys(name, mask)
    if (len(visible), visible.shape[-1]) != x.shape[:2]:
        return None
    visible = unexpanded(visible if mask.dim() == 4 else visible[:, None])
    real = visible.any(2).any(1).expand(x.shape[:2])
    if visible.shape[2] == 1:
        return real
    # Where a token may not see itself, one that nothing sees may still be real.
    is_square = visible.shape[2] == visible.shape[3]
    return real if is_square and (visible.diagonal(0, 2, 3) == real[:, None]).all() else None


def _blocked(padding: Tensor) -> Tensor:
    """torch's encoder turns a bool mask into 0 and -inf."""
    return padding if padding.dtype is torch.bool else padding == -math.inf
