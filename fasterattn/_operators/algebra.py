"""Products over grouped heads, and arithmetic in which None is a term of 0 or a factor of 1."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

_Term = TypeVar("_Term", Tensor, Tensor | None)


def by_group(rows: Tensor, shared: Tensor) -> Tensor:
    """[..., H, L, n] @ [..., Hkv, n, m], with nothing repeated."""
    if rows.shape[-3] == shared.shape[-3]:
        return rows @ shared
    return (_stacked(rows, shared.shape[-3]) @ shared).view(*rows.shape[:-1], shared.shape[-1])


def over_rows(left: Tensor, right: Tensor, key_heads: int) -> Tensor:
    """[..., H, L, n] and [..., H, L, m] to [..., Hkv, n, m], summing over each group's rows."""
    return _stacked(left, key_heads).mT @ _stacked(right, key_heads)


def times(term: _Term, factor: Tensor | float | None) -> _Term:
    return term if term is None or factor is None else term * factor


def total_of(*terms: Tensor | None) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def sum_of(
    product: Callable[[Tensor, Tensor], Tensor], *pairs: tuple[Tensor | None, Tensor | None]
) -> Tensor | None:
    return total_of(*(product(a, b) for a, b in pairs if a is not None and b is not None))


def _stacked(rows: Tensor, key_heads: int) -> Tensor:
    """The rows of each group's heads as one matrix."""
    *batch, heads, length, width = rows.shape
    if heads == key_heads:
        return rows
    return rows.reshape(*batch, key_heads, heads // key_heads * length, width)
