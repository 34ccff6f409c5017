"""Compares a backend with the float64 reference. The tests and `fasterattn check` share this.

The rule: a kernel's largest error may be at most twice (gradients: three times) that of plain
PyTorch in the same dtype, plus 4 epsilons at the result's scale.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasterattn._core.problem import Problem, Role, fields_with, score_dtype
from fasterattn._core.quantised import with_wide_operands
from fasterattn._functional import routes
from fasterattn._functional.attention import attention, varlen_attention
from fasterattn._functional.normalise import Packing, describe
from fasterattn._functional.row_selection import select_rows
from fasterattn.backends import reference

_DIFFERENTIABLE = fields_with(Role.DIFFERENTIABLE)
_SEED = 20
_LEAST_ROUNDING = 4  # epsilons of a score: for its scale, its bias and a short dot product
_MOST_CLOSE_ROWS = 0.01  # at that rounding
_NEAR_THE_SCALE = 1 / 8


class Deviation(NamedTuple):
    name: str
    error: float
    allowed: float
    large_elements: int = 0  # those near the result's scale, among which the largest error falls

    @property
    def passes(self) -> bool:
        return self.error <= self.allowed


def deviation(name: str, ours: Tensor, plain: Tensor, exact: Tensor, factor: int = 2) -> Deviation:
    """`plain` is what unfused PyTorch gives in the dtype of `ours`; `exact`, in float64."""
    if ours.shape != exact.shape:
        raise AssertionError(f"{name} has shape {list(ours.shape)}, not {list(exact.shape)}")
    epsilon = torch.finfo(ours.dtype).eps
    ours, plain, exact = (tensor.detach().double() for tensor in (ours, plain, exact))
    finite = exact.isfinite()
    if not torch.allclose(ours[~finite], exact[~finite], equal_nan=True):
        return Deviation(name, math.inf, 0.0)
    if not finite.any():
        return Deviation(name, 0.0, 0.0)
    # Where plain PyTorch overflows, it excuses nothing.
    plain_error = (plain - exact)[finite].nan_to_num(0, 0, 0).abs().max()
    sizes = exact[finite].abs()
    allowed = factor * plain_error + 4 * epsilon * sizes.max()
    error = (ours - exact)[finite].abs().nan_to_num(math.inf, math.inf).max()
    large = (sizes >= _NEAR_THE_SCALE * sizes.max()).sum()
    return Deviation(name, float(error), float(allowed), int(large))


def compare(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    backend: str | None,
    gradients: bool = True,
    through_lse: bool = True,
    exact_scores: bool = False,
    output_grad: Tensor | None = None,
    return_lse: bool = True,
    **options: Any,
) -> list[Deviation]:
    """How far `attention` at rank 4 is from the definition, in its results and their gradients.

    With `top_k`, rows whose k-th and next scores are within rounding are left out, unless the
    caller says that the inputs give `exact_scores`. `cu_seqlens=(q, k)` tests a packed batch,
    and `cache`, a `Cache`, a KV cache. Narrow keys or values need `gradients=False`.
    A call with no `return_lse` takes other routes: one with `gradients`, and one without.
    """
    given = {"query": query, "key": key, "value": value, **options}
    for name in _DIFFERENTIABLE:
        if given.get(name) is not None:
            given[name] = given[name].detach().requires_grad_(gradients)
    ours = _seeded(lambda: _run(backend, given, return_lse))
    wide = _cast(given, torch.float64)
    problem, wide_problem = _seeded(lambda: _describe(given)), _seeded(lambda: _describe(wide))
    scores = reference.scores(wide_problem).detach()
    kept = reference.keep_top_k(scores, problem.top_k) != -math.inf
    judged = _judged_rows(wide_problem, scores, query.dtype, exact_scores)

    generator = torch.Generator().manual_seed(_SEED)
    if output_grad is None:
        output_grad = torch.randn(ours[0].shape, generator=generator).to(ours[0])
    if not judged.all():
        output_grad = output_grad * judged[..., None]
    lse_grad = torch.randn(judged.shape, generator=generator).to(
        query.device, score_dtype(problem.query.dtype)
    )
    result_grads = {"output": output_grad}
    if return_lse:
        result_grads["lse"] = lse_grad * judged * through_lse

    def results(
        returned: Sequence[Tensor], inputs: dict[str, Any], gain: int = 1
    ) -> dict[str, Tensor]:
        wanted = dict(zip(result_grads, returned, strict=False))
        found = {name: result[judged] for name, result in wanted.items()}
        if gradients:
            names = [name for name in _DIFFERENTIABLE if inputs.get(name) is not None]
            seeds = [result_grads[name].to(result.dtype) for name, result in wanted.items()]
            seeds = seeds if gain == 1 else [gain * seed for seed in seeds]
            grads = torch.autograd.grad([*wanted.values()], [inputs[name] for name in names], seeds)
            found |= {
                f"{name} gradient": grad / gain for name, grad in zip(names, grads, strict=True)
            }
        return found

    mine = results(ours, given)
    plain = results(plain_attention(problem, kept), given)
    exact = results(reference.attention(wide_problem), wide)
    if query.dtype is torch.float64:
        narrow = _cast(given, torch.float32)
        rough = results(plain_attention(_seeded(lambda: _describe(narrow)), kept), narrow)
        # `rough` misses a weight that is 1 in float32 only. Tripled seeds round its row afresh.
        again = results(plain_attention(_seeded(lambda: _describe(given)), kept), given, gain=3)
        plain = {name: plain_float64(x, rough[name], again[name]) for name, x in exact.items()}
    return [
        deviation(name, mine[name], plain[name], exact[name], 3 if "gradient" in name else 2)
        for name in mine
    ]


def check_rows(
    outputs: dict[str, Tensor], rows: Tensor, exact_scores: bool = False, **given: Any
) -> list[Deviation]:
    """Judges some `rows` of outputs that claim to be `attention(**given)`, at any size."""
    problem = select_rows(_describe(given), rows)
    wide_problem = select_rows(_describe(_cast(given, torch.float64)), rows)
    scores = reference.scores(wide_problem)
    kept = reference.keep_top_k(scores, problem.top_k) != -math.inf
    judged = _judged_rows(wide_problem, scores, problem.query.dtype, exact_scores)
    plain, exact = (
        plain_attention(problem, kept)[0][judged],
        reference.attention(wide_problem)[0][judged],
    )
    if problem.query.dtype is torch.float64:
        narrow = select_rows(_describe(_cast(given, torch.float32)), rows)
        plain = plain_float64(exact, plain_attention(narrow, kept)[0][judged], plain)
    return [deviation(name, x[:, :, rows][judged], plain, exact) for name, x in outputs.items()]


def plain_float64(exact: Tensor, in_float32: Tensor, in_float64: Tensor) -> Tensor:
    """Nothing wider shows float64's own error, so float32's is scaled down to stand for it."""
    ratio = torch.finfo(torch.float64).eps / torch.finfo(torch.float32).eps
    noise = torch.maximum(ratio * (in_float32 - exact).abs(), (in_float64 - exact).abs())
    return exact + 2 * noise  # the oracle is as far from the truth as the kernel


def _cast(given: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    return {
        name: x.detach().to(dtype).requires_grad_(x.requires_grad)
        if isinstance(x, Tensor) and x.is_floating_point()
        else x
        for name, x in given.items()
    }


def _seeded(run: Callable[[], Any]) -> Any:
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(_SEED)
        return run()


def _run(backend: str | None, given: dict[str, Any], return_lse: bool) -> Sequence[Tensor]:
    """The output, and the lse if it is asked for."""
    options: dict[str, Any] = given | {"return_lse": return_lse, "backend": backend}
    if "cache" in given:
        query, key, value = (options.pop(name) for name in ("query", "key", "value"))
        wanted = routes.OUTPUT_AND_LSE if options.pop("return_lse") else routes.OUTPUT
        return routes.run(wanted, query, key, value, options.pop("backend"), options)
    if "cu_seqlens" not in given:
        returned = attention(**options)
        return returned if return_lse else [returned]
    packed = [options.pop(name)[0].transpose(0, 1) for name in ("query", "key", "value")]
    returned = varlen_attention(*packed, *options.pop("cu_seqlens"), **options)
    return [x.transpose(0, 1)[None] for x in (returned if return_lse else [returned])]


def _describe(given: dict[str, Any]) -> Problem:
    options = {name: option for name, option in given.items() if name != "backend"}
    if "cu_seqlens" in options:
        options["packing"] = Packing(*options.pop("cu_seqlens"))
    return reference.without_cache(with_wide_operands(describe(**options)))


def plain_attention(problem: Problem, kept: Tensor) -> tuple[Tensor, Tensor]:
    """The reference in the inputs' own dtype, over the keys that the oracle kept."""
    return reference.attention(problem._replace(mask=kept, top_k=None), problem.query.dtype)


def _judged_rows(problem: Problem, scores: Tensor, dtype: torch.dtype, exact: bool) -> Tensor:
    """[B, H, L]: all but the rows whose selection could differ by rounding, given `dtype`."""
    if exact or problem.top_k is None or problem.top_k >= scores.shape[-1]:
        return scores.new_ones(scores.shape[:-1], dtype=torch.bool)
    last, following = scores.topk(problem.top_k + 1).values[..., -2:].unbind(-1)
    close = last - following <= score_rounding(problem, last, dtype)
    close &= following != -math.inf
    if close.sum() > most_close_rows(problem, close.numel()):
        raise AssertionError(f"{int(close.sum())} of {close.numel()} rows are too close to judge")
    return ~close


def score_rounding(problem: Problem, score: Tensor, dtype: torch.dtype) -> Tensor:
    """[B, H, L]: how far rounding may move a row's `score` against another, for `dtype` inputs."""
    # A dot product's rounding follows the size of its terms, even where they cancel.
    typical_key = problem.key.detach().nan_to_num(0, 0, 0).square().mean().sqrt()
    terms = abs(problem.score_scale) * problem.query.detach().norm(dim=-1) * typical_key
    return _epsilons(problem) * torch.finfo(score_dtype(dtype)).eps * (score.abs() + terms)


def most_close_rows(problem: Problem, rows: int) -> int:
    """How many of `rows` may be left unjudged. Random inputs give more as the rounding grows."""
    return math.ceil(_MOST_CLOSE_ROWS * _epsilons(problem) / _LEAST_ROUNDING * rows)


def _epsilons(problem: Problem) -> float:
    """A dot product of E terms rounds E partial sums, and those errors add as a random walk does.

    The difference of two scores then has a deviation of about sqrt(E) / 8 epsilons; and of twice
    that from a GPU's matrix units, which cut their sums. The 2 is for TF32's rounded operands.
    """
    return max(_LEAST_ROUNDING, 2 + math.sqrt(problem.query.shape[-1]))
