"""What the caller of a model asked of its attention, for the layers that are never told.

Many architectures drop keywords on the way down, and transformers has no hook for a model that was
loaded by name. So the entry to a model is wrapped, and does nothing unless the model is ours.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from fasterattn.huggingface._other_layers import check_packable

NAME = "fasterattn"
# The keyword under which a model that selects blocks of keys hands its own mask to its layers.
MODEL_MASK = "fasterattn_model_mask"


class Call(NamedTuple):
    wants_weights: bool = False
    offsets: tuple[Any, Any] | None = None  # cu_seq_lens_q and cu_seq_lens_k
    tokens: tuple[int, ...] | None = None  # B and L of the input that the offsets describe
    records_gradients: bool = True


class _Running(threading.local):
    call = Call()


running = _Running()  # the compiler can trace this, but not a ContextVar


def may_run_again() -> bool:
    """Whether activation checkpointing may repeat this layer after the model's call has ended."""
    if torch.compiler.is_compiling():  # it repeats the graph, not the Python
        return False
    if not torch.is_grad_enabled():  # as in the reentrant kind
        return running.call.records_gradients
    try:  # the other kind works through these hooks, and torch tells of them in no other way
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


@functools.cache
def watch_models() -> None:
    """Wraps both ways into a model: peft skips `__call__`, and accelerate the class's `forward`."""
    choose_implementation = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose_implementation)
    def choose_and_watch(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> str:
        name = choose_implementation(model, *arguments, **keywords)
        if name == NAME:
            _watch_forward(next(cls for cls in type(model).__mro__ if "forward" in vars(cls)))
        return name

    PreTrainedModel.get_correct_attn_implementation = choose_and_watch  # type: ignore[method-assign,assignment]
    PreTrainedModel.__call__ = _watched(_call_module)  # type: ignore[method-assign]


def _call_module(model: PreTrainedModel, /, *arguments: Any, **keywords: Any) -> Any:
    return super(PreTrainedModel, model).__call__(*arguments, **keywords)


@functools.cache
def _watch_forward(cls: Any) -> None:
    if cls is not torch.nn.Module:
        cls.forward = functools.wraps(cls.forward)(_watched(cls.forward))


def _watched(function: Callable[..., Any]) -> Callable[..., Any]:
    def watched(model: PreTrainedModel, /, *arguments: Any, **keywords: Any) -> Any:
        config = model.config.__dict__  # a config's own attribute lookup is slow
        if config.get("_attn_implementation_internal") != NAME:
            return function(model, *arguments, **keywords)
        if "index_block_size" in config and model.is_backend_compatible():
            positional = arguments[1] if len(arguments) > 1 else None
            keywords[MODEL_MASK] = keywords.get("attention_mask", positional)
        outer = running.call
        call = _describe(outer, config.get("_output_attentions", False), arguments, keywords)
        if call is outer:
            return function(model, *arguments, **keywords)
        if call.offsets is not None:
            check_packable(model, keywords)
        running.call = call
        try:
            return function(model, *arguments, **keywords)
        finally:
            running.call = outer

    return watched


def _describe(
    outer: Call, weights_by_default: bool, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Call:
    """A model within another inherits what it is not told; the offsets only if it reads text."""
    wants_weights = keywords.get("output_attentions")
    if wants_weights is None:
        wants_weights = outer.wants_weights or weights_by_default
    query_starts, key_starts = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    is_packed = query_starts is not None or key_starts is not None
    if not (is_packed or wants_weights or outer.wants_weights or outer.offsets):
        return outer

    offsets, tokens = None, _tokens(arguments, keywords)
    if is_packed:
        offsets = query_starts, key_starts
    elif tokens is not None:
        offsets = outer.offsets
    if offsets and outer.offsets and offsets[0] is outer.offsets[0]:
        tokens = outer.tokens
    return Call(bool(wants_weights), offsets, tokens, torch.is_grad_enabled())


def _tokens(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[int, ...] | None:
    """B and L of the text that a model is given, if any."""
    ids = arguments[0] if arguments else keywords.get("input_ids")
    if isinstance(ids, Tensor) and not ids.is_floating_point():
        return tuple(ids.shape[:2])
    embeddings = keywords.get("inputs_embeds")
    return None if embeddings is None else tuple(embeddings.shape[:2])
