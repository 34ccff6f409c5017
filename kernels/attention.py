"""The passes of the Triton backend. Each allocates its results, then runs its program."""

from typing import cast

import torch
from torch import Tensor

from fasterattn._core.indices import PADDING
from fasterattn._core.problem import (
    Gradients,
    Problem,
    Saved,
    empty_like_rows,
    empty_output,
    empty_statistics,
    empty_top_k_indices,
    empty_weights,
    with_adjacent_features,
)
from fasterattn._core.tile_bits import sorted_lines
from fasterattn.kernels import bias_grad, key_grad, listed_grad, query_grad, selection
from fasterattn.kernels.arguments import broadcast_view
from fasterattn.kernels.forward import attend, output_views
from fasterattn.kernels.gradients import new_upstream
from fasterattn.kernels.planner import make_plan, without_idle_top_k
from fasterattn.kernels.program import Buffer, Program, run
from fasterattn.kernels.softmax import ROW_SUM
from fasterattn.kernels.weights import write_weights

_SIGN_BIT = -(2**31)


def forward(problem: Problem, for_backward: bool = False) -> tuple[Tensor, Saved | None]:
    output, residual, statistics = empty_output(problem), None, None
    if for_backward:
        statistics = empty_statistics(problem)
        residual = None if output.dtype is torch.float32 else torch.empty_like(output)
    run(_plan_forward, _with_lines(problem), output, residual, statistics)
    return output, None if statistics is None else Saved(output, residual, statistics)


def _plan_forward(
    program: Program,
    problem: Problem,
    output: Buffer,
    residual: Buffer | None,
    statistics: Buffer | None,
) -> None:
    if all(output.shape[:3]):
        for part in selection.chosen(make_plan(program, without_idle_top_k(problem), statistics)):
            attend(part, output, residual)


def weights(problem: Problem) -> tuple[Tensor, Tensor]:
    problem = problem._replace(value=problem.key[..., :0])
    result, statistics = empty_weights(problem).zero_(), empty_statistics(problem)
    if statistics.numel():
        run(_plan_weights, _with_lines(problem), empty_output(problem), statistics, result)
    # A NaN score makes its whole row NaN, the skipped tiles included.
    is_nan = statistics[:, :, ROW_SUM.value, :, None].isnan()
    return result.masked_fill_(is_nan, torch.nan), statistics


def _plan_weights(
    program: Program, problem: Problem, no_output: Buffer, statistics: Buffer, result: Buffer
) -> None:
    plan = make_plan(program, without_idle_top_k(problem), statistics)
    for part in selection.chosen_as_bits(plan):
        attend(part, no_output, None)
        tiling = part.tiling("weights")
        programs = part.row_programs(tiling)
        grid = programs, part.splits(programs)
        part.launch(write_weights, grid, tiling, broadcast_view(result, result.shape[3]))


def top_k_indices(problem: Problem) -> Tensor:
    wanted = cast(int, problem.top_k)
    top_k = min(wanted, problem.key.shape[2])
    problem = problem._replace(value=problem.key[..., :0], top_k=top_k)
    found = empty_top_k_indices(problem)
    if found.numel():
        run(_plan_top_k_indices, _with_lines(problem), found)
    # A mask's tiles and the caller's lists come in any order. Unsigned, the padding is greatest.
    rising = found.bitwise_xor_(_SIGN_BIT).sort().values.bitwise_xor_(_SIGN_BIT)
    return torch.nn.functional.pad(rising, (0, wanted - top_k), value=PADDING)


def _plan_top_k_indices(program: Program, problem: Problem, result: Buffer) -> None:
    selection.list_exactly(make_plan(program, problem, None), result)


def backward(
    problem: Problem,
    saved: Saved,
    output_grad: Tensor,
    lse_grad: Tensor | None,
    with_bias_grad: bool,
) -> Gradients:
    output, residual, statistics = saved
    if residual is None and problem.query.dtype is not torch.float32:
        raise ValueError(
            "residual is missing for a 16-bit output; compile or trace the graph again"
        )
    bias = problem.bias if with_bias_grad else None
    query, key, value = [empty_like_rows(operand, operand.shape[3]) for operand in problem[:3]]
    if not statistics.numel() or not key.shape[2]:
        zeros = None if bias is None else bias.new_zeros(bias.shape)
        return Gradients(query.zero_(), key.zero_(), value.zero_(), zeros)

    # Where several programs add to one element, they do so in float32.
    problem, is_listed = without_idle_top_k(problem), problem.indices is not None
    parts = [] if problem.top_k is None or is_listed else selection.regions(problem)
    several = is_listed or len(parts) > 1
    split_rows = is_listed or (several and parts[0].rows < query.shape[2])
    if split_rows:
        key, value = (torch.zeros_like(grad, dtype=torch.float32) for grad in (key, value))
    bias_sums = None if bias is None else bias_grad.new_sums(problem, bias, add=several)
    planner = _plan_listed_backward if is_listed else _plan_backward
    run(
        planner, _with_lines(problem), output, residual, statistics.contiguous(),
        with_adjacent_features(output_grad), None if lse_grad is None else lse_grad.contiguous(),
        query, key, value, bias_sums,
    )  # fmt: skip
    if split_rows:
        key, value = key.to(query.dtype), value.to(query.dtype)
    if bias is not None and bias_sums is not None:
        bias = bias_sums.sum_to_size(bias.shape).to(bias.dtype)
    return Gradients(query, key, value, bias)


def _plan_backward(program: Program, problem: Problem, *buffers: Buffer) -> None:
    output, residual, statistics, output_grad, lse_grad, query, key, value, bias_sums = buffers
    plan = make_plan(program, problem, statistics)
    parts, upstream = selection.regions(problem), new_upstream(plan, output_grad, lse_grad)
    by_column = plan.tiles(by_column=True) if key_grad.padding_of(plan) is None else None
    for selected in selection.recalled(plan):
        # Only now, so that the selection runs the very kernel that the forward pass compiled.
        part = selected.with_fields(lse_grad=lse_grad)
        query_grad.sum_region(part, upstream, output_views(output, residual), query)
        split_rows = parts[0].rows < plan.region.rows
        key_grad.sum_region(part.with_fields(tiles=by_column), upstream, key, value, split_rows)
        if bias_sums is not None:
            bias_grad.sum_region(part, upstream, bias_sums, add=len(parts) > 1)


def _plan_listed_backward(program: Program, problem: Problem, *buffers: Buffer) -> None:
    output, residual, statistics, output_grad, lse_grad, *gradients = buffers
    # Top-k chooses again, and must not write its thresholds to what was saved.
    for chosen in selection.chosen(make_plan(program, problem, None)):
        part = chosen.with_fields(statistics=statistics, lse_grad=lse_grad)
        listed_grad.sum_region(part, output_grad, output_views(output, residual), *gradients)


def _with_lines(problem: Problem) -> Problem:
    """A pickle or an exported program may hold a SparseMask that is listed by row alone."""
    if problem.tile_offsets is None or problem.tile_spans is not None:
        return problem
    spans, entries = sorted_lines(*problem.tiles()[:3], problem.key.shape[2])
    return problem._replace(tile_spans=spans, tile_entries=entries)
