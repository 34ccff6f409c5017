"""What the tolerance rule compares a result with: the definition, and plain PyTorch.

Every check goes through `expect`: those of the tests, the benchmarks, the command and users.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasterattn._core.problem import Problem, Role, fields_with
from fasterattn._functional.row_selection import select_rows
from fasterattn.backends import reference
from fasterattn.testing import _ties
from fasterattn.testing._rule import Deviation, deviation, plain_float64

Results = dict[str, Tensor]  # "output", "lse", and for instance "key gradient"
_DIFFERENTIABLE = fields_with(Role.DIFFERENTIABLE)


class Expected(NamedTuple):
    plain: Tensor  # from unfused PyTorch in the inputs' dtype
    exact: Tensor  # float64
    leeway: Tensor | None = None  # how far another choice among nearly tied keys could move it

    def nearest(self, result: Tensor) -> tuple[Tensor, Tensor]:
        """`plain` and `exact`, moved towards `result` as far as the leeway permits."""
        if self.leeway is None:
            return self.plain, self.exact
        shift = (result.detach() - self.exact).nan_to_num(0, 0, 0).clamp(-self.leeway, self.leeway)
        return self.plain + shift, self.exact + shift

    def judge(self, name: str, result: Tensor) -> Deviation:
        return deviation(name, result, *self.nearest(result), 3 if "gradient" in name else 2)


class Expectation(NamedTuple):
    results: dict[str, Expected]
    kept: Tensor  # bool [B, H, L, S]: the keys that each row attends to
    is_close: Tensor  # bool [B, H, L]: rounding may decide which those are
    seeds: Results  # the results' gradients that were given, with zeros in the close rows


def expect(
    describe: Callable[..., Problem],
    arguments: Mapping[str, Any],
    seeds: Results | None = None,
    exact_scores: bool = False,
) -> Expectation:
    """For `describe(**arguments)`, at rank 4. With `seeds`, each argument that requires a gradient
    has one among the results. With `exact_scores`, every tie is judged."""

    def plainly(dtype: torch.dtype | None, kept: Tensor, gain: int = 1) -> Results:
        """In the inputs' dtype or another, over the keys that the oracle kept."""
        leaves = _in_dtype(arguments, dtype, bool(seeds))
        problem = describe(**leaves)
        returned = reference.attention(problem._replace(mask=kept, top_k=None), problem.query.dtype)
        return results_of(returned, leaves, seeds or {}, gain)

    dtype, leaves = arguments["query"].dtype, _in_dtype(arguments, torch.float64, bool(seeds))
    with reference.without_autocast(arguments["query"]):
        wide = describe(**leaves)
        output, lse = reference.attention(wide)
        with torch.no_grad():
            scores = reference.scores(wide)
            kept = reference.keep_top_k(scores, wide.top_k) != -math.inf
            leeway = None if exact_scores else _ties.leeway(wide, scores, output, lse, dtype)
        is_close = torch.zeros_like(lse, dtype=torch.bool) if leeway is None else leeway.is_close
        if seeds and leeway is not None:
            seeds = {
                name: seed * ~(is_close[..., None] if name == "output" else is_close)
                for name, seed in seeds.items()
            }
        exact = results_of((output, lse), leaves, seeds or {})
        if dtype is torch.float64:
            # float32 misses a weight that is 1 only there. Tripled seeds round its row afresh.
            rough, again = plainly(torch.float32, kept), plainly(None, kept, gain=3)
            if wide.seed is None:
                again["output"] = _summed_backwards(wide, scores, kept)
            plain = {name: plain_float64(x, rough[name], again[name]) for name, x in exact.items()}
        else:
            plain = plainly(None, kept)
    results = {
        name: Expected(plain[name], x, getattr(leeway, name, None)) for name, x in exact.items()
    }
    return Expectation(results, kept, is_close, seeds or {})


def expect_rows(problem: Problem, rows: Any, exact_scores: bool = False) -> Expectation:
    """The output and the lse of some `rows`, whose scores alone are in memory."""
    return expect(
        lambda **fields: select_rows(Problem(**fields), rows), problem._asdict(), None, exact_scores
    )


def results_of(
    returned: Sequence[Tensor], arguments: Mapping[str, Any], seeds: Results, gain: int = 1
) -> Results:
    """The output and any lse that a call `returned`, and the gradients that `seeds` give."""
    results = dict(zip(("output", "lse"), returned, strict=False))
    if seeds:
        leaves = {name: x for name, x in arguments.items() if _learns(name, x)}
        scaled = [x.to(results[name].dtype) for name, x in seeds.items()]
        scaled = scaled if gain == 1 else [gain * x for x in scaled]  # a seed keeps its strides
        grads = torch.autograd.grad([results[name] for name in seeds], [*leaves.values()], scaled)
        results |= {f"{name} gradient": x / gain for name, x in zip(leaves, grads, strict=True)}
    return {name: x.detach() for name, x in results.items()}


def _learns(name: str, argument: Any) -> bool:
    return name in _DIFFERENTIABLE and argument is not None and argument.requires_grad


def _in_dtype(
    arguments: Mapping[str, Any], dtype: torch.dtype | None, with_gradients: bool
) -> dict[str, Any]:
    def cast(name: str, x: Any) -> Any:
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return x
        learns = with_gradients and _learns(name, x)
        if name == "bias" and not learns:  # it may be L x S, and the reference casts what it reads
            return x.detach()
        return x.detach().to(dtype or x.dtype).requires_grad_(learns)

    return {name: cast(name, x) for name, x in arguments.items()}


@torch.no_grad()
def _summed_backwards(problem: Problem, scores: Tensor, kept: Tensor) -> Tensor:
    """The output, rounded afresh. Over thousands of keys, the reference's own error shows."""
    weights, _ = reference.softmax(scores.masked_fill(~kept, -math.inf), problem.sinks)
    values = reference.per_query_head(problem.value, problem).nan_to_num(0, 0, 0)
    return weights.flip(-1) @ values.flip(-2)
