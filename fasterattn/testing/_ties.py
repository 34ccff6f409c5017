"""The top-k rows in which rounding may decide which keys stay, and how far that can move them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fasterattn._core.problem import Problem, score_dtype
from fasterattn.backends import reference
from fasterattn.testing._verify import score_rounding

_MANTISSA_BITS = 53  # of float64


class Leeway(NamedTuple):
    """Bounds on what another choice among nearly tied keys changes; 0 in every other row."""

    output: Tensor  # [B, H, L, Ev]
    lse: Tensor  # [B, H, L]
    is_close: Tensor  # bool [B, H, L]


def leeway(
    problem: Problem, scores: Tensor, output: Tensor, lse: Tensor, dtype: torch.dtype
) -> Leeway:
    """For a float64 `problem` with its `scores` and results, whose inputs came in `dtype`."""
    none = Leeway(torch.zeros_like(output), torch.zeros_like(lse), torch.zeros_like(lse).bool())
    if problem.top_k is None or problem.top_k >= scores.shape[-1]:
        return none
    last, following = scores.topk(problem.top_k + 1).values[..., -2:].unbind(-1)
    margin = score_rounding(problem, last, dtype)
    is_close = (last - following <= margin) & following.isfinite() & lse.isfinite()
    if not is_close.any():
        return none
    contested = is_close[..., None] & ((scores - last[..., None]).abs() <= margin[..., None])
    is_tied = is_close & _are_equal(scores, contested)
    if is_tied.any():
        is_close &= ~(is_tied & _round_alike(problem, contested, dtype))
        contested &= is_close[..., None]

    # In units of the true denominator. Contested keys may come or go, but one of them stays.
    weights = (scores - lse[..., None]).exp().masked_fill(~contested, 0)
    share, kept_share = weights.sum(-1), (weights * (scores >= last[..., None])).sum(-1)
    lightest = weights.masked_fill(~contested, math.inf).amin(-1).masked_fill(~is_close, 0)
    least_sum = (1 - kept_share).clamp(min=0) + lightest
    sizes = reference.per_query_head(problem.value, problem).abs()
    moved = (weights @ sizes + share[..., None] * output.abs()) / least_sum[..., None]
    return Leeway(moved.nan_to_num(0), torch.maximum(share.log1p(), -least_sum.log()), is_close)


def _are_equal(numbers: Tensor, chosen: Tensor) -> Tensor:
    """Whether each row's `chosen` numbers are all the same."""
    largest = torch.where(chosen, numbers, -math.inf).amax(-1)
    return largest == torch.where(chosen, numbers, math.inf).amin(-1)


def _round_alike(problem: Problem, contested: Tensor, dtype: torch.dtype) -> Tensor:
    """[B, H, L]: whether a tie in float64 is one in a kernel too, and not a chance of 16 bits.

    It is if the keys are copies of one another, or if no partial sum of a dot product is rounded.
    """
    query, key = problem.query, reference.per_query_head(problem.key, problem).nan_to_num(0, 0, 0)
    if query.shape[-1] == 0:
        return contested.any(-1)
    numbers = key.flatten(0, 2).unique(dim=0, return_inverse=True)[1].view(key.shape[:-1])
    are_copies = _are_equal(numbers[:, :, None].double(), contested)
    unit = _unit(query)[..., None] * _unit(key)[:, :, None]
    is_exact = query.abs() @ key.abs().mT <= unit / torch.finfo(score_dtype(dtype)).eps
    return are_copies | (is_exact | ~contested).all(-1)


def _unit(vectors: Tensor) -> Tensor:
    """The largest power of two of which each vector's elements are multiples; inf for zeros."""
    mantissa, exponent = torch.frexp(vectors)
    whole = (mantissa * 2.0**_MANTISSA_BITS).long()
    lowest_bit = (whole & -whole).double() * (exponent - _MANTISSA_BITS).double().exp2()
    return lowest_bit.masked_fill(whole == 0, math.inf).amin(-1)
