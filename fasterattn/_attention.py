"""The public attention functions."""

from collections.abc import Sequence
from typing import Any, Literal, overload

from torch import Tensor

from fasterattn import _autograd, backends
from fasterattn import _checks as checks
from fasterattn._batching import over_batch_axes
from fasterattn._normalise import describe, with_sequences
from fasterattn._problem import Problem
from fasterattn._row_selection import select_rows
from fasterattn._sparse_mask import SparseMask
from fasterattn.backends import cpu, reference, sdpa

Window = tuple[int | None, int | None]


@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, return_lse: Literal[False] = ..., **options: Any
) -> Tensor: ...
def attention(  # type: ignore[misc]
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Tensor | SparseMask | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    query_offset: int | None = None,
    top_k: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Fused softmax attention, dense or over each query's `top_k` keys.

    Args:
        query: `[..., H, L, E]`. Leading dimensions of size 1 broadcast.
        key: `[..., Hkv, S, E]`. At rank 4 and up, `Hkv` may divide `H`.
        value: `[..., Hkv, S, Ev]`.
        mask: Bool (True = attend), broadcasting to `[..., H, L, S]`, or a `SparseMask`.
        bias: Added to the scores, broadcasting like `mask`. `-inf` hides a key.
        causal: Hide the keys after each query's position.
        window: `(left, right)`: how many keys are visible on each side of the query's position.
            None is unbounded.
        query_offset: The position of the first query among the keys. Needed when `L != S` and
            positions matter: 0 aligns top-left, `S - L` bottom-right.
        top_k: Keep the visible keys that score at least the k-th largest score, ties included.
        scale: Multiplies the dot products; `1 / sqrt(E)` by default.
        softcap: Squash the scaled dot products to `softcap * tanh(score / softcap)`.
        alibi_slopes: `[H]`. Subtract `slope * distance` from each score.
        sinks: `[H]`. One more logit in each softmax denominator, with no value.
        dropout_p: The probability of dropping a weight. Applies whenever it is not 0.
        return_lse: Also return the log of each softmax denominator, `[..., H, L]`.
        backend: `"cpu"`, `"triton"`, `"reference"`, or None to choose by device.

    Returns:
        The output `[..., H, L, Ev]`, zero for a query that sees no key; or `(output, lse)`.
    """
    if (
        mask is bias is window is top_k is softcap is alibi_slopes is sinks is None
        and causal is return_lse is False
        and (query_offset is None or (type(query_offset) is int and query_offset == 0))
        and (type(dropout_p) is float and dropout_p == 0)
        and (backend is None or backend == "cpu")
        and (simple := cpu.forward_if_simple(query, key, value, scale)) is not None
    ):
        return simple
    problem = describe(
        query, key, value, mask, bias, causal, window, query_offset,
        top_k, scale, softcap, alibi_slopes, sinks, dropout_p,
    )  # fmt: skip
    with_lse = return_lse is not False and checks.flag("return_lse", return_lse)
    name = backends.choose(backend, problem, "the lse" if with_lse else None)
    if problem.query is query and query.dim() == 4:
        output, lse = _attend(name, problem, with_lse)
    else:
        rank = max(query.dim(), key.dim(), value.dim())
        output, lse = _at_rank(
            rank, over_batch_axes(lambda part: _attend(name, part, with_lse), problem)
        )
    return output if lse is None else (output, lse)


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    top_k: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`attention` within each sequence of a packed batch, with no padding.

    Each sequence is aligned bottom-right: its last query is at the position of its last key.

    Args:
        query: `[query tokens, H, E]`.
        key: `[key tokens, Hkv, E]`; `Hkv` divides `H`.
        value: `[key tokens, Hkv, Ev]`.
        cu_seqlens_q: `[sequences + 1]`, int32 or int64: where each sequence's queries start, from
            0, and where the last one ends. Queries past that end give zeros.
        cu_seqlens_k: The same for keys and values.
        max_seqlen_q: A bound on one sequence's queries; the token total by default.
        max_seqlen_k: The same for keys. A tight bound saves work and scratch on a GPU.

    Returns:
        The output `[query tokens, H, Ev]`; or that and the log-sum-exp `[query tokens, H]`.
    """
    for name, operand in (("query", query), ("key", key), ("value", value)):
        checks.check_tensor(name, operand)
        if operand.dim() != 3:
            raise ValueError(
                f"{name} has shape {list(operand.shape)}, expected [tokens, heads, features]"
            )
    query, key, value = (operand.transpose(0, 1)[None] for operand in (query, key, value))
    problem = describe(
        query, key, value, None, None, causal, window, 0,
        top_k, scale, softcap, alibi_slopes, sinks, dropout_p,
    )  # fmt: skip
    problem = with_sequences(problem, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    with_lse = checks.flag("return_lse", return_lse)
    name = backends.choose(backend, problem, "the lse" if with_lse else None)
    output, lse = _attend(name, problem, with_lse)
    output = output.squeeze(0).transpose(0, 1)
    return output if lse is None else (output, lse.squeeze(0).transpose(0, 1))


def attention_weights(
    query: Tensor,
    key: Tensor,
    *,
    rows: slice | Sequence[int] | Tensor | None = None,
    mask: Tensor | SparseMask | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    query_offset: int | None = None,
    top_k: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The differentiable weights `[..., H, L, S]` that `attention` gives the values.

    `rows`, a slice or indices, limits the work, the memory and the result to those queries.
    """
    problem = describe(
        query, key, key, mask, bias, causal, window, query_offset,
        top_k, scale, softcap, alibi_slopes, sinks, 0.0,
    )  # fmt: skip
    if rows is not None:
        problem = select_rows(problem, rows)
    name = backends.choose(backend, problem, "the weights")

    def run(part: Problem) -> list[Tensor]:
        return [reference.weights(part) if name == "reference" else _autograd.weights(name, part)]

    return _at_rank(max(query.dim(), key.dim()), over_batch_axes(run, problem))[0]


def _attend(backend: str, problem: Problem, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    if backend == "sdpa":
        return sdpa.attention(problem), None
    if backend != "reference":
        return _autograd.attention(backend, problem, with_lse)
    output, lse = reference.attention(problem)
    return output, lse if with_lse else None


def _at_rank(rank: int, results: Sequence[Tensor | None]) -> Sequence[Any]:
    """Drops the leading axes that were added to operands of rank 2 or 3."""
    if rank >= 4:
        return results
    added = tuple(range(4 - rank))
    return [None if result is None else result.squeeze(added) for result in results]
