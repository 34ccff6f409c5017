"""The validated description of what comes before attention on a KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor

BAD_RANGE = -1  # both ends of a range of keys that no kernel accepts
_LARGEST = torch.iinfo(torch.int32).max


class Step(NamedTuple):
    """Where each sequence's keys lie, and what to append and rotate. Tokens come before heads.

    The types and shapes have been checked, and the values have not. The fields are also arguments
    of the operator `cache_step`, in this order.
    """

    pages: int
    page_size: int
    # These three are int32 or int64.
    table: Tensor | None  # [B, n]; None gives each sequence one page, that of its own number
    lengths: Tensor | None  # [B]: before the append, with the padding
    leftpad: Tensor | None = None  # [B]
    length: int = 0  # of every sequence, if there are no `lengths`

    # All four, if anything is appended.
    key_cache: Tensor | None = None  # [pages, page size, Hkv, E]
    value_cache: Tensor | None = None
    key: Tensor | None = None  # [B, n, Hkv, E]
    value: Tensor | None = None

    # All three, if the query and the appended keys are rotated.
    query: Tensor | None = None  # [B, L, H, E]
    cos: Tensor | None = None  # [positions, pairs]
    sin: Tensor | None = None
    interleaved: bool = False  # a pair is two neighbouring features, or else one from each half
    queries_advance: bool = False  # query i is at its sequence's length plus i, or else at that

    # Under a window: how many of the keys before the append any query sees. Pages that hold only
    # earlier ones are not in use.
    behind: int | None = None

    def apart_from_caches(self, new: Tensor) -> Tensor:
        """`new`, or a copy if it lies in the memory of a cache."""
        caches = (x for x in (self.key_cache, self.value_cache) if x is not None)
        return (
            new.clone()
            if any(new.untyped_storage() is x.untyped_storage() for x in caches)
            else new
        )

    @property
    def appended(self) -> int:
        return 0 if self.key is None else self.key.shape[1]

    @property
    def rotated(self) -> int:
        """The positions, from each length on, that the rotary tables must hold."""
        if self.query is None:
            return 0
        return torch.sym_max(self.query.shape[1] if self.queries_advance else 1, self.appended)

    @property
    def longest(self) -> int:
        """The greatest length that leaves room for the step."""
        entries = 1 if self.table is None else self.table.shape[1]
        longest = torch.sym_min(entries * self.page_size, _LARGEST) - self.appended
        if self.cos is None:
            return longest
        return torch.sym_min(longest, self.cos.shape[0] - self.rotated)
