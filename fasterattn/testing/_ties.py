"""The top-k rows in which rounding may decide which keys stay, and how far that can move them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fasterattn._core.problem import Problem, score_dtype
from fasterattn.backends import reference

_MANTISSA_BITS = 53  # of float64
_LEAST_ROUNDING = 4  # epsilons of a score: for its scale, its bias and a short dot product
_MOST_CLOSE_ROWS = 0.01  # at that rounding


class Leeway(NamedTuple):
    """Bounds on what another choice among nearly tied keys changes; 0 in every other row."""

    output: Tensor  # [B, H, L, Ev]
    lse: Tensor  # [B, H, L]
    is_close: Tensor  # bool [B, H, L]


def leeway(
    problem: Problem, scores: Tensor, output: Tensor, lse: Tensor, dtype: torch.dtype
) -> Leeway | None:
    """For a float64 `problem` with its `scores` and results, whose inputs came in `dtype`. None if
    no row is in doubt."""
    if problem.top_k is None or problem.top_k >= scores.shape[-1]:
        return None
    last, following = scores.topk(problem.top_k + 1).values[..., -2:].unbind(-1)
    margin = score_rounding(problem, last, dtype)
    is_close = (last - following <= margin) & following.isfinite() & lse.isfinite()
    if not is_close.any():
        return None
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
    sizes = reference.per_query_head(problem.value, problem).nan_to_num(0, 0, 0).abs()
    moved = (weights @ sizes + share[..., None] * output.abs()) / least_sum[..., None]
    if problem.seed is not None:  # the bound is for weights that sum to 1 at most
        moved = moved / (1 - problem.dropout_p)
    return Leeway(moved.nan_to_num(0), torch.maximum(share.log1p(), -least_sum.log()), is_close)


def score_rounding(problem: Problem, score: Tensor, dtype: torch.dtype) -> Tensor:
    """[B, H, L]: how far rounding may move a row's `score` against another, for `dtype` inputs."""
    # A dot product's rounding follows the size of its terms, even where they cancel.
    typical_key = problem.key.detach().nan_to_num(0, 0, 0).square().mean().sqrt()
    terms = abs(problem.score_scale) * problem.query.detach().norm(dim=-1) * typical_key
    epsilons = _epsilons(problem.query.shape[-1])
    return epsilons * torch.finfo(score_dtype(dtype)).eps * (score.abs() + terms)


def most_close_rows(head_size: int, rows: int) -> int:
    """How many of `rows` may be in doubt. Random inputs give more as the rounding grows."""
    return math.ceil(_MOST_CLOSE_ROWS * _epsilons(head_size) / _LEAST_ROUNDING * rows)


def _epsilons(head_size: int) -> float:
    """A dot product of E terms rounds E partial sums, and those errors add as a random walk does.

    The difference of two scores then has a deviation of about sqrt(E) / 8 epsilons; and of twice
    that from a GPU's matrix units, which cut their sums. The 2 is for TF32's rounded operands.
    """
    return max(_LEAST_ROUNDING, 2 + math.sqrt(head_size))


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
