"""Takes a `Step`, and then attends to its cache."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from fasterattn import backends
from fasterattn._core.cache_step import Step
from fasterattn._core.problem import Problem
from fasterattn._core.torch_internals import may_autocast
from fasterattn._functional import routes
from fasterattn._operators import cache_ranges, cache_step
from fasterattn.flash_attn import _pages, _rotary


def attend(
    problem: Problem, step: Step, names: tuple[str, str], with_lse: bool
) -> Sequence[Tensor]:
    """The output, and the lse if it is wanted. `problem` lacks only its table and its ranges.

    `names` are the caller's for the step's table and lengths.
    """
    wanted = routes.OUTPUT_AND_LSE if with_lse else routes.OUTPUT
    backend = backends.choose(None, problem, wanted.beyond_output)
    sequences = (problem.query if step.table is None else step.table).shape[0]
    has_kernel = backend == "triton" and cache_step.can_run()
    prepare = cache_step.run if has_kernel else partial(in_pytorch, names)
    rotated, table, ranges = prepare(step, sequences, problem.query)
    query = problem.query if rotated is None else rotated.transpose(1, 2)
    problem = problem._replace(query=query, page_table=table, key_ranges=ranges)
    return routes.follow(wanted, backend, problem)


def in_pytorch(
    names: tuple[str, str], step: Step, sequences: int, like: Tensor
) -> tuple[Tensor | None, Tensor, Tensor]:
    """As `cache_step.run`. On the CPU, a bad length or page raises before anything is written."""
    table, lengths, device = step.table, step.lengths, like.device
    if table is None:
        table = torch.arange(sequences, dtype=torch.int32, device=device).unsqueeze(1)
    if lengths is None:
        lengths = torch.full((sequences,), step.length, device=device)
    ranges = cache_ranges.of(step, table, lengths, names)
    table, query, key = cache_ranges.narrowed(table), step.query, step.key
    if key is None:
        return None, table, ranges

    # Counted from the checked ranges, so that a compiler cannot write before the check.
    start = ranges[:, 1:] - step.appended
    places = start + torch.arange(step.appended, device=device)
    if query is not None:
        assert step.cos is not None and step.sin is not None
        rotated = partial(_rotary.rotated, cos=step.cos, sin=step.sin, interleaved=step.interleaved)
        count = query.shape[1] if step.queries_advance else 1
        if count == query.shape[1] == key.shape[1] and not may_autocast():  # in half the time
            both = rotated(torch.cat([query, key], 2), positions=places)
            query, key = both.split_with_sizes([query.shape[2], key.shape[2]], 2)
        else:
            query = rotated(query, positions=start + torch.arange(count, device=device))
            key = rotated(key, positions=places)
    _pages.append(step._replace(key=key), table, places)
    return query, table, ranges
