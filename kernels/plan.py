"""Turns a `Problem` into the kernels' arguments, and chooses each launch's tiles and grid."""

import functools
import math
from typing import Any, NamedTuple

import torch

from fasterattn._core.dropout import drop_threshold, keep_scale
from fasterattn._core.problem import TILE, Problem, Role, any_is_set, fields_with
from fasterattn.kernels import tile_lists, tuning
from fasterattn.kernels.aligned_bias import aligned_view
from fasterattn.kernels.arguments import (
    LONGEST,
    Call,
    Dropout,
    Region,
    Spec,
    Tiles,
    broadcast_view,
    ceil_div,
    constant,
    encode,
    in_halves,
    power_of_two,
    view,
)
from fasterattn.kernels.program import Buffer, Program
from fasterattn.kernels.sequences import ADDED_SEQUENCES, checked_sequences

MOST_SPLITS = 64  # one program merges a row's pieces in registers
_MOST_DECODED = 16  # queries in a sequence; up to here the smallest tile holds them all
_PROGRAMS_PER_PROCESSOR = 4  # enough to hide memory latency, and to even out the last wave
_FEWEST_KEYS_PER_SPLIT = 256  # a shorter piece spends its time starting and merging
_KEYS_PER_CHUNK_QUERY = 8  # from here on, partial sums are small beside the keys and values
_FEWEST_TERMS_FOR_TF32 = 16  # its three passes round a shorter sum more than float32 does
_SMALLEST_FOLDED_SCALE = 2.0**-100  # below this, the scale times log2(e) may round to 0
_PER_SCORE, _NEED_SCALED_SCORES = fields_with(Role.PER_SCORE), fields_with(Role.SCALED_SCORES)


class Tiling(NamedTuple):
    rows: int
    keys: int
    fold: int
    warps: int
    stages: int
    spec: Spec
    halves: bool  # whether wide heads are taken in two parts


class Plan(NamedTuple):
    """A call with at least one row, and the region of it that launches cover."""

    program: Program
    problem: Problem  # of buffers
    call: Call
    region: Region
    classified: tile_lists.Classified | None
    most_queries: int  # in one sequence
    most_keys: int
    unscaled: bool

    @property
    def top_k(self) -> int | None:
        """See `binding_top_k`."""
        return self.problem.top_k

    @property
    def is_decoding(self) -> bool:
        return self.most_queries <= _MOST_DECODED

    @property
    def is_short_chunk(self) -> bool:
        """Whether a few queries meet many keys, so that rows alone may not fill the GPU."""
        return self.is_decoding or self.reach >= _KEYS_PER_CHUNK_QUERY * self.most_queries

    @property
    def reach(self) -> int:
        """The most keys that one query sees."""
        return min(self.most_keys, self.region.highest - self.region.lowest + 1)

    def tiling(self, kernel: str) -> Tiling:
        """For forward, query_grad, key_grad, bias_grad, selection or weights."""
        query, tiles = self.problem.query, self.call.tiles
        name = self.table_row(kernel)
        head_size = max(query.shape[3], self.problem.value.shape[3])
        rows, keys, warps, stages = tuning.entry(name, query.dtype.itemsize, head_size)
        fold = self._fold(rows) if name == "decode" or kernel == "forward" else 1
        if tiles is not None:
            keys = min(keys, TILE)
            if tiles.entries is not None and self.call.bias is None:
                # Triton shares the stages between the list's loads and those that they address.
                # Tiles of a bias would not leave room for that many.
                stages = 2 * stages - 1
        # The selection ignores torch's setting, which could change before the backward pass.
        allow_tf32 = kernel != "selection" and self.program.allows_tf32
        chip = tuning.architecture()
        exact = chip.exact_products if query.shape[3] >= _FEWEST_TERMS_FOR_TF32 else "ieee"
        spec = Spec(
            rows=rows,
            keys=keys,
            fold=fold,
            transposed=kernel == "key_grad",
            unscaled=self.unscaled,
            shifted=self.unscaled and query.dtype is not torch.float32,
            cut=self.top_k is not None,
            precision=chip.fast_products if allow_tf32 else exact,
            has_bias=self.call.bias is not None,
            has_tiles=tiles is not None,
        )
        # Triton splits a product that is wider than tall among warps by column, and so through
        # shared memory. For `key_grad` the cure costs more instructions than that does.
        halves = chip.has_warp_products and query.dtype.itemsize == 2 and rows >= TILE
        halves = halves and kernel in ("forward", "query_grad")
        return Tiling(rows, keys, fold, warps, stages, _constants(spec), halves)

    def _fold(self, rows: int) -> int:
        """How many heads of a group share a tile, and so each read of the keys and values."""
        tiles, group, queries = self.call.tiles, self.region.group, self.most_queries
        if not self.is_short_chunk or (tiles is not None and tiles.spans.head_stride != 0):
            return 1
        fold = min(power_of_two(group), rows)
        folded_tiles = ceil_div(group, fold) * ceil_div(queries, rows // fold)
        return fold if self.is_decoding or folded_tiles < group * ceil_div(queries, rows) else 1

    def table_row(self, kernel: str) -> str:
        """The row of the tuning table that `kernel` uses here."""
        if self.is_decoding and kernel in ("forward", "selection", "weights"):
            return "decode"
        if kernel in ("selection", "weights"):
            return "scores"
        if kernel == "bias_grad":
            return "general_query_grad"
        # Options take registers and shared memory.
        call = self.call
        if any_is_set(self.problem, _PER_SCORE):
            return f"general_{kernel}"
        # A list serves only TILE rows: unless, as for padding, all rows share one.
        listed = call.tiles is not None and (kernel == "key_grad" or call.tiles.spans.line_stride)
        return f"masked_{kernel}" if listed else kernel

    def row_blocks(self, tiling: Tiling) -> int:
        region, step = self.region, tiling.rows // tiling.fold
        blocks = ceil_div(region.first_row + region.rows, step) - region.first_row // step
        return blocks + region.sequences - 1

    def row_programs(self, tiling: Tiling) -> int:
        folds = ceil_div(self.region.group, tiling.fold)
        return self.region.batches * self.region.key_heads * folds * self.row_blocks(tiling)

    def key_programs(self, tiling: Tiling) -> int:
        blocks = ceil_div(self.region.keys, tiling.keys) + self.region.sequences - 1
        return self.region.batches * self.region.key_heads * blocks

    def splits(self, programs: int) -> int:
        """Into how many pieces to cut each block's keys, so that the GPU is full."""
        wanted = tuning.architecture().processors * _PROGRAMS_PER_PROCESSOR // programs
        return max(min(wanted, self.reach // _FEWEST_KEYS_PER_SPLIT, MOST_SPLITS), 1)

    def tiles(self, by_column: bool) -> Tiles | None:
        if self.classified is not None:
            length = self.region.queries if by_column else self.region.keys
            return tile_lists.list_classified(self.program, self.classified, length, by_column)
        if self.problem.tile_offsets is not None and self.region.keys:
            return tile_lists.list_sparse(self.problem, by_column)
        return None

    def with_fields(self, **of_call: Any) -> "Plan":
        return self._replace(call=self.call._replace(**of_call))

    def encoded_region(self) -> Region:
        return Region._make(map(encode, self.region))

    def launch(self, kernel: Any, grid: tuple[int, ...], tiling: Tiling, *arguments: Any) -> None:
        arguments = self.call, self.encoded_region(), tiling.spec, *arguments
        if tiling.halves:
            arguments = tuple(in_halves(argument, tiling.rows) for argument in arguments)
        self.program.launch(kernel, grid, *arguments, warps=tiling.warps, stages=tiling.stages)


def make_plan(program: Program, problem: Problem, statistics: Buffer | None) -> Plan:
    """Also launches the kernels that prepare the problem's mask and offsets."""
    region, most_keys, top_k = whole_region(problem), longest_row(problem), binding_top_k(problem)
    most_queries = _at_most(region.queries, problem.max_queries)
    problem = problem._replace(top_k=top_k)
    if statistics is None and top_k is not None:  # they hold the thresholds
        statistics = program.scratch(torch.float32, region.batches, region.heads, 3, region.queries)

    sequences = None
    if problem.query_starts is not None and problem.key_starts is not None:
        starts = problem.query_starts, problem.key_starts
        sequences = checked_sequences(
            program, starts, (region.queries, region.keys), (most_queries, most_keys)
        )
    dropout = None
    if problem.seed is not None:
        chance = problem.dropout_p
        dropout = Dropout(problem.seed, float(drop_threshold(chance)), keep_scale(chance))

    bias = None
    if problem.bias is not None and most_queries > _MOST_DECODED:
        bias = aligned_view(program, problem.bias, region.keys)
    elif problem.bias is not None:  # too small a share of the reads to be worth a launch
        bias = broadcast_view(problem.bias, region.keys)

    # If no option needs it sooner, the scores' scale joins log2(e): one multiplication fewer each.
    scale = float(problem.score_scale)
    unscaled = scale >= _SMALLEST_FOLDED_SCALE and not any_is_set(problem, _NEED_SCALED_SCORES)
    call = Call(
        query=view(problem.query),
        key=view(problem.key),
        value=view(problem.value),
        statistics=statistics,
        scale=scale,
        to_log2=math.log2(math.e) * (scale if unscaled else 1),
        softcap=problem.softcap,
        bias=bias,
        alibi_slopes=problem.alibi_slopes,
        extra_distance=float(abs(problem.query_offset - region.offset)),
        sinks=problem.sinks,
        dropout=dropout,
        tiles=None,
        sequences=sequences,
    )
    mask = _mask_to_classify(problem)
    classified = None if mask is None or not region.keys else tile_lists.classify(program, mask)
    plan = Plan(program, problem, call, region, classified, most_queries, most_keys, unscaled)
    tiles = plan.tiles(by_column=False)
    return plan if tiles is None else plan.with_fields(tiles=tiles)


def _mask_to_classify(problem: Problem) -> Any:
    """A bias that all heads share may be an additive mask. Any other is too big to read twice."""
    bias: Any = problem.bias
    if problem.mask is not None or problem.tile_offsets is not None or bias is None:
        return problem.mask
    return bias if bias.shape[1] == 1 or bias.strides[1] == 0 else None


def longest_row(problem: Problem) -> int:
    """The most keys in one sequence."""
    return _at_most(problem.key.shape[2], problem.max_keys)


def binding_top_k(problem: Problem) -> int | None:
    """None if every key is kept anyway."""
    top_k = problem.top_k
    return top_k if top_k is not None and top_k < longest_row(problem) else None


def whole_region(problem: Problem) -> Region:
    batch, heads, queries, _ = problem.query.shape
    _, key_heads, keys, _ = problem.key.shape
    if max(queries, keys) > LONGEST:
        raise ValueError(
            f'backend="triton" takes up to {LONGEST} tokens, got {queries} queries and {keys} keys'
        )
    # No key is this far from any query, even after a packed sequence's shift.
    reach, offset = queries + keys, problem.query_offset
    lowest = -reach if problem.left is None else offset - problem.left
    highest = reach if problem.right is None else offset + problem.right
    diagonals = (min(max(number, -reach), reach) for number in (lowest, highest, offset))
    starts = problem.query_starts
    sequences = 1 if starts is None else starts.shape[0] - 1 + ADDED_SEQUENCES
    sizes = heads, heads // key_heads, queries, keys, sequences
    # Blocks differ in their work if only one side of the band is bounded.
    is_triangle = problem.left is None and problem.right is not None and starts is None
    wave = tuning.architecture().processors * _PROGRAMS_PER_PROCESSOR if is_triangle else 0
    return Region._make((*sizes, *diagonals, wave, 0, batch, 0, key_heads, 0, queries))


def _at_most(length: int, bound: int | None) -> int:
    return length if bound is None else min(length, bound)


@functools.cache
def _constants(spec: Spec) -> Spec:
    return Spec._make(map(constant, spec))
