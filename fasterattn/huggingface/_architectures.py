"""What an architecture expects of an attention implementation, judged from its classes.

transformers accepts any registered name for any model and leaves the mask to the implementation,
although much model code reads that mask itself.
"""

import functools
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

# Code that makes up for a skipped mask only under the name "sdpa" would not do so for ours.
_TESTS_FOR_SDPA = re.compile(r'_attn_implementation (==|!=|in|not in) [^\n]*"sdpa"')
# Gemma 2, GPT-OSS and their kin opt out of SDPA only because it lacks these options.
_BEYOND_SDPA = re.compile(r"\b(softcap|s_aux)=")


@torch.compiler.assume_constant_result
def takes_fused_masks(config_class: type) -> bool:
    """Whether masks may be bool, or be left out where the layer's `is_causal` says it all.

    If not, the architecture is only known to work under eager attention's conventions: additive
    masks, and no causality but the mask's.
    """
    return _takes_fused_masks(config_class)


@torch.compiler.assume_constant_result
def has_own_attention(config_class: type) -> bool:
    """Whether the architecture never calls a registered attention function."""
    return _has_own_attention(config_class)


@torch.compiler.assume_constant_result
def eager_attention_reads(layer_class: type, argument: str) -> bool:
    """Whether the eager attention function beside `layer_class` has a parameter of that name."""
    return argument in _eager_parameters(layer_class)


def calls_interface(cls: type) -> bool:
    """Whether the code of `cls`, or of a model or layer that it extends, looks up attention."""
    return any("ALL_ATTENTION_FUNCTIONS" in namespace for namespace in _namespaces(cls))


@functools.cache
def is_attention_layer(cls: type) -> bool:
    """Whether a method of `cls` looks up the attention function."""
    methods = [
        inspect.unwrap(member)
        for base in cls.__mro__
        if base not in PreTrainedModel.__mro__
        for member in vars(base).values()
        if inspect.isfunction(member)
    ]
    codes = [method.__code__ for method in methods if inspect.isfunction(method)]
    return any("ALL_ATTENTION_FUNCTIONS" in code.co_names for code in codes)


@functools.cache
def _takes_fused_masks(config_class: type) -> bool:
    models = _models_of(config_class)
    return not _has_own_attention(config_class) and all(map(_is_written_for_fused_masks, models))


def _is_written_for_fused_masks(model: type[PreTrainedModel]) -> bool:
    source = "".join(_source(namespace["__name__"]) for namespace in _namespaces(model))
    if _TESTS_FOR_SDPA.search(source):
        return False
    return model._supports_sdpa or (
        model._supports_flash_attn and bool(_BEYOND_SDPA.search(source))
    )


@functools.cache
def _has_own_attention(config_class: type) -> bool:
    models = _models_of(config_class)
    return bool(models) and not any(
        calls_interface(model) or model._supports_attention_backend for model in models
    )


def _models_of(config_class: type) -> list[type[PreTrainedModel]]:
    """The loaded model classes that are built from such a config, or else from its neighbours."""
    models = [model for model in _subclasses(PreTrainedModel) if model.config_class is not None]
    for cls in config_class.__mro__:
        if cls is PreTrainedConfig or not issubclass(cls, PreTrainedConfig):
            continue
        exact = [model for model in models if model.config_class is cls]
        beside = [model for model in models if model.config_class.__module__ == cls.__module__]
        if exact or beside:
            return exact or beside
    return []


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _namespaces(cls: type) -> list[dict[str, Any]]:
    """The globals of the files that define `cls` and its bases, transformers' own bases aside."""
    return [
        vars(sys.modules[base.__module__])
        for base in cls.__mro__
        if base not in PreTrainedModel.__mro__ and base.__module__ in sys.modules
    ]


@functools.cache
def _eager_parameters(layer_class: type) -> frozenset[str]:
    functions = [namespace.get("eager_attention_forward") for namespace in _namespaces(layer_class)]
    return frozenset(
        name
        for function in functions
        if callable(function)
        for name in inspect.signature(function).parameters
    )


@functools.cache
def _source(module_name: str) -> str:
    try:
        return inspect.getsource(sys.modules[module_name])
    except (KeyError, OSError, TypeError):  # defined in a notebook or at a prompt
        return ""
