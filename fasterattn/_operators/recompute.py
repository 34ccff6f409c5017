"""Derivatives of any order, recomputed one block of rows at a time, in memory linear in the length.

A derivative is named by its steps from attention itself, which maps the five variables to the
output and the lse. Each step takes the inputs of the one before, and then more:

- `FORWARD` takes a tangent for each input, and gives one for each result;
- `REVERSE` takes a gradient for each result, and gives one for each input.

The inputs after the variables are its directions.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fasterattn import backends
from fasterattn._core.dropout import dropout_factors
from fasterattn._core.problem import Problem, score_dtype
from fasterattn._operators import formulas
from fasterattn._operators.blocks import AXES, Block, blocks, part_of
from fasterattn._operators.formulas import Constants, Tangents, Variables
from fasterattn.backends import reference

FORWARD, REVERSE = "f", "r"
VARIABLES = Variables._fields

Tensors = Sequence[Tensor | None]  # None is zero, or else not wanted


def signature(steps: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """What each input and each result is shaped like, by the names of `AXES`."""
    inputs: tuple[str, ...] = VARIABLES
    results: tuple[str, ...] = ("output", "lse")
    for step in steps:
        inputs, results = (inputs * 2, results) if step == FORWARD else (inputs + results, inputs)
    return inputs, results


def add_derivative(
    backend: str, problem: Problem, steps: str, directions: Tensors, totals: Tensors
) -> None:
    """Adds each result to its total, if it has one.

    The variables, directions and totals may all have the same further axes before their own.
    """
    input_names, result_names = signature(steps)
    inputs = [getattr(problem, name) for name in VARIABLES] + list(directions)
    inputs = [None if x is None else x.detach() for x in inputs]
    samples = _samples(problem._replace(**dict(zip(VARIABLES, inputs, strict=False))))
    if not samples:
        return
    further = problem.query.shape[:-4]
    dtype, wanted = score_dtype(problem.query.dtype), [total is not None for total in totals]
    # An operator's kernel runs with autograd shut out, and leaving inference mode lets it back in.
    with torch.inference_mode(False), torch.no_grad(), reference.without_autocast(problem.query):
        for derive in (_derive, _derive_row_by_row):
            for block in blocks(samples[0], math.prod(further)):
                parts = [
                    None if x is None else block.cut(x, AXES[name]).to(dtype)
                    for x, name in zip(inputs, input_names, strict=True)
                ]
                results = derive(_constants(backend, samples, further, block), steps, parts, wanted)
                for total, result, name in zip(totals, results, result_names, strict=True):
                    if total is not None and result is not None:
                        block.add(total, AXES[name], result)
            present = [total for total in totals if total is not None]
            if derive is _derive_row_by_row or all(x.sum().isfinite() for x in present):
                return
            for total in present:
                total.zero_()


def _samples(problem: Problem) -> list[Problem]:
    """The problems at rank 4. Only top-k's constants differ among them, so else just the first."""
    further = problem.query.shape[:-4]
    if not further:
        return [problem]
    variables = {name: x for name in VARIABLES if (x := getattr(problem, name)) is not None}
    places = range(further[0] if problem.top_k is not None else min(further[0], 1))
    parts: list[dict[str, Any]] = [{name: x[n] for name, x in variables.items()} for n in places]
    return [sample for part in parts for sample in _samples(problem._replace(**part))]


def _constants(
    backend: str, samples: list[Problem], further: Sequence[int], block: Block
) -> Constants:
    problem = samples[0]
    part = part_of(problem, block)
    zero = part.query.new_zeros((), dtype=score_dtype(part.query.dtype))
    seen = reference.visible(part)
    if part.top_k is not None and part.top_k < part.key.shape[2]:
        # The backend selects again by its own scores. PyTorch's would round differently, and so
        # could break a tie, or swap two keys that nearly tie.
        select = backends.kernels(backend).weights
        kept = torch.stack([select(part_of(sample, block))[0] != 0 for sample in samples])
        seen = kept.view(*further, *kept.shape[1:])
    added, places = None, block.places(zero.device)
    if part.alibi_slopes is not None:
        rows, keys = places[2] - block.rows.start, places[3] - block.keys.start
        distances = keys - (rows[:, None] + block.query_offset)
        added = -reference.slope_of_each_row(part) * distances.abs()
    if seen is not None:
        added = torch.where(seen, zero if added is None else added, -math.inf)
    dropout = None
    if problem.seed is not None:
        like = zero.expand(*part.query.shape[:3], part.key.shape[2])
        dropout = dropout_factors(problem.seed, problem.dropout_p, like, places)
    return Constants(part, added, dropout)


def _derive(constants: Constants, steps: str, inputs: Sequence[Any], wanted: list[bool]) -> Tensors:
    """The results on one block, with a graph if gradients are enabled."""
    if not steps:
        return formulas.values(constants, Variables(*inputs), with_lse=wanted[1])
    count = len(signature(steps[:-1])[0])
    inputs, directions = inputs[:count], inputs[count:]
    if steps == FORWARD:
        return formulas.tangents(constants, Variables(*inputs), Tangents(*directions))
    given, keeps_graph = [x is not None for x in directions], torch.is_grad_enabled()
    if steps == REVERSE * 2 and not keeps_graph:
        *variables, output_grad, lse_grad = inputs
        at, problem = Variables(*variables), constants.problem
        if lse_grad is None and at.sinks is None and problem.softcap is None:
            return formulas.second_order(constants, at, output_grad, Tangents(*directions), wanted)
    with torch.enable_grad():
        is_reverse = steps[-1] == REVERSE
        tracked = _tracked(inputs, wanted if is_reverse else given)
        inputs = [x if own is None else own for x, own in zip(inputs, tracked, strict=True)]
        results = _derive(constants, steps[:-1], inputs, given if is_reverse else wanted)
        if is_reverse:
            return _pull_back(results, directions, tracked, keeps_graph)
        # Forward mode does not nest. Pulling back is linear, and its transpose pushes forward.
        probes = _tracked([None if x is None else torch.zeros_like(x) for x in results], wanted)
        pulled = _pull_back(results, probes, tracked, keeps_graph=True)
        return _pull_back(pulled, directions, probes, keeps_graph)


def _derive_row_by_row(
    constants: Constants, steps: str, inputs: Sequence[Any], wanted: list[bool]
) -> Tensors:
    """As `_derive`, if NaN or infinity is about. Each row gets zeros for what it does not see."""
    (input_names, result_names), at = signature(steps), Variables(*inputs[: len(VARIABLES)])
    *_, heads, rows, _ = at.query.shape
    *_, key_heads, keys, _ = at.key.shape
    zero = at.query.new_zeros(())
    added = (zero if constants.added is None else constants.added).expand(
        *at.query.shape[:-1], keys
    )
    if at.bias is not None:
        added = added.masked_fill(at.bias == -math.inf, -math.inf)
    shapes = {name: x.shape for name, x in at._asdict().items() if x is not None}
    shapes |= {"output": (*at.query.shape[:-1], at.value.shape[-1]), "lse": at.query.shape[:-1]}
    totals = [
        zero.new_zeros(shapes[x]) if y else None for x, y in zip(result_names, wanted, strict=True)
    ]

    whole = slice(0, at.query.shape[-4])
    for head, row in itertools.product(range(heads), range(rows)):
        member, group = slice(head, head + 1), head * key_heads // heads
        one = Block(
            whole, member, slice(group, group + 1), slice(row, row + 1), slice(0, keys), whole, 0
        )
        own: Any = [
            x if x is None else one.cut(x, AXES["bias"]) for x in (added, constants.dropout)
        ]
        seen = own[0] != -math.inf
        shown = {
            "query": seen.any(-1, keepdim=True),
            "key": seen.mT,
            "value": seen.mT,
            "bias": seen,
        }
        parts = [
            None if x is None else _where_shown(one.cut(x, AXES[name]), shown.get(name))
            for x, name in zip(inputs, input_names, strict=True)
        ]
        results = _derive(Constants(constants.problem, *own), steps, parts, wanted)
        for total, result, name in zip(totals, results, result_names, strict=True):
            if total is not None and result is not None:
                place = one.cut(total, AXES[name])
                place.add_(_where_shown(result, shown.get(name)).sum_to_size(place.shape))
    return totals


def _where_shown(tensor: Tensor, shown: Tensor | None) -> Tensor:
    return tensor if shown is None else tensor.where(shown, 0)


def _tracked(tensors: Tensors, chosen: list[bool]) -> Tensors:
    """A node of its own in the graph for each chosen tensor."""

    def node(x: Tensor) -> Tensor:
        return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()

    pairs = zip(tensors, chosen, strict=True)
    return [node(x) if x is not None and is_chosen else None for x, is_chosen in pairs]


def _pull_back(results: Tensors, grads: Tensors, inputs: Tensors, keeps_graph: bool) -> Tensors:
    pairs = [
        (result, grad)
        for result, grad in zip(results, grads, strict=True)
        if result is not None and grad is not None and result.requires_grad
    ]
    present = [x for x in inputs if x is not None]
    if not pairs or not present:
        return [None] * len(inputs)
    outputs, seeds = zip(*pairs, strict=True)
    found = iter(
        torch.autograd.grad(outputs, present, seeds, create_graph=keeps_graph, allow_unused=True)
    )
    return [None if x is None else next(found) for x in inputs]
