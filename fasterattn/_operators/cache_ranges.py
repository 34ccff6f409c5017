"""Each sequence's range of keys in a KV cache, where no Triton kernel finds it.

On the CPU a bad entry raises, in a compiled graph too, where the check is an operator. Elsewhere,
reading it would wait for the device. The sequence then gets a range that no kernel accepts.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasterattn._core.cache_step import BAD_RANGE, Step
from fasterattn._core.eager import is_plain
from fasterattn._operators.library import register

_LARGEST = torch.iinfo(torch.int32).max


class Request(NamedTuple):
    """What the check needs of a `Step`. Also the operator's arguments."""

    table: Tensor
    lengths: Tensor  # before the append, with the padding
    leftpad: Tensor | None
    pages: int
    page_size: int
    table_name: str  # for errors
    lengths_name: str
    appended: int
    rotated: int
    rotary_rows: int | None
    behind: int | None = None

    @property
    def room(self) -> int:
        return torch.sym_min(self.table.shape[1] * self.page_size, _LARGEST)


def are_checked(table: Tensor) -> bool:
    """Whether `of` raises for a bad entry."""
    return table.is_cpu


def of(step: Step, table: Tensor, lengths: Tensor, names: tuple[str, str]) -> Tensor:
    """A `Problem`'s `key_ranges` after the step, whose table and lengths have these `names`."""
    if not are_checked(table):
        return _marked(step, table, lengths)
    rotary_rows = None if step.cos is None else step.cos.shape[0]
    request = Request(
        table, lengths, step.leftpad, step.pages, step.page_size, *names,
        appended=step.appended, rotated=step.rotated, rotary_rows=rotary_rows, behind=step.behind,
    )  # fmt: skip
    return _checked(*request) if is_plain(request) else _operator(*request)


def narrowed(table: Tensor) -> Tensor:
    """As int32, in which a bad page is still bad."""
    return table if table.dtype is torch.int32 else table.clamp(-1, _LARGEST).int()


def _marked(step: Step, table: Tensor, lengths: Tensor) -> Tensor:
    first = torch.zeros_like(lengths) if step.leftpad is None else step.leftpad
    is_good = (first >= 0) & (first <= lengths) & (lengths <= step.longest)
    if step.table is not None and step.appended and table.shape[1] and step.page_size:
        slots = _slots(table, lengths, step.appended, step.page_size).masked_fill(
            ~is_good[:, None], -1
        )
        rising = slots.flatten().sort().values
        repeats = torch.searchsorted(rising, slots, right=True) - torch.searchsorted(rising, slots)
        is_good &= (repeats == 1).all(1)
    if step.behind is not None:
        first = torch.maximum(first, lengths.long() - step.behind)
    ranges = torch.stack([first, lengths + step.appended], 1)
    return torch.where(is_good.unsqueeze(1), ranges, BAD_RANGE).int()


def _slots(table: Tensor, lengths: Tensor, appended: int, page_size: int) -> Tensor:
    """`[B, appended]`: where each new token goes, counted through the whole cache."""
    places = lengths[:, None] + torch.arange(appended, device=lengths.device)
    entries = (places // page_size).clamp(0, table.shape[1] - 1)
    return table.gather(1, entries).long() * page_size + places % page_size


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
    if request.behind is not None:
        firsts = [max(first, n - request.behind) for first, n in zip(firsts, lengths, strict=True)]
    ranges = [(first, n + request.appended) for first, n in zip(firsts, lengths, strict=True)]
    _check_pages(request, ranges)
    _check_slots(request, lengths)
    return request.table.new_tensor(ranges, dtype=torch.int32)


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


def _check_pages(request: Request, ranges: list[tuple[int, int]]) -> None:
    table, page_size = request.table, request.page_size
    if table.numel() == 0:
        return
    lowest, highest = table.aminmax()
    if lowest.item() >= 0 and highest.item() < request.pages:
        return
    is_paged = request.table_name == "block_table"  # whose unused entries may hold anything
    for sequence, (first, end) in enumerate(ranges):
        if is_paged and first == end:
            continue
        start, stop = (first // page_size, -(-end // page_size)) if is_paged else (0, 1)
        used = table[sequence, start:stop].tolist()
        if min(used) < 0 or max(used) >= request.pages:
            page = min(used) if min(used) < 0 else max(used)
            place = f"{sequence}, {start + used.index(page)}" if is_paged else sequence
            raise ValueError(
                f"{request.table_name}[{place}] is {page}, but the cache has {request.pages} "
                f"{'pages' if is_paged else 'rows'}, counted from 0"
            )


def _check_slots(request: Request, lengths: list[int]) -> None:
    """No two new tokens may go to one slot."""
    size, written = request.page_size, []
    if not request.appended:
        return
    for sequence, length in enumerate(lengths):
        end = length + request.appended
        written += [(sequence, at) for at in range(length // size, -(-end // size))]
    pages = request.table[tuple(zip(*written, strict=True))].tolist()
    if len(set(pages)) == len(pages):
        return
    owners: dict[int, int] = {}
    slots = _slots(request.table, request.lengths, request.appended, size).tolist()
    for sequence, slot in ((n, slot) for n, row in enumerate(slots) for slot in row):
        if slot in owners:
            holder = "page" if request.table_name == "block_table" else "row"
            raise ValueError(
                f"{request.table_name} has sequences {owners[slot]} and {sequence} both append to "
                f"slot {slot % size} of {holder} {slot // size}; give each a {holder} of its own"
            )
        owners[slot] = sequence


def _empty(table: Tensor, *_: Any) -> Tensor:
    return table.new_empty(table.shape[0], 2, dtype=torch.int32)


_operator = register(
    "cache_ranges",
    "Tensor table, Tensor lengths, Tensor? leftpad, SymInt pages, SymInt page_size, "
    "str table_name, str lengths_name, SymInt appended, SymInt rotated, SymInt? rotary_rows, "
    "SymInt? behind=None",
    _checked,
    _empty,
)
