"""The three passes of the Triton backend, as sequences of launches on the current device."""

import torch
from torch import Tensor

from fasterattn._problem import (
    Gradients,
    Problem,
    empty_like_rows,
    empty_output,
    empty_statistics,
    empty_weights,
)
from fasterattn.kernels import bias_grad, selection
from fasterattn.kernels.arguments import broadcast_view, view
from fasterattn.kernels.backward import Upstream, key_grad, new_pairs, query_grad
from fasterattn.kernels.forward import attend
from fasterattn.kernels.plan import make_plan
from fasterattn.kernels.softmax import TOTAL
from fasterattn.kernels.weights import write_weights


def forward(problem: Problem, unrounded: bool = False) -> tuple[Tensor, Tensor]:
    output, statistics = empty_output(problem, unrounded), empty_statistics(problem)
    if statistics.numel():
        plan = make_plan(problem, statistics)
        for part in selection.selected(plan, selection.regions(plan), rank=True):
            attend(part, output)
    return output, statistics


def weights(problem: Problem) -> tuple[Tensor, Tensor]:
    problem = problem._replace(value=problem.key[..., :0])
    result, statistics = empty_weights(problem), empty_statistics(problem)
    if not statistics.numel():
        return result, statistics
    plan = make_plan(problem, statistics)
    result.zero_()
    for part in selection.selected(plan, selection.regions(plan), rank=True):
        attend(part, empty_output(problem))
        tiling = part.tiling("weights")
        programs = part.row_programs(tiling)
        grid = programs, part.splits(programs)
        part.launch(write_weights, grid, tiling, broadcast_view(result, result.shape[3]))
    # A NaN score makes its whole row NaN, the skipped tiles included.
    return result.masked_fill_(
        statistics[:, :, TOTAL.value, :, None].isnan(), torch.nan
    ), statistics


def backward(
    problem: Problem,
    output: Tensor,
    statistics: Tensor,
    output_grad: Tensor,
    lse_grad: Tensor | None,
    with_bias_grad: bool,
) -> Gradients:
    bias = problem.bias if with_bias_grad else None
    query, key, value = (empty_like_rows(operand, operand.shape[3]) for operand in problem[:3])
    if not statistics.numel() or not key.shape[2]:
        zeros = None if bias is None else bias.new_zeros(bias.shape)
        return Gradients(query.zero_(), key.zero_(), value.zero_(), zeros)

    plan = make_plan(problem, statistics.contiguous())
    parts, by_column = selection.regions(plan), plan.tiles(by_column=True)
    lse_grad = None if lse_grad is None else lse_grad.contiguous()
    normalisers, centres = new_pairs(statistics), new_pairs(statistics)
    roundings = centres if problem.seed is None else new_pairs(statistics)
    upstream = Upstream(view(output), view(output_grad), normalisers, centres, roundings)
    # Where several launches add to one element, they do so in float32.
    split_rows = parts[0].rows < plan.region.rows
    if split_rows:
        key, value = (torch.zeros_like(grad, dtype=torch.float32) for grad in (key, value))
    bias_sums = None if bias is None else bias_grad.new_sums(problem, bias, add=len(parts) > 1)

    for selected in selection.selected(plan, parts, rank=False):
        # Only now, so that the selection runs the very kernel that the forward pass compiled.
        part = selected.with_fields(lse_grad=lse_grad)
        tiling = part.tiling("query_grad")
        part.launch(query_grad, (part.row_programs(tiling),), tiling, upstream, view(query))
        tiling, results = part.tiling("key_grad"), (view(key), view(value))
        grid = (part.key_programs(tiling),)
        part.with_fields(tiles=by_column).launch(
            key_grad, grid, tiling, upstream, *results, split_rows
        )
        if bias_sums is not None:
            bias_grad.sum_region(part, upstream, bias_sums, add=len(parts) > 1)

    if bias is not None and bias_sums is not None:
        bias = bias_sums.sum_to_size(bias.shape).to(bias.dtype)
    return Gradients(query, key.to(query.dtype), value.to(query.dtype), bias)
