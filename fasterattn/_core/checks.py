"""Checks of single arguments. Each error names the argument, what came and what was expected."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fasterattn._core import held_numbers
from fasterattn._core.errors import ArgumentTypeError, ArgumentValueError
from fasterattn._core.problem import Problem, score_dtype
from fasterattn._core.torch_internals import assert_on_device, may_be_false, promise

FLOAT_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.float64})
# Beyond any length, and small enough that sums of positions stay inside an int64.
LARGEST_INDEX = 2**60
_INTEGERS = (numbers.Integral, torch.SymInt)
_REALS = (numbers.Real, torch.SymInt, torch.SymFloat)
LEARNED_SLOPES = (
    "alibi_slopes requires a gradient, and none is computed for it: detach it, or pass learned "
    "slopes through bias"
)
NO_CACHE_DERIVATIVE = (
    "attention on a KV cache (flash_attn_with_kvcache, or a block_table) has no derivatives: "
    "train with flash_attn_func, or with flash_attn_varlen_func and no block_table"
)
_FOR_FLEX_MASKS = (
    "; for a FlexAttention mask, pass SparseMask.from_mask_mod(mask_mod, batch, heads, queries, "
    "keys) as the mask of fasterattn.attention"
)
_FOR_SCORE_MODS = (
    "; there is no score_mod: pass what it adds to the scores as a tensor, or use scale, softcap, "
    "alibi_slopes, causal or window"
)


def is_block_mask(value: Any) -> bool:
    """Told by a field, as FlexAttention need not have been imported."""
    return hasattr(value, "kv_num_blocks")


def check_tensor(name: str, tensor: Any, device: torch.device | None = None) -> None:
    if not isinstance(tensor, Tensor):
        is_flex = name.endswith(("mask", "bias")) and (callable(tensor) or is_block_mask(tensor))
        advice = _FOR_FLEX_MASKS if is_flex else ""
        if name == "bias" and callable(tensor):
            advice = _FOR_SCORE_MODS + advice
        raise ArgumentTypeError(name, f"must be a tensor, got {type(tensor).__name__}{advice}")
    if tensor.is_nested or tensor.layout is not torch.strided:
        kind = "a nested tensor" if tensor.is_nested else f"layout {tensor.layout}"
        raise ArgumentTypeError(name, f"must be an ordinary strided tensor, got {kind}")
    if device is not None and tensor.device != device:
        raise ArgumentValueError(
            name, f"is on {tensor.device}, expected the query's device, {device}"
        )


def check_floating(name: str, tensor: Tensor, advice: str = "") -> None:
    if tensor.dtype not in FLOAT_DTYPES:
        raise ArgumentTypeError(
            name, f"must be float32, bfloat16, float16 or float64, got {tensor.dtype}{advice}"
        )


def check_integers(name: str, tensor: Any, device: torch.device) -> None:
    check_tensor(name, tensor, device)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise ArgumentTypeError(name, f"must be int32 or int64, got {tensor.dtype}")


def _broadcasts(shape: Sequence[int], whole: Sequence[int]) -> bool:
    fits = len(shape) <= len(whole)
    for size, wanted in zip(reversed(shape), reversed(whole), strict=False):
        fits = fits and (size == wanted or size == 1)
    return fits


def check_broadcasts(name: str, shape: Sequence[int], scores_shape: Sequence[int]) -> None:
    if not _broadcasts(shape, scores_shape):
        raise ArgumentValueError(
            name,
            f"has shape {list(shape)}, which does not broadcast to the scores' shape, "
            f"{list(scores_shape)}",
        )


def integer(name: str, value: Any, least: int | None = None) -> int:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        number = held_numbers.read(name, value)
        if isinstance(number, bool) or not isinstance(number, _INTEGERS):
            raise ArgumentTypeError(name, f"must be an int, got {held_numbers.shown(value)}")
        if torch.compiler.is_compiling() and held_numbers.is_holder(value):
            return _unknown_integer(name, torch.as_tensor(value), number, least)
        if not held_numbers.stays_a_tensor(value):
            value = number if isinstance(number, torch.SymInt) else int(number)
    if least is not None and (is_less := value < least) is not False:
        if not may_be_false(is_less):
            raise ArgumentValueError(name, f"must be at least {least}, got {value}")
        if not isinstance(value, Tensor):
            promise(value >= least)  # a graph checks a number from `item()` when it runs
    return value


def _unknown_integer(name: str, holder: Tensor, number: Any, least: int | None) -> int:
    """A graph checks it when it runs. The bounds let a tracer settle our comparisons before."""
    least = -LARGEST_INDEX if least is None else least
    assert_on_device(holder.long() >= least, f"{name} must be at least {least}")
    return torch.sym_min(torch.sym_max(number, least), LARGEST_INDEX)


def count(name: str, value: Any, least: int) -> int:
    """An int for which every value past any possible length means the same."""
    checked = integer(name, value, least)
    return checked if may_be_false(checked > LARGEST_INDEX) else LARGEST_INDEX


def finite(name: str, value: Any) -> float:
    if type(value) is not float and not isinstance(value, torch.SymFloat):
        number = value if type(value) is int else held_numbers.read(name, value)
        if isinstance(number, bool) or not isinstance(number, _REALS):
            raise ArgumentTypeError(name, f"must be a number, got {held_numbers.shown(value)}")
        value = value if held_numbers.stays_a_tensor(value) else float(number)
    if not -math.inf < value < math.inf:
        raise ArgumentValueError(name, f"must be finite, got {value}")
    return value


def probability(name: str, value: Any) -> float:
    checked = finite(name, value)
    if not 0 <= checked <= 1:
        raise ArgumentValueError(name, f"must be between 0 and 1, got {value}")
    return checked


def positive(name: str, value: Any) -> float:
    checked = finite(name, value)
    if checked <= 0:
        raise ArgumentValueError(name, f"must be positive or None, got {value}")
    return checked


def flag(name: str, value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if not isinstance(held := held_numbers.read(name, value), bool):
        raise ArgumentTypeError(name, f"must be True or False, got {held_numbers.shown(value)}")
    return held


def is_pair(value: Any) -> bool:
    is_listed = isinstance(value, tuple | list)
    return (is_listed or (held_numbers.is_holder(value) and value.ndim == 1)) and len(value) == 2


def window_sides(window: Any) -> tuple[int | None, int | None]:
    if not is_pair(window):
        raise TypeError(f"window must be a pair (left, right) of ints or None, got {window!r}")
    left, right = window
    return (
        None if left is None else count("window's left side (None is unbounded)", left, 0),
        None if right is None else count("window's right side (None is unbounded)", right, 0),
    )


def per_head(name: str, tensor: Any, heads: int, query: Tensor) -> Tensor:
    """One number for each head, returned contiguous and in the scores' dtype."""
    check_tensor(name, tensor, query.device)
    check_floating(name, tensor)
    if tensor.shape != (heads,):
        raise ArgumentValueError(
            name, f"has shape {list(tensor.shape)}, expected one value per query head, [{heads}]"
        )
    return tensor.to(score_dtype(query.dtype)).contiguous()


def slopes(tensor: Any, sequences: Sequence[int], query: Tensor) -> Tensor:
    """ALiBi's, as a `Problem` holds them: [H], or [H, *sequences]. `query` is [..., H, L, E]."""
    check_tensor("alibi_slopes", tensor, query.device)
    check_floating("alibi_slopes", tensor)
    heads, shape = query.shape[-3], tensor.shape
    if not (shape and shape[-1] == heads and _broadcasts(shape[:-1], sequences)):
        raise ValueError(
            f"alibi_slopes has shape {list(shape)}, expected one value per query head, [{heads}], "
            f"or those for each sequence, {[*sequences, heads]}"
        )
    if tensor.requires_grad:
        raise ValueError(LEARNED_SLOPES)
    tensor = tensor.to(score_dtype(query.dtype))
    if len(shape) == 1:
        return tensor.contiguous()
    if tensor.numel() <= heads:  # one row serves all, or there is no sequence to serve
        return tensor.flatten(0, -2).sum(0)
    return tensor.expand(*sequences, heads).movedim(-1, 0)


def check_offsets(name: str, starts: Any, device: torch.device) -> None:
    check_integers(name, starts, device)
    if starts.dim() != 1 or starts.shape[0] == 0:
        raise ArgumentValueError(name, f"has shape {list(starts.shape)}, expected [sequences + 1]")


def check_offset_pair(cu_seqlens_q: Any, cu_seqlens_k: Any, device: torch.device) -> None:
    check_offsets("cu_seqlens_q", cu_seqlens_q, device)
    check_offsets("cu_seqlens_k", cu_seqlens_k, device)
    if cu_seqlens_q.shape != cu_seqlens_k.shape:
        raise ValueError(
            f"cu_seqlens_k has {len(cu_seqlens_k)} offsets, expected as many as cu_seqlens_q, "
            f"{len(cu_seqlens_q)}"
        )


def check_offset_values(name: str, starts: Tensor, tokens: int, longest: int | None) -> None:
    """Reads `starts`, so it is for backends on which that costs no synchronisation."""
    values = starts.tolist()
    if values[0] != 0:
        raise ValueError(f"cu_seqlens_{name} must start at 0, got {values[0]}")
    for at, (start, stop) in enumerate(itertools.pairwise(values)):
        if stop < start:
            raise ValueError(
                f"cu_seqlens_{name} must not decrease, got {start} then {stop} at index {at}"
            )
        if longest is not None:
            _check_longest(name, stop - start, longest)
    if values[-1] > tokens:
        raise ValueError(f"cu_seqlens_{name} ends at {values[-1]}, past the {tokens} packed tokens")


def _check_longest(name: str, length: int, longest: int) -> None:
    if length > longest:
        raise ValueError(
            f"max_seqlen_{name} is {longest}, but cu_seqlens_{name} holds a sequence of "
            f"{length} tokens"
        )


def check_sequences(problem: Problem) -> None:
    if problem.query_starts is None:
        return
    check_offset_values("q", problem.query_starts, problem.query.shape[2], problem.max_queries)
    if problem.key_starts is not None:
        check_offset_values("k", problem.key_starts, problem.key.shape[2], problem.max_keys)
    elif problem.key_ranges is not None and problem.max_keys is not None:
        longest = max(problem.key_ranges.diff().flatten().tolist(), default=0)
        _check_longest("k", longest, problem.max_keys)
