"""What the caller of a model asked of its attention, for the layers that are never told."""

import threading
from typing import NamedTuple

from torch import Tensor

from fasterattn._adapters.unpadded.tokens import Tokens
from fasterattn._core.settings import Settings

NAME = "fasterattn"


class Offsets(NamedTuple):
    """Of the sequences of a packed batch."""

    query_starts: Tensor
    key_starts: Tensor
    tokens: tuple[int, ...]  # B and L of the text that they describe
    are_several: Tensor | bool  # a graph does not know


class Unpadding(NamedTuple):
    tokens: Tokens | None  # those that the model's own layers compute, unless that is all
    read: Tensor | None  # [B, L]: what its head reads, which the models within it must compute


PADDED = Unpadding(None, None)  # for the models within it too


class Call(NamedTuple):
    """Of the innermost model that is running."""

    settings: Settings  # for a layer that was added after `convert`
    follows_flags: bool  # see `Place`
    wants_weights: bool
    keywords: tuple[str, ...]  # the names that came with the batch
    offsets: Offsets | None  # for the model's own layers
    handed_down: Offsets | None  # for the models within it that read the text
    is_transformers: bool  # and so any positions that it hands down are its own, not a collator's
    mask: Tensor | dict[str, Tensor] | None  # its `attention_mask`
    unpadding: Unpadding | None


class _Running(threading.local):
    call: Call | None = None
    generating: object = None  # the config of a model whose own `generate` is running


running = _Running()  # the compiler can trace this, but not a ContextVar
