"""Judges our own backends, for the tests, the benchmarks and `fasterattn check`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fasterattn._core.problem import Problem, Role, fields_with, score_dtype
from fasterattn._core.quantised import with_wide_operands
from fasterattn._functional import routes
from fasterattn._functional.attention import attention, varlen_attention
from fasterattn._functional.normalise import Packing, describe
from fasterattn.backends import reference
from fasterattn.testing._expected import Expectation, expect, expect_rows, results_of
from fasterattn.testing._rule import Deviation
from fasterattn.testing._ties import most_close_rows

_SEED = 20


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

    `cu_seqlens=(q, k)` tests a packed batch, and `cache`, a `Cache`, a KV cache. Narrow keys or
    values need `gradients=False`. A call with no `return_lse` takes other routes: one with
    `gradients`, and one without.
    """
    given = {"query": query, "key": key, "value": value, **options}
    for name in fields_with(Role.DIFFERENTIABLE):
        if given.get(name) is not None:
            given[name] = given[name].detach().requires_grad_(gradients)
    returned = _seeded(given, lambda: _run(backend, given, return_lse))
    seeds, output = {}, returned[0]
    if gradients:
        generator = torch.Generator().manual_seed(_SEED)
        if output_grad is None:
            output_grad = torch.randn(output.shape, generator=generator).to(output)
        seeds["output"] = output_grad
        if return_lse:
            drawn = torch.randn(output.shape[:-1], generator=generator) * through_lse
            seeds["lse"] = drawn.to(output.device, score_dtype(output.dtype))
    expected = expect(lambda **x: _seeded(x, lambda: _describe(x)), given, seeds, exact_scores)
    _require_enough_rows(query, expected)
    found = results_of(returned, given, expected.seeds)
    return [expected.results[name].judge(name, result) for name, result in found.items()]


def check_rows(
    outputs: dict[str, Tensor], rows: Tensor, exact_scores: bool = False, **given: Any
) -> list[Deviation]:
    """Judges some `rows` of outputs that claim to be `attention(**given)`, at any size."""
    expected = expect_rows(_describe(given), rows, exact_scores)
    _require_enough_rows(given["query"], expected)
    return [expected.results["output"].judge(name, x[:, :, rows]) for name, x in outputs.items()]


def _require_enough_rows(query: Tensor, expected: Expectation) -> None:
    close, rows = int(expected.is_close.sum()), expected.is_close.numel()
    if close > most_close_rows(query.shape[-1], rows):
        raise AssertionError(f"{close} of {rows} rows are too close to judge")


def _seeded(given: dict[str, Any], run: Callable[[], Any]) -> Any:
    """So that each run drops the same weights."""
    if not given.get("dropout_p"):
        return run()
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
