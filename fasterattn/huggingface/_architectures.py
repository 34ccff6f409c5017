"""What an architecture expects of an attention implementation, judged from its classes.

transformers accepts any registered name for any model and leaves the mask to the implementation,
although much model code reads that mask itself.
"""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

_COMMON_BASES = {*PreTrainedModel.__mro__, *GenerationMixin.__mro__}


@torch.compiler.assume_constant_result
def relies_on_causal_flags(config_class: type) -> bool:
    """Whether the architecture declares that it runs on kernels that are told, not shown, what
    is causal. Gemma 2 and GPT-OSS opt out of SDPA only because it lacks their options."""
    return _relies_on_causal_flags(config_class)


@torch.compiler.assume_constant_result
def takes_fused_masks(config_class: type) -> bool:
    """Whether masks may be bool, or be left out where the layer's `is_causal` says it all.

    If not, it gets eager attention's masks, which cost time and are right for any architecture.
    """
    return _takes_fused_masks(config_class)


@torch.compiler.assume_constant_result
def has_own_attention(config_class: type) -> bool:
    """Whether the architecture never calls a registered attention function."""
    return _has_own_attention(config_class)


@torch.compiler.assume_constant_result
def eager_attention_reads(layer_class: type, keyword: str) -> bool:
    """Whether an eager attention function of `layer_class` takes or looks up that keyword."""
    return keyword in _eager_keywords(layer_class)


@torch.compiler.assume_constant_result
def only_passes_on(layer_class: type, keyword: str) -> bool:
    """Whether the layer's code never names the keyword, which then came with the batch."""
    return is_attention_layer(layer_class) and keyword not in _layer_strings(layer_class)


def calls_interface(cls: type) -> bool:
    """Whether the code of `cls`, or of a model or layer that it extends, looks up attention."""
    return any("ALL_ATTENTION_FUNCTIONS" in namespace for namespace in _namespaces(cls))


@functools.cache
def is_attention_layer(cls: type) -> bool:
    """Whether a method of `cls` looks up the attention function."""
    return any("ALL_ATTENTION_FUNCTIONS" in code.co_names for code in _methods(cls))


@functools.cache
def _relies_on_causal_flags(config_class: type) -> bool:
    return all(
        model._supports_sdpa or (model._supports_flash_attn and model._supports_attention_backend)
        for model in _models_of(config_class)
    )


@functools.cache
def _takes_fused_masks(config_class: type) -> bool:
    return (
        _relies_on_causal_flags(config_class)
        and not _has_own_attention(config_class)
        and not any(map(_asks_if_it_runs_on_sdpa, _models_of(config_class)))
    )


def _asks_if_it_runs_on_sdpa(model: type) -> bool:
    """Code that makes up for a skipped mask only under the name "sdpa" would not do so for ours.

    Gemma 4 has some, and no flag shows it. A false alarm only brings eager attention's masks.
    """
    members = [
        member
        for namespace in _namespaces(model)
        for member in list(namespace.values())
        if inspect.isfunction(member) or inspect.isclass(member)
        if member.__module__ == namespace["__name__"]
    ]
    classes = [model, *filter(inspect.isclass, members)]
    codes = [*_codes(members), *(code for cls in classes for code in _methods(cls))]
    return any(
        "_attn_implementation" in code.co_names and "sdpa" in _strings(code.co_consts)
        for code in codes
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
        if base not in _COMMON_BASES and base.__module__ in sys.modules
    ]


def _methods(cls: type) -> list[CodeType]:
    bases = [base for base in cls.__mro__ if base not in _COMMON_BASES]
    return _codes(member for base in bases for member in vars(base).values())


def _codes(members: Iterable[Any]) -> list[CodeType]:
    """The compiled code of those that are functions. Unlike their source, it is always there."""
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    return [function.__code__ for function in functions if inspect.isfunction(function)]


def _strings(constants: Iterable[Any]) -> Iterator[str]:
    """The strings among a function's constants, which include the keywords that it passes."""
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)


@functools.cache
def _layer_strings(layer_class: type) -> frozenset[str]:
    return frozenset(_strings(code.co_consts for code in _methods(layer_class)))


@functools.cache
def _eager_keywords(layer_class: type) -> frozenset[str]:
    """The eager function may have any name, but the layer names it and it takes any keyword."""
    names = {name for code in _methods(layer_class) for name in code.co_names}
    named = _codes(space.get(name) for space in _namespaces(layer_class) for name in names)
    codes = [code for code in named if code.co_flags & inspect.CO_VARKEYWORDS]
    parameters = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] for code in codes]
    return frozenset(_strings([*parameters, *(code.co_consts for code in codes)]))
