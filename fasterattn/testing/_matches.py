"""Judges one result that claims to be `attention` of the given arguments."""

import inspect
import warnings
from typing import Any

from torch import Tensor

from fasterattn._core import checks
from fasterattn._core.problem import Problem, score_dtype
from fasterattn._functional.attention import attention
from fasterattn._functional.normalise import describe
from fasterattn.testing import _expected, _rounding
from fasterattn.testing._faults import form_fault, value_fault
from fasterattn.testing._verify import deviation, most_close_rows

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
    forms = {"output": ((*rows, value.shape[-1]), dtype), "lse": (rows, score_dtype(dtype))}
    for name, result in results.items():
        if fault := form_fault(name, result, *forms[name], query.device):
            raise AssertionError(fault)

    expected = _expected.forward(problem)
    _check_enough_rows(problem, expected.leeway.is_close)
    for name, result in results.items():
        plain, exact, leeway = (
            x.reshape(result.shape)
            for x in (*getattr(expected, name), getattr(expected.leeway, name))
        )
        # In a row with a near tie, the nearest result that the leeway permits counts as exact.
        shift = (result.detach() - exact).nan_to_num(0, 0, 0).clamp(-leeway, leeway)
        if name == "output" and problem.precision is not None:
            _check_promise(problem.precision, result.detach(), plain + shift, exact + shift)
            continue
        found = deviation(name, result, plain + shift, exact + shift)
        if fault := value_fault(found, result, exact + shift):
            raise AssertionError(fault)
        if exact.numel() and 0 < exact.nan_to_num(0, 0, 0).abs().max() <= found.allowed:
            warnings.warn(
                f"{name} matches, but so would zeros: plain PyTorch in {dtype} is so far off here "
                f"that {found.allowed:.2e} is allowed. Use smaller scores, or -inf to hide a key",
                stacklevel=2,
            )


def _check_promise(precision: Any, output: Tensor, plain: Tensor, exact: Tensor) -> None:
    __tracebackhide__ = True
    found = _rounding.deviation(precision, output, plain, exact)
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
    problem = describe(query, key, value, **defining)
    if query.is_meta:
        raise ValueError("query is on the meta device, and has no values to judge")
    return problem


def _check_enough_rows(problem: Problem, is_close: Tensor) -> None:
    close, rows = int(is_close.sum()), is_close.numel()
    if close > most_close_rows(problem, rows) or 0 < close == rows:
        raise ValueError(
            f"top_k cannot be judged: in {close} of {rows} rows, the k-th and the next score are "
            "so close that rounding decides which key stays. Use random inputs or small integers, "
            "or pass the kernel's own choice as indices"
        )
