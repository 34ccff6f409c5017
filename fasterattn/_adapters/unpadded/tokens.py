"""The tokens of a padded batch that are computed, and how they are packed into one row."""

from functools import cached_property
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional

from fasterattn._core.torch_internals import may_depend_on_values

# Packing and unpacking cost a layer 2-4% of its time, and more if attention needs padded rows.
_MOST_KEPT = 0.9


class Tokens:
    """The real ones, and any padding whose result is read: that is a query, but still no key."""

    def __init__(self, real: Tensor, kept: Tensor) -> None:
        self.real, self.shape = real, tuple(real.shape)  # [B, L]
        self.index = kept.flatten().nonzero()[:, 0]  # [T], in the flattened batch
        self.count = len(self.index)
        self.are_all_real = kept is real or torch.equal(kept, real)
        self.starts = functional.pad(kept.sum(1).cumsum(0), (1, 0))
        # For each mask and window that the layers have seen: the mask, and whether it says more.
        self.verdicts: dict[object, tuple[Tensor, bool]] = {}

    @cached_property
    def rows(self) -> Tensor:
        return self.index // self.shape[1]

    @cached_property
    def positions(self) -> Tensor:
        return self.index % self.shape[1]

    @cached_property
    def longest(self) -> int:
        return int(self.starts.diff().max())

    @cached_property
    def has_holes(self) -> bool:
        return bool(((self.positions.diff() != 1) & (self.rows.diff() == 0)).any())

    def fit(self, x: object) -> bool:
        return is_batch(x) and x.shape[:2] == self.shape

    def pack(self, padded: Tensor) -> Tensor:
        """`[1, T, ...]` from `[B, L, ...]`, or from `[1, L, ...]` that all rows share."""
        if len(padded) == 1:
            return padded.index_select(1, self.positions.to(padded.device))
        return padded.flatten(0, 1).index_select(0, self.index.to(padded.device))[None]

    def unpack(self, packed: Tensor) -> Tensor:
        """`[B, L, ...]` from `[1, T, ...]`, with zeros for the tokens that were left out."""
        padded = packed.new_zeros(self.real.numel(), *packed.shape[2:])
        padded.index_put_((self.index.to(packed.device),), packed.squeeze(0))
        return padded.unflatten(0, self.shape)

    def pack_heads(self, padded: Tensor) -> Tensor:
        """`[1, H, T, E]` from `[B, H, L, E]`."""
        return self.pack(padded.transpose(1, 2)).transpose(1, 2)

    def unpack_heads(self, packed: Tensor) -> Tensor:
        return self.unpack(packed.transpose(1, 2)).transpose(1, 2)


def is_batch(x: Any) -> TypeGuard[Tensor]:
    """Whether it is `[B, L, features]`. A subclass may be a shard, or only stand for a tensor."""
    return type(x) in (Tensor, torch.nn.Parameter) and not x.is_nested and x.dim() == 3


def can_read(mask: object) -> TypeGuard[Tensor]:
    """Whether what runs may depend on the values of `mask`, which a graph would freeze."""
    if type(mask) is not Tensor or not may_depend_on_values() or mask.is_meta:
        return False
    return not (mask.is_cuda and torch.cuda.is_current_stream_capturing())


def if_it_pays(real: Tensor, read: Tensor | None = None) -> Tokens | None:
    """`real` is `[B, L]`, and `read` broadcasts to it. On a GPU, this waits for the masks."""
    kept = real if read is None else real | read
    return Tokens(real, kept) if is_worth_leaving_out(kept) else None


def is_worth_leaving_out(kept: Tensor) -> bool:
    return 0 < int(kept.sum()) <= _MOST_KEPT * kept.numel()


def first_position(real: Tensor) -> Tensor:
    """An encoder's head reads it, even if the batch is padded on the left."""
    return torch.arange(real.shape[-1], device=real.device) == 0
