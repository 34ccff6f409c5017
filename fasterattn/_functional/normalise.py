"""Turns the arguments of the public functions into a `Problem`, or raises."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasterattn._core import checks, quantised
from fasterattn._core.errors import ArgumentTypeError, ArgumentValueError
from fasterattn._core.problem import Problem, features_of
from fasterattn._core.settings import HIGHEST, Precision, checked_precision
from fasterattn._core.sparse_mask import SparseMask
from fasterattn._core.torch_internals import may_autocast
from fasterattn._functional.row_selection import select_rows

_PLAIN_NUMBERS = (float, int, bool)


class Packing(NamedTuple):
    """The arguments of `varlen_attention` that tell its sequences apart, unchecked."""

    cu_seqlens_q: Any
    cu_seqlens_k: Any
    max_seqlen_q: Any = None
    max_seqlen_k: Any = None


class Cache(NamedTuple):
    """The fields of a `Problem` that make its key and value a KV cache.

    Whoever makes one has checked the types and shapes of these, and of the operands. The first two
    may be added to the problem later, so that its options are checked before anything is appended.
    """

    page_table: Tensor | None = None
    key_ranges: Tensor | None = None
    query_starts: Tensor | None = None
    max_queries: int | None = None
    max_keys: int | None = None


def describe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Tensor | SparseMask | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    query_offset: int | None = None,
    top_k: int | None = None,
    precision: Precision = HIGHEST,
    indices: Tensor | None = None,
    index_block_size: int = 1,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    packing: Packing | None = None,
    cache: Cache | None = None,
    rows: Any = None,
) -> Problem:
    """The problem, with all operands at one rank: 4, or more if there are several batch axes."""
    if cache is None:  # autocast would copy a cache
        query, key, value = _operands(query, key, value)
    left, right = (None, None) if window is None else checks.window_sides(window)
    if causal is not False and checks.flag("causal", causal):
        right = 0
    if packing is not None:
        checks.check_offset_pair(packing.cu_seqlens_q, packing.cu_seqlens_k, query.device)
    if alibi_slopes is not None:
        alibi_slopes = checks.slopes(alibi_slopes, _sequences(query, packing, cache), query)
    if query_offset is not None:
        query_offset = _offset(query_offset)
    elif (left is not None or right is not None or alibi_slopes is not None) and (
        packing is None and cache is None
    ):
        _check_aligned(query.shape[-2], key.shape[-2])
    seed = None
    may_drop = type(dropout_p) not in _PLAIN_NUMBERS or dropout_p != 0.0
    if may_drop and (dropout_p := checks.probability("dropout_p", dropout_p)) > 0:
        # Drawn here, outside the operator, so that compilation and checkpointing replay it.
        seed = torch.randint(2**62, (), device=query.device)

    sparse = mask if isinstance(mask, SparseMask) else None
    problem = Problem(
        query,
        key,
        value,
        None if mask is None or sparse is not None else _mask(mask, query, key),
        None if bias is None else _bias(bias, query, key),
        None if sinks is None else checks.per_head("sinks", sinks, query.shape[-3], query),
        alibi_slopes,
        seed,
        left,
        right,
        0 if query_offset is None else query_offset,
        None if top_k is None else checks.count("top_k", top_k, 1),
        None if scale is None else checks.finite("scale", scale),
        None if softcap is None else checks.positive("softcap", softcap),
        0.0 if seed is None else dropout_p,
    )
    if precision is not HIGHEST and (precision := checked_precision(precision)) != HIGHEST:
        problem = problem._replace(precision=precision)
    if sparse is not None:
        problem = _with_tiles(problem, sparse)
    if indices is not None or type(index_block_size) is not int or index_block_size != 1:
        problem = _with_indices(problem, indices, index_block_size)
    if packing is not None:
        problem = _with_sequences(problem, packing)
    if cache is not None:
        problem = problem._replace(**cache._asdict())
    return problem if rows is None else select_rows(problem, rows)


def _with_indices(problem: Problem, indices: Any, index_block_size: Any) -> Problem:
    block_size = checks.count("index_block_size", index_block_size, 1)
    if indices is None:
        if block_size != 1:
            raise ValueError(f"index_block_size is {block_size}, but there are no indices")
        return problem
    query = problem.query
    checks.check_integers("indices", indices, query.device)
    *batch, heads, rows, _ = query.shape
    key_heads, shape = problem.key.shape[-3], indices.shape
    fits = 2 <= len(shape) <= query.dim() and shape[-2] == rows
    if fits and len(shape) > 2:
        fits = shape[-3] == heads or shape[-3] == key_heads or shape[-3] == 1
    for size, wanted in zip(reversed(shape[:-3]), reversed(batch), strict=False):
        fits = fits and (size == wanted or size == 1)
    if not fits:
        raise ValueError(
            f"indices has shape {list(shape)}, expected [..., heads, {rows}, n] with {heads}, "
            f"{key_heads} or 1 heads, and batch axes that broadcast to {batch}"
        )
    return problem._replace(indices=_raise_rank(indices, query.dim()), index_block_size=block_size)


def _with_sequences(problem: Problem, packing: Packing) -> Problem:
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = packing
    return problem._replace(
        query_starts=cu_seqlens_q.long().contiguous(),
        key_starts=cu_seqlens_k.long().contiguous(),
        max_queries=None if max_seqlen_q is None else checks.count("max_seqlen_q", max_seqlen_q, 0),
        max_keys=None if max_seqlen_k is None else checks.count("max_seqlen_k", max_seqlen_k, 0),
    )


def autocast(tensor: Tensor) -> Tensor:
    """`tensor` as torch's own attention would receive it under the current autocast state."""
    device = tensor.device.type
    if (
        tensor.is_floating_point()
        and tensor.dtype is not torch.float64
        and device != "meta"
        and torch.is_autocast_enabled(device)
    ):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _operands(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    checks.check_tensor("query", query)
    device = query.device
    checks.check_tensor("key", key, device)
    checks.check_tensor("value", value, device)
    if may_autocast():
        query, key, value = autocast(query), autocast(key), autocast(value)
    dtype = query.dtype
    if dtype not in checks.FLOAT_DTYPES or key.dtype is not dtype or value.dtype is not dtype:
        checks.check_floating("query", query)
        quantised.check_form("key", key, dtype)
        quantised.check_form("value", value, dtype)
        if key.dtype is torch.uint8 and query.dim():
            quantised.check_length("key", key, query.shape[-1])

    q, k, v = query.shape, key.shape, value.shape
    if (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (q[1] == k[1] or (k[1] > 0 and q[1] % k[1] == 0))
        and k[2] == v[2]
        and q[3] == features_of(key)
    ):
        return query, key, value
    return _broadcast(query, key, value)


def _broadcast(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the operands with equal batch axes, and key/value heads that divide the query's."""
    shapes = {"query": query.shape, "key": key.shape, "value": value.shape}
    for name, shape in shapes.items():
        if len(shape) < 2:
            raise ValueError(f"{name} has shape {list(shape)}, expected [..., length, features]")
    if features_of(key) != query.shape[-1]:
        raise ValueError(
            f"key has {key.shape[-1]} features, expected the query's {query.shape[-1]}"
        )
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(f"value has length {value.shape[-2]}, expected the key's {key.shape[-2]}")

    given_rank = max(query.dim(), key.dim(), value.dim())
    rank = max(given_rank, 4)
    query, key, value = _raise_rank(query, rank), _raise_rank(key, rank), _raise_rank(value, rank)
    batch = [
        _common_size(shapes, query.shape[axis], key.shape[axis], value.shape[axis])
        for axis in range(rank - 3)
    ]
    heads, key_heads = query.shape[-3], _common_size(shapes, key.shape[-3], value.shape[-3])
    # At rank 3 the first axis may as well be a batch, and grouping would hide a mismatch.
    if given_rank < 4 or key_heads == 0 or heads % key_heads != 0:
        heads = _common_size(shapes, heads, key_heads)
    return (
        _expand(query, batch, heads),
        _expand(key, batch, key_heads),
        _expand(value, batch, key_heads),
    )


def _common_size(shapes: dict[str, torch.Size], *sizes: int) -> int:
    common = 1
    for size in sizes:
        if size == 1:
            continue
        if common != 1 and size != common:
            given = ", ".join([f"{name} {list(shape)}" for name, shape in shapes.items()])
            raise ValueError(
                f"the leading dimensions of {given} do not match: expected equal sizes or 1 (at "
                "rank 4 and up, the number of key and value heads may also divide the query's)"
            )
        common = size
    return common


def _raise_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def _expand(tensor: Tensor, batch: list[int], heads: int) -> Tensor:
    return tensor if tensor.shape[:-2] == (*batch, heads) else tensor.expand(*batch, heads, -1, -1)


def _per_score(name: str, tensor: Tensor, query: Tensor, key: Tensor) -> Tensor:
    shape, of_query = tensor.shape, query.shape
    if len(shape) == len(of_query) == 4:  # the usual case, in a third of the time
        (batch, heads, rows, keys), (batches, query_heads, queries, _) = shape, of_query
        if (
            (batch == batches or batch == 1)
            and (heads == query_heads or heads == 1)
            and (rows == queries or rows == 1)
            and (keys == key.shape[2] or keys == 1)
        ):
            return tensor
    checks.check_broadcasts(name, tensor.shape, (*query.shape[:-1], key.shape[-2]))
    return _raise_rank(tensor, query.dim())


def _mask(mask: Any, query: Tensor, key: Tensor) -> Tensor:
    checks.check_tensor("mask", mask, query.device)
    if mask.dtype is not torch.bool:
        advice = "call .bool() on a mask of 0 and 1, or pass an additive one as bias"
        raise ArgumentTypeError("mask", f"must be bool (True = attend), got {mask.dtype}; {advice}")
    return _per_score("mask", mask, query, key)


def _bias(bias: Tensor, query: Tensor, key: Tensor) -> Tensor:
    checks.check_tensor("bias", bias, query.device)
    checks.check_floating("bias", bias, "; pass a bool tensor as mask")
    return _per_score("bias", bias, query, key)


def _sequences(query: Tensor, packing: Packing | None, cache: Cache | None) -> tuple[int, ...]:
    """The sizes of the axes along which the sequences lie."""
    if cache is not None and cache.query_starts is not None:
        return (cache.query_starts.shape[0] - 1,)
    return query.shape[:-3] if packing is None else (packing.cu_seqlens_q.shape[0] - 1,)


def _offset(query_offset: Any) -> int:
    offset = checks.integer("query_offset", query_offset, -checks.LARGEST_INDEX)
    if offset > checks.LARGEST_INDEX:
        raise ValueError(f"query_offset must be at most {checks.LARGEST_INDEX}, got {offset}")
    return offset


def _check_aligned(queries: int, keys: int) -> None:
    if queries != keys:
        raise ValueError(
            f"query_offset must be given for causal, window or ALiBi attention of {queries} "
            f"queries on {keys} keys: pass 0 to align them top-left, as torch does, or S-L = "
            f"{keys - queries} to align them bottom-right, as a KV cache needs"
        )


def _with_tiles(problem: Problem, mask: SparseMask) -> Problem:
    query = problem.query
    scores_shape = (*query.shape[:-1], problem.key.shape[-2])
    if mask.shape[-2:] != scores_shape[-2:]:
        raise ArgumentValueError(
            "mask",
            f"is a SparseMask for {mask.shape[-2]} queries and {mask.shape[-1]} keys, "
            f"expected {scores_shape[-2]} and {scores_shape[-1]}",
        )
    checks.check_broadcasts("mask", mask.shape, scores_shape)
    checks.check_tensor("mask", mask._offsets, query.device)
    spans, entries = mask._lines or (None, None)
    return problem._replace(
        tile_offsets=_raise_rank(mask._offsets, query.dim() - 1),
        tile_columns=mask._columns,
        tile_kinds=mask._kinds,
        tile_patterns=mask._patterns,
        tile_spans=None if spans is None else _raise_rank(spans, query.dim()),
        tile_entries=entries,
    )
