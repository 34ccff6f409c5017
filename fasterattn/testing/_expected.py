"""What the tolerance rule compares a result with: the definition, and plain PyTorch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasterattn._core.problem import Problem, Role, fields_with
from fasterattn._functional.batching import over_batch_axes
from fasterattn._functional.row_selection import select_rows
from fasterattn.backends import reference
from fasterattn.testing import _ties
from fasterattn.testing._verify import plain_attention, plain_float64

# 16 MiB of float64. The reference holds about ten tensors of this size at once.
_SCORES_IN_A_BLOCK = 2**21
_DIFFERENTIABLE = fields_with(Role.DIFFERENTIABLE)


class Expected(NamedTuple):
    plain: Tensor  # from unfused PyTorch in the inputs' dtype
    exact: Tensor  # float64


class Forward(NamedTuple):
    output: Expected
    lse: Expected
    leeway: _ties.Leeway


def forward(problem: Problem) -> Forward:
    """The results at any rank. Only a block of rows has its scores in memory at a time."""
    with torch.no_grad():
        found = over_batch_axes(_block_by_block, problem)
    return Forward(Expected(*found[:2]), Expected(*found[2:4]), _ties.Leeway(*found[4:]))


def gradients(problem: Problem, output_grad: Tensor, names: Sequence[str]) -> list[Expected]:
    """Those of the fields with these `names`, for a small problem at rank 4 with no top-k."""

    def plainly(dtype: torch.dtype, gain: int = 1) -> list[Tensor]:
        cast = _in_dtype(problem, dtype)
        leaves = {name: getattr(cast, name).detach().requires_grad_() for name in names}
        output = reference.attention(cast._replace(**leaves), dtype)[0]
        grads = torch.autograd.grad(output, [*leaves.values()], gain * output_grad.to(dtype))
        return [grad / gain for grad in grads]

    exact = plainly(torch.float64)
    if problem.query.dtype is torch.float64:  # a tripled seed rounds afresh
        plain = [*map(plain_float64, exact, plainly(torch.float32), plainly(torch.float64, 3))]
    else:
        plain = plainly(problem.query.dtype)
    return [*map(Expected, plain, exact)]


def _block_by_block(problem: Problem) -> list[Tensor]:
    batch, heads, queries, _ = problem.query.shape
    step = max(1, _SCORES_IN_A_BLOCK // max(1, batch * heads * problem.key.shape[2]))
    # The bias may be L x S, so the reference is left to cast each block of it.
    unbiased = problem._replace(bias=None)
    dtypes = [torch.float64] + [torch.float32] * (problem.query.dtype is torch.float64)
    forms = [problem, *(_in_dtype(unbiased, x)._replace(bias=problem.bias) for x in dtypes)]
    whole: list[Tensor] = []
    for start in range(0, max(queries, 1), step):
        rows = slice(start, start + step)
        parts = _block(*(select_rows(form, rows) for form in forms))
        whole = whole or [x.new_empty(batch, heads, queries, *x.shape[3:]) for x in parts]
        for result, part in zip(whole, parts, strict=True):
            result[:, :, rows] = part
    return whole


def _block(problem: Problem, wide: Problem, narrow: Problem | None = None) -> list[Tensor]:
    """The tensors of a `Forward`, in order. A float64 problem also comes in float32: `narrow`."""
    with reference.without_autocast(problem.query):
        scores = reference.scores(wide)
        kept = reference.keep_top_k(scores, problem.top_k) != -math.inf
        _check_hidden_values(wide, kept)
        output, lse = reference.attention(wide)
        plain_output, plain_lse = plain_attention(narrow or problem, kept)
        if narrow is not None:
            plain_output = plain_float64(
                output, plain_output, _summed_backwards(wide, scores, kept)
            )
            plain_lse = plain_float64(lse, plain_lse, lse)
        leeway = _ties.leeway(wide, scores, output, lse, problem.query.dtype)
    return [plain_output, output, plain_lse, lse, *leeway]


def _summed_backwards(problem: Problem, scores: Tensor, kept: Tensor) -> Tensor:
    """The output, rounded afresh. Over thousands of keys, the reference's own error shows."""
    weights, _ = reference.softmax(scores.masked_fill(~kept, -math.inf), problem.sinks)
    return weights.flip(-1) @ reference.per_query_head(problem.value, problem).flip(-2)


def _check_hidden_values(problem: Problem, kept: Tensor) -> None:
    is_finite = problem.value.isfinite().all(-1)
    if is_finite.all():
        return
    group = kept.shape[1] // is_finite.shape[1]
    if (~kept & ~is_finite.repeat_interleave(group, 1)[:, :, None]).any():
        raise ValueError(
            "value holds NaN or an infinity at a key that some query does not attend to, and that "
            "cannot be judged: a kernel may skip the key, or multiply it by 0. Pass "
            "value.nan_to_num(0, 0, 0) to require that it is skipped"
        )


def _in_dtype(problem: Problem, dtype: torch.dtype) -> Problem:
    given = {name: getattr(problem, name) for name in (*_DIFFERENTIABLE, "alibi_slopes")}
    cast: dict[str, Any] = {name: x.to(dtype) for name, x in given.items() if x is not None}
    return problem._replace(**cast)
