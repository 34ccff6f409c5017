"""The public attention functions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from torch import Tensor

from fasterattn._core import checks
from fasterattn._core.fx import REFUSALS, leaf, recorded
from fasterattn._core.settings import Precision
from fasterattn._core.sparse_mask import SparseMask
from fasterattn._functional import routes
from fasterattn._functional.normalise import Packing
from fasterattn._operators import short_cut

if TYPE_CHECKING:
    from typing_extensions import Unpack

Window = tuple[int | None, int | None]

_MOST_INDICES = 2**31 - 1


class AttentionOptions(TypedDict, total=False):
    """The keywords of `attention` but `return_lse`, for editors and type checkers."""

    mask: Tensor | SparseMask | None
    bias: Tensor | None
    causal: bool
    window: Window | None
    query_offset: int | None
    top_k: int | None
    precision: Precision
    indices: Tensor | None
    index_block_size: int
    scale: float | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    dropout_p: float
    backend: str | None


@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    return_lse: Literal[False] = ...,
    **options: "Unpack[AttentionOptions]",
) -> Tensor: ...
@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    return_lse: Literal[True],
    **options: "Unpack[AttentionOptions]",
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    return_lse: bool,
    **options: "Unpack[AttentionOptions]",
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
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
    precision: Precision = "highest",
    indices: Tensor | None = None,
    index_block_size: int = 1,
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
        key: `[..., Hkv, S, E]`. At rank 4 and up, `Hkv` may divide `H`. It may also be rows of
            `quantize`, or in a 16-bit dtype under a float32 query.
        value: `[..., Hkv, S, Ev]`, in any of those forms.
        mask: Bool (True = attend), broadcasting to `[..., H, L, S]`, or a `SparseMask`.
        bias: Added to the scores, broadcasting like `mask`. `-inf` hides a key.
        causal: Hide the keys after each query's position.
        window: `(left, right)`: how many keys are visible on each side of the query's position.
            None is unbounded.
        query_offset: The position of the first query among the keys. Needed when `L != S` and
            positions matter: 0 aligns top-left, `S - L` bottom-right.
        top_k: Keep the visible keys that score at least the k-th largest score, ties included.
        precision: `"high"` or `"low"` lets inference round to integers, with an error of at most
            2e-3 or 6e-2 of the norm of each head's output.
        indices: int32 or int64 `[..., H or Hkv or 1, L, n]`. Hide the keys that a row does not
            list. Any order, no repeats; -1 is padding.
        index_block_size: With a size `b`, the entry `i` lists the keys `i * b` to `i * b + b - 1`.
        scale: Multiplies the dot products; `1 / sqrt(E)` by default.
        softcap: Squash the scaled dot products to `softcap * tanh(score / softcap)`.
        alibi_slopes: `[H]`, or `[..., H]` with batch axes that broadcast. Subtract
            `slope * distance` from each score.
        sinks: `[H]`. One more logit in each softmax denominator, with no value.
        dropout_p: The probability of dropping a weight. Applies whenever it is not 0.
        return_lse: Also return the log of each softmax denominator, `[..., H, L]`.
        backend: `"cpu"`, `"triton"`, `"reference"`, or None to choose by device.

    Returns:
        The output `[..., H, L, Ev]`, zero for a query that sees no key; or `(output, lse)`.
    """
    if (
        (backend is None or backend == "cpu")
        and window is top_k is indices is softcap is alibi_slopes is sinks is None
        and return_lse is False
        and (type(dropout_p) is float and dropout_p == 0)
        and (type(index_block_size) is int and index_block_size == 1)
    ):
        output = short_cut.attention(
            query, key, value, mask, bias, causal, query_offset, scale, precision
        )
        if output is not None:
            return output
    options = {
        "mask": mask, "bias": bias, "causal": causal, "window": window,
        "query_offset": query_offset, "top_k": top_k, "scale": scale, "softcap": softcap,
        "alibi_slopes": alibi_slopes, "sinks": sinks, "dropout_p": dropout_p,
        "indices": indices, "index_block_size": index_block_size, "precision": precision,
    }  # fmt: skip
    try:
        if return_lse is False or not checks.flag("return_lse", return_lse):
            return routes.run(routes.OUTPUT, query, key, value, backend, options)[0]
        output, lse = routes.run(routes.OUTPUT_AND_LSE, query, key, value, backend, options)
    except REFUSALS:  # as `leaf` would, but with no call in between
        keywords = {**options, "return_lse": return_lse, "backend": backend}
        if (proxy := recorded(attention, query, key, value, **keywords)) is None:
            raise
        return proxy
    return output, lse


@leaf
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
    precision: Precision = "highest",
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
        alibi_slopes: `[H]` or `[sequences, H]`.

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
    options = {
        "causal": causal, "window": window, "top_k": top_k, "scale": scale, "softcap": softcap,
        "alibi_slopes": alibi_slopes, "sinks": sinks, "dropout_p": dropout_p,
        "precision": precision,
        "packing": Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
    }  # fmt: skip
    wanted = routes.OUTPUT_AND_LSE if checks.flag("return_lse", return_lse) else routes.OUTPUT
    results = routes.run(wanted, query, key, value, backend, options)
    packed = tuple([result.squeeze(0).transpose(0, 1) for result in results])
    return packed if return_lse else packed[0]


@leaf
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
    indices: Tensor | None = None,
    index_block_size: int = 1,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The differentiable weights `[..., H, L, S]` that `attention` gives the values.

    `rows`, a slice or indices, limits the work, the memory and the result to those queries.
    """
    options = {
        "rows": rows, "mask": mask, "bias": bias, "causal": causal, "window": window,
        "query_offset": query_offset, "top_k": top_k, "scale": scale, "softcap": softcap,
        "alibi_slopes": alibi_slopes, "sinks": sinks,
        "indices": indices, "index_block_size": index_block_size,
    }  # fmt: skip
    return routes.run(routes.WEIGHTS, query, key, key, backend, options)[0]


@leaf
def top_k_indices(
    query: Tensor,
    key: Tensor,
    top_k: int,
    *,
    mask: Tensor | SparseMask | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    query_offset: int | None = None,
    indices: Tensor | None = None,
    index_block_size: int = 1,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """int32 `[..., H, L, top_k]`: each row's best visible keys in rising order, then -1.

    Ties at the threshold go to the lower keys. A NaN score ranks as `+inf`, so that attending to
    the result shows it. The keywords are those of `attention`.
    """
    if checks.integer("top_k", top_k, 1) > _MOST_INDICES:
        raise ValueError(f"top_k sizes the result, and must be below 2**31, got {top_k}")
    options = {
        "mask": mask, "bias": bias, "causal": causal, "window": window,
        "query_offset": query_offset, "top_k": top_k, "scale": scale, "softcap": softcap,
        "alibi_slopes": alibi_slopes, "indices": indices, "index_block_size": index_block_size,
    }  # fmt: skip
    return routes.run(routes.TOP_K_INDICES, query, key, key, backend, options)[0]
