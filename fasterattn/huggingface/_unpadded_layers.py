"""Runs one block of a model, or its vocabulary head, on packed tokens.

Each packs its own input and pads its own output. So the code between blocks, the hooks on them and
`output_hidden_states` see the usual shapes, and any block may run padded instead.
"""

from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers import Cache, EncoderDecoderCache

from fasterattn._adapters.stand_in import Arguments, Keywords, StandIn
from fasterattn._adapters.unpadded import attention, switch, tokenwise
from fasterattn._adapters.unpadded.tokens import Tokens
from fasterattn._core.recomputation import as_in_first_run
from fasterattn._core.torch_internals import may_depend_on_values
from fasterattn.huggingface._calls import running

# How many axes each has, of which the first two are the batch and the length.
_BY_TOKEN = {"position_ids": 2, "position_embeddings": 3}
_FOR_ATTENTION = ("attention_mask", "position_bias")  # these stay as they are


class _PaddedCache:
    """Stands for a cache while a block runs. What it stores is padded, as later steps expect."""

    def __init__(self, cache: Cache, tokens: Tokens) -> None:
        self.cache, self.tokens = cache, tokens

    def __getattr__(self, name: str) -> Any:
        return getattr(self.cache, name)

    def update(self, keys: Tensor, values: Tensor, *others: Any, **keywords: Any) -> Any:
        """The results are packed again, unless the cache holds more than these tokens."""
        tokens = self.tokens
        held = self.cache.update(
            tokens.unpack_heads(keys), tokens.unpack_heads(values), *others, **keywords
        )
        return tuple(map(tokens.pack_heads, held)) if held[0].shape[2] == tokens.shape[1] else held


def run_layer(forward: StandIn, layer: Module, arguments: Arguments, keywords: Keywords) -> Any:
    tokens = _tokens_for(layer)
    changes = tokens and _packed(forward.names, forward.by_name(arguments, keywords), tokens)
    if tokens is None or not changes:
        return forward.method(layer)(*arguments, **keywords)
    with attention.within(tokens):
        output = forward.run(layer, arguments, keywords, changes)
    if isinstance(output, Tensor):
        return tokens.unpack(output)
    return (tokens.unpack(output[0]), *output[1:])


def run_head(forward: StandIn, head: Module, arguments: Arguments, keywords: Keywords) -> Any:
    tokens, method = _tokens_for(head), forward.method(head)
    if tokens is None or keywords or len(arguments) != 1 or not tokens.fit(arguments[0]):
        return method(*arguments, **keywords)
    if tokenwise.obstacle(head):
        return method(*arguments)
    return tokens.unpack(method(tokens.pack(arguments[0])))


def _tokens_for(module: Module) -> Tokens | None:
    if not may_depend_on_values():
        return None
    unpadding = running.call.unpadding if running.call and switch.is_on(module) else None
    return as_in_first_run(module, unpadding.tokens if unpadding else None)


def _packed(parameters: tuple[str, ...], given: Keywords, tokens: Tokens) -> Keywords | None:
    """The arguments that change; None if the block has one that we cannot place."""
    if not parameters or not tokens.fit(hidden := given.pop(parameters[0], None)):
        return None
    changes: Keywords = {}
    for name, argument in given.items():
        parts = argument if isinstance(argument, tuple) else (argument,)
        if argument is None or name in _FOR_ATTENTION:
            continue
        if name in _BY_TOKEN:
            if not all(_is_by_token(x, _BY_TOKEN[name], tokens) for x in parts):
                return None
            changes[name] = (
                tuple(map(tokens.pack, parts)) if parts is argument else tokens.pack(argument)
            )
        elif name == "cache_position" and _is_by_token(argument[None], 2, tokens):
            changes[name] = tokens.pack(argument[None])[0]
        elif isinstance(argument, Cache) and not isinstance(argument, EncoderDecoderCache):
            changes[name] = _PaddedCache(argument, tokens)
        elif name in parameters and not isinstance(argument, int | float | str):
            return None
    return changes | {parameters[0]: tokens.pack(hidden)}


def _is_by_token(x: Any, axes: int, tokens: Tokens) -> bool:
    batch, length = tokens.shape
    return (
        isinstance(x, Tensor) and x.dim() == axes and x.shape[:2] in ((1, length), (batch, length))
    )
