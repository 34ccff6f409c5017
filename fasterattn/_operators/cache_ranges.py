"""Each sequence's range of keys in a KV cache, checked before anything is written there.

On the CPU a bad entry raises, in a compiled graph too, where the check is an operator. Elsewhere,
reading it would wait for the device. The sequence then gets a range that no kernel accepts.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasterattn._core.eager import is_plain
from fasterattn._operators.library import register

_BAD = -1
_LARGEST = torch.iinfo(torch.int32).max


class Request(NamedTuple):
    """Tensors of int32 or int64, with a row for each sequence. Also the operator's arguments."""

    table: Tensor
    lengths: Tensor  # before the append, with the padding
    leftpad: Tensor | None
    pages: int
    page_size: int
    table_name: str  # for errors
    lengths_name: str
    appended: int = 0
    rotated: int = 0  # the positions, from each length on, that the rotary tables must hold
    rotary_rows: int | None = None

    @property
    def room(self) -> int:
        return torch.sym_min(self.table.shape[1] * self.page_size, _LARGEST)


def are_checked(table: Tensor) -> bool:
    """Whether `of` raises for a bad entry."""
    return table.is_cpu


def of(request: Request) -> Tensor:
    """A `Problem`'s `key_ranges`, after the append."""
    if not are_checked(request.table):
        return _marked(request)
    return _checked(*request) if is_plain(request) else _operator(*request)


def narrowed(table: Tensor) -> Tensor:
    """As int32, in which a bad page is still bad."""
    return table if table.dtype is torch.int32 else table.clamp(_BAD, _LARGEST).int()


def _marked(request: Request) -> Tensor:
    lengths = request.lengths
    first = torch.zeros_like(lengths) if request.leftpad is None else request.leftpad
    longest = request.room - request.appended
    if request.rotary_rows is not None:
        longest = torch.sym_min(longest, request.rotary_rows - request.rotated)
    is_good = (first >= 0) & (first <= lengths) & (lengths <= longest)
    ranges = torch.stack([first, lengths + request.appended], 1)
    return torch.where(is_good.unsqueeze(1), ranges, _BAD).int()


def _checked(*fields: Any) -> Tensor:
    request = Request(*fields)
    lengths = request.lengths.tolist()
    if not lengths:
        return _empty(*fields)
    _check_lengths(request, lengths)
    firsts = [0] * len(lengths) if request.leftpad is None else request.leftpad.tolist()
    for sequence, (first, length) in enumerate(zip(firsts, lengths, strict=True)):
        if not 0 <= first <= length:
            raise ValueError(
                f"cache_leftpad[{sequence}] is {first}, expected 0 to the sequence's "
                f"{request.lengths_name}, {length}, which includes the padding"
            )
    ends = [length + request.appended for length in lengths]
    ranges = request.table.new_tensor(list(zip(firsts, ends, strict=True)), dtype=torch.int32)
    _check_pages(request, ranges)
    return ranges


def _check_lengths(request: Request, lengths: list[int]) -> None:
    def given(length: int) -> str:
        return f"{request.lengths_name} gives sequence {lengths.index(length)} {length} keys"

    shortest, longest = min(lengths), max(lengths)
    if shortest < 0:
        raise ValueError(f"{given(shortest)}, expected 0 or more")
    if longest + request.appended > request.room:
        more = f", and k appends {request.appended}" if request.appended else ""
        is_paged = request.table_name == "block_table"
        holder = "a row of block_table" if is_paged else "a row of k_cache"
        raise ValueError(f"{given(longest)}{more}, but {holder} has room for {request.room}")
    if request.rotary_rows is not None and longest + request.rotated > request.rotary_rows:
        raise ValueError(
            f"rotary_cos and rotary_sin have {request.rotary_rows} positions, expected at least "
            f"{longest + request.rotated}: {given(longest)} before this call"
        )


def _check_pages(request: Request, ranges: Tensor) -> None:
    table, page_size = request.table, request.page_size
    if table.numel() == 0:
        return
    lowest, highest = table.aminmax()
    if lowest.item() >= 0 and highest.item() < request.pages:
        return
    is_bad, is_paged = (table < 0) | (table >= request.pages), request.table_name == "block_table"
    if is_paged:  # whose unused entries may hold anything
        starts = torch.arange(table.shape[1], device=table.device) * page_size
        is_bad &= torch.maximum(starts, ranges[:, :1]) < (starts + page_size).minimum(ranges[:, 1:])
    if is_bad.any():
        sequence, entry = is_bad.nonzero()[0].tolist()
        place, unit = (f"{sequence}, {entry}", "pages") if is_paged else (sequence, "rows")
        raise ValueError(
            f"{request.table_name}[{place}] is {int(table[sequence, entry])}, but the cache has "
            f"{request.pages} {unit}, counted from 0"
        )


def _empty(table: Tensor, *_: Any) -> Tensor:
    return table.new_empty(table.shape[0], 2, dtype=torch.int32)


_operator = register(
    "cache_ranges",
    "Tensor table, Tensor lengths, Tensor? leftpad, SymInt pages, SymInt page_size, "
    "str table_name, str lengths_name, SymInt appended, SymInt rotated, SymInt? rotary_rows",
    _checked,
    _empty,
)
