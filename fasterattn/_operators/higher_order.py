"""The operator for every derivative that the kernels lack. Its own derivatives are calls of it.

The number of directions and results grows with the order, but torch batches an operator only if
those are fixed. So each travels as one flat tensor, beside flags for what that holds.
"""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from fasterattn._core.checks import LEARNED_SLOPES, NO_CACHE_DERIVATIVE
from fasterattn._core.problem import Problem, score_dtype
from fasterattn._operators import library, saving
from fasterattn._operators.blocks import AXES
from fasterattn._operators.differentiable import Rules, differentiable
from fasterattn._operators.recompute import (
    FORWARD,
    REVERSE,
    VARIABLES,
    Tensors,
    add_derivative,
    signature,
)
from fasterattn._operators.vmap import call_on_each

_OWN = ["str steps", "Tensor directions", "bool[] given", "bool[] wanted"]
_DIRECTIONS, _FIELDS = 2, 1 + len(_OWN)  # places among the operator's arguments
_VARIABLES = [Problem._fields.index(name) for name in VARIABLES]
_SLOPES = Problem._fields.index("alibi_slopes")  # which must be seen to be refused a derivative
SHOWN_FIELDS = 1 + max(*_VARIABLES, _SLOPES)  # to autograd
_pick_variables = itemgetter(*_VARIABLES)


def derivative(
    backend: str, problem: Problem, steps: str, directions: Tensors, wanted: Sequence[bool]
) -> Tensors:
    """The `wanted` results of the derivative that `steps` name; see `recompute`."""
    if problem.page_table is not None:
        raise NotImplementedError(NO_CACHE_DERIVATIVE)
    given = [x is not None for x in directions]
    if not any(given) or not any(wanted):
        return [None] * len(wanted)
    flat = _call(backend, steps, _flat(problem, directions), given, list(wanted), *problem)
    names = signature(steps)[1]
    results = zip(_parts(problem, flat, names, wanted), names, strict=True)
    return [None if x is None else x.to(_dtype(problem, name)) for x, name in results]


def variables_in(fields: Sequence[Any], absent: Any = None) -> list[Any]:
    """Of one entry for each of the `SHOWN_FIELDS`, those of the variables."""
    if fields[_SLOPES] is not absent:
        raise ValueError(LEARNED_SLOPES)
    return [*_pick_variables(fields)]


def as_fields(of_variables: Tensors) -> Tensors:
    """The inverse of `variables_in`."""
    fields: list[Tensor | None] = [None] * SHOWN_FIELDS
    for n, place in enumerate(_VARIABLES):
        fields[place] = of_variables[n]
    return fields


def _shape(problem: Problem, name: str) -> Sequence[int]:
    """Without any axes that vmap has put before."""
    if name in VARIABLES:
        return getattr(problem, name).shape[-len(AXES[name]) :]
    rows = problem.query.shape[-4:-1]
    return rows if name == "lse" else (*rows, problem.value.shape[-1])


def _dtype(problem: Problem, name: str) -> torch.dtype:
    if name in VARIABLES:
        return getattr(problem, name).dtype
    return score_dtype(problem.query.dtype) if name == "lse" else problem.query.dtype


def _flat(problem: Problem, tensors: Tensors) -> Tensor:
    further, dtype = problem.query.shape[:-4], score_dtype(problem.query.dtype)
    present = [x.to(dtype) for x in tensors if x is not None]
    lines = [x.reshape(*further, math.prod(x.shape[len(further) :])) for x in present]
    return torch.cat(lines, -1)


def _parts(problem: Problem, flat: Tensor, names: Sequence[str], held: Sequence[bool]) -> Tensors:
    """Views: the inverse of `_flat`."""
    shapes = [_shape(problem, name) for name, is_held in zip(names, held, strict=True) if is_held]
    parts, start = [], 0
    for shape in shapes:
        size = math.prod(shape)
        parts.append(flat.narrow(-1, start, size).view(*flat.shape[:-1], *shape))
        start += size
    return [parts.pop(0) if is_held else None for is_held in held]


def _zeros(
    backend: str, steps: str, directions: Tensor, given: Any, wanted: Any, *fields: Any
) -> Tensor:
    problem, names = Problem(*fields), zip(signature(steps)[1], wanted, strict=True)
    size = sum(math.prod(_shape(problem, name)) for name, is_wanted in names if is_wanted)
    return directions.new_zeros(*directions.shape[:-1], size)


def _run(
    backend: str, steps: str, directions: Tensor, given: Any, wanted: Any, *fields: Any
) -> Tensor:
    problem, (inputs, results) = Problem(*fields), signature(steps)
    totals = _zeros(backend, steps, directions, given, wanted, *fields)
    add_derivative(
        backend, problem, steps,
        _parts(problem, directions, inputs[len(VARIABLES) :], given),
        _parts(problem, totals, results, wanted),
    )  # fmt: skip
    return totals


def _mapped(op: Any, names: list[str], size: int, dims: Sequence[Any], arguments: Any) -> Any:
    """The variables and the directions take one more axis. For any other tensor, it loops."""
    given, carried = dict(zip(names, arguments, strict=False)), (*VARIABLES, "directions")
    mapped = {
        name: given[name].movedim(dim, 0)
        for name, dim in zip(names, dims, strict=False)
        if isinstance(dim, int)
    }
    if mapped.keys() - carried:
        return call_on_each(lambda **each: [op(**each)], given, mapped, size)[0], 0
    shared = {name: x.expand(size, *x.shape) for name in carried if (x := given[name]) is not None}
    return op(**given | shared | mapped), 0


def _save(ctx: Any, inputs: Sequence[Any], _: Tensor) -> None:
    ctx.backend, ctx.steps, directions, ctx.given, ctx.wanted, *fields = inputs
    saving.save(ctx, Problem(*fields), directions)


def _grads(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    problem, (directions,) = saving.restore(ctx)
    learned = variables_in(ctx.needs_input_grad[_FIELDS:], absent=False)
    wanted = learned + [is_given and ctx.needs_input_grad[_DIRECTIONS] for is_given in ctx.given]
    steps, given = ctx.steps + REVERSE, [*ctx.given, *ctx.wanted]
    flat = _call(ctx.backend, steps, torch.cat([directions, grad], -1), given, wanted, *problem)
    of_variables = _parts(problem, flat, VARIABLES, learned)
    of_directions = None
    if ctx.needs_input_grad[_DIRECTIONS]:
        size = directions.shape[-1]
        of_directions = flat.narrow(-1, flat.shape[-1] - size, size)
    return None, None, of_directions, None, None, *as_fields(of_variables)


def _tangent(inputs: Sequence[Any], _: Any, tangents: Tensors) -> Tensor:
    backend, steps, directions, given, wanted, *fields = inputs
    problem, of_variables = Problem(*fields), variables_in(tangents[_FIELDS:])
    of_directions = tangents[_DIRECTIONS]
    more = [x is not None for x in of_variables]
    more += [is_given and of_directions is not None for is_given in given]
    flat = _flat(problem, [directions, *of_variables, of_directions])
    return _call(backend, steps + FORWARD, flat, [*given, *more], wanted, *problem)


operator = library.define("derivative", [*_OWN, *library.REQUIRED_FIELDS], 1, _run, _zeros, _mapped)
_call = differentiable(
    "FasterAttentionDerivative",
    operator,
    _run,
    Rules(_FIELDS + SHOWN_FIELDS, _save, _grads, _tangent),
)
