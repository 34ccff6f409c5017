"""Judges one result that claims to be `attention` of the given arguments."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor

from fasterattn._core import checks
from fasterattn._core.problem import Problem, score_dtype
from fasterattn._core.quantised import with_wide_operands
from fasterattn._functional.attention import attention
from fasterattn._functional.batching import over_batch_axes
from fasterattn._functional.normalise import describe
from fasterattn.testing._expected import Expected, expect_rows
from fasterattn.testing._faults import form_fault, value_fault
from fasterattn.testing._rule import rounded_deviation
from fasterattn.testing._ties import most_close_rows

# 16 MiB of float64. The reference holds about ten tensors of this size at once.
_SCORES_AT_ONCE = 2**21
_KEYWORDS = tuple(
    name
    for name, parameter in inspect.signature(attention).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
)


def assert_matches(
    output: Tensor | tuple[Tensor, Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    **options: Any,
) -> None:
    """Asserts that `output` is `attention(query, key, value, **options)`, but for rounding.

    Its largest error against float64 may be twice that of plain PyTorch in the same dtype, plus
    4 epsilons at the result's scale. With `return_lse=True`, `output` is `(output, lse)`. With a
    `precision`, the output is held to that one's promise instead.

    Raises:
        AssertionError: The shape, the dtype, the device or the values are wrong.
        ValueError, TypeError: `attention` refuses the arguments, or the result cannot be judged:
            with dropout, or if rounding decides the top-k keys in over 1% of the rows.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    results = _named(output, checks.flag("return_lse", options.get("return_lse", False)))
    problem = _problem(query, key, value, options)
    rank = max(query.dim(), key.dim(), value.dim())
    rows, dtype = problem.query.shape[-rank:-1], problem.query.dtype
    forms = {"output": ((*rows, problem.value.shape[-1]), dtype), "lse": (rows, score_dtype(dtype))}
    for name, result in results.items():
        if fault := form_fault(name, result, *forms[name], query.device):
            raise AssertionError(fault)

    with torch.no_grad():
        is_close, *parts = over_batch_axes(_expected_parts, problem)
    _check_enough_rows(problem, is_close)
    for (name, result), start in zip(results.items(), (0, 3), strict=False):
        expected = Expected(*(x.reshape(result.shape) for x in parts[start : start + 3]))
        if name == "output" and problem.precision is not None:
            _check_promise(problem.precision, result.detach(), *expected.nearest(result))
            continue
        if fault := value_fault(name, result, expected):
            raise AssertionError(fault)
        found, exact = expected.judge(name, result), expected.exact
        if exact.numel() and 0 < exact.nan_to_num(0, 0, 0).abs().max() <= found.allowed:
            warnings.warn(
                f"{name} matches, but so would zeros: plain PyTorch in {dtype} is so far off here "
                f"that {found.allowed:.2e} is allowed. Use smaller scores, or -inf to hide a key",
                stacklevel=2,
            )


def _expected_parts(problem: Problem) -> list[Tensor]:
    """Which rows are close, then the fields of `Expected` for the output and for the lse."""
    batch, heads, queries, _ = problem.query.shape
    step = max(1, _SCORES_AT_ONCE // max(1, batch * heads * problem.key.shape[2]))
    whole: list[Tensor] = []
    for start in range(0, max(queries, 1), step):
        rows = slice(start, start + step)
        expected = expect_rows(problem, rows)
        _check_hidden_values(problem, expected.kept)
        parts = [expected.is_close]
        for plain, exact, leeway in expected.results.values():
            parts += [plain, exact, torch.zeros_like(exact) if leeway is None else leeway]
        whole = whole or [x.new_empty(batch, heads, queries, *x.shape[3:]) for x in parts]
        for result, part in zip(whole, parts, strict=True):
            result[:, :, rows] = part
    return whole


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


def _check_promise(precision: Any, output: Tensor, plain: Tensor, exact: Tensor) -> None:
    __tracebackhide__ = True
    found = rounded_deviation(precision, output, plain, exact)
    if not found.passes:
        raise AssertionError(
            f"a head of output is off by {found.error:.2e} of its norm; "
            f'precision="{precision}" allows {found.allowed:.2e}'
        )


def _named(output: Any, with_lse: bool) -> dict[str, Tensor]:
    if not with_lse:
        checks.check_tensor("output", output)
        return {"output": output}
    if not isinstance(output, tuple | list) or len(output) != 2:
        raise TypeError(
            f"output must be the pair (output, lse) with return_lse, got {type(output).__name__}"
        )
    results = {"output": output[0], "lse": output[1]}
    for name, result in results.items():
        checks.check_tensor(name, result)
    return results


def _problem(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Problem:
    if unknown := [name for name in options if name not in _KEYWORDS]:
        raise TypeError(f"{unknown[0]} is not a keyword of attention: {', '.join(_KEYWORDS)}")
    if checks.probability("dropout_p", options.get("dropout_p", 0.0)) > 0:
        raise ValueError(
            f"dropout_p is {options['dropout_p']}, expected 0: which weights a kernel drops is "
            "its own choice, so its result cannot be judged"
        )
    defining = {name: x for name, x in options.items() if name not in ("backend", "return_lse")}
    problem = with_wide_operands(describe(query, key, value, **defining))
    if query.is_meta:
        raise ValueError("query is on the meta device, and has no values to judge")
    return problem


def _check_enough_rows(problem: Problem, is_close: Tensor) -> None:
    close, rows = int(is_close.sum()), is_close.numel()
    if close > most_close_rows(problem.query.shape[-1], rows) or 0 < close == rows:
        raise ValueError(
            f"top_k cannot be judged: in {close} of {rows} rows, the k-th and the next score are "
            "so close that rounding decides which key stays. Use random inputs or small integers, "
            "or pass the kernel's own choice as indices"
        )
