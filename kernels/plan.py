"""A call as the kernels take it, and each launch's tiles and grid."""

import functools
from typing import Any, NamedTuple

import torch

from fasterattn._core.problem import TILE, Problem, Role, any_is_set, features_of, fields_with
from fasterattn.kernels import tile_lists, tuning
from fasterattn.kernels.arguments import (
    Call,
    Region,
    Spec,
    Tiles,
    ceil_div,
    constant,
    decoded,
    encode,
    in_parts,
    power_of_two,
)
from fasterattn.kernels.cache import is_paged
from fasterattn.kernels.program import Program

MOST_SPLITS = 64  # one program merges a row's pieces in registers
MOST_DECODED = 16  # queries in a sequence; up to here the smallest tile holds them all
PROGRAMS_PER_PROCESSOR = 4  # enough to hide memory latency, and to even out the last wave
_FEWEST_KEYS_PER_SPLIT = 256  # a shorter piece spends its time starting and merging
_KEYS_PER_CHUNK_QUERY = 8  # from here on, partial sums are small beside the keys and values
_FEWEST_TERMS_FOR_TF32 = 16  # its three passes round a shorter sum more than float32 does
_WIDEST_SPLIT = 128  # past this head size, listed_grad's TF32 parts overflow sm_86's shared memory
_PER_SCORE = fields_with(Role.PER_SCORE)


class Tiling(NamedTuple):
    rows: int
    keys: int
    fold: int
    warps: int
    stages: int
    spec: Spec
    finer: tuple[int, int] | None  # the last arguments of `in_parts`, if wide heads are cut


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
        return self.problem.top_k

    @property
    def is_listed(self) -> bool:
        return self.call.lists is not None

    @property
    def is_decoding(self) -> bool:
        return self.most_queries <= MOST_DECODED

    @property
    def is_short_chunk(self) -> bool:
        """Whether a few queries meet many keys, so that rows alone may not fill the GPU."""
        return self.is_decoding or self.reach >= _KEYS_PER_CHUNK_QUERY * self.most_queries

    @property
    def reach(self) -> int:
        """The most keys that one query sees."""
        if self.is_listed:
            return decoded(self.call.lists.entries.width)
        return min(self.most_keys, self.region.highest - self.region.lowest + 1)

    def tiling(self, kernel: str) -> Tiling:
        """For forward, weights, selection, screen, or one of the four `*_grad` kernels."""
        query, tiles = self.problem.query, self.call.tiles
        name = self.table_row(kernel)
        head_size = max(query.shape[3], features_of(self.problem.value))
        rows, keys, warps, stages = tuning.entry(name, query.dtype.itemsize, head_size)
        chip, listed = tuning.architecture(), 0
        fold = self._fold(rows) if name == "decode" or kernel == "forward" else 1
        if self.is_listed:
            fold = min(power_of_two(self.region.group), rows) if self._heads_share_lists() else 1
            listed = 1 if self.region.queries == 1 else rows // fold
            keys *= chip.listed_keys_factor
        elif tiles is not None:
            keys = min(keys, TILE)
        lists_tiles = tiles is not None and tiles.entries is not None
        # Triton shares the stages between the loads of a list or a page table and those that they
        # address. Tiles of a bias would not leave room for that many.
        lookups = self.is_listed or (lists_tiles and self.call.bias is None)
        stages += (lookups + is_paged(self.problem)) * (stages - 1)
        # The selection ignores torch's setting, which could change before the backward pass.
        allow_tf32 = kernel not in ("selection", "screen") and self.program.allows_tf32
        exact = chip.exact_products if query.shape[3] >= _FEWEST_TERMS_FOR_TF32 else "ieee"
        if self.problem.indices is not None and chip.name == "sm_86" and head_size > _WIDEST_SPLIT:
            exact = "ieee"  # in every pass, so that they score alike
        # Under TF32, backward's scores would not be the ones that the selection gave.
        scored = self.is_listed and self.call.lists.scores is not None and not allow_tf32
        spec = Spec(
            rows=rows,
            keys=keys,
            fold=fold,
            listed=listed,
            scored=scored and kernel == "forward",
            transposed=kernel == "key_grad",
            unscaled=self.unscaled,
            shifted=self.unscaled and query.dtype is not torch.float32,
            cut=self.top_k is not None,
            precision=chip.fast_products if allow_tf32 else exact,
            page_size=self.problem.key.shape[2] if is_paged(self.problem) else 0,
            for_amd=chip.name == "gfx942",
            has_bias=self.call.bias is not None,
            has_tiles=tiles is not None,
        )
        finer = self._finer_parts(kernel, spec, head_size)
        return Tiling(rows, keys, fold, warps, stages, _constants(spec), finer)

    def _finer_parts(self, kernel: str, spec: Spec, head_size: int) -> tuple[int, int] | None:
        """Into how many parts to cut a wide head, and the fewest lanes that each may have."""
        by_warp = tuning.architecture().has_warp_products
        if self.problem.query.dtype is not torch.float32:
            # Triton splits a product that is wider than tall among warps by column, and so through
            # shared memory. For `key_grad` the cure costs more instructions than that does.
            is_cured = by_warp and spec.rows >= TILE and kernel in ("forward", "query_grad")
            return (2, spec.rows) if is_cured else None
        if spec.precision != "tf32x3":
            return None
        # A matrix unit cuts its running sum toward zero, an error that grows with the depth. The
        # parts' products are added outside it. Those of sm_8x keep a bit less, and cut twice as
        # often. Parts of 32 would make the kernels for wider heads spill kilobytes.
        return (2, 32) if by_warp and head_size <= 64 else (4, 64)

    def _fold(self, rows: int) -> int:
        """How many heads of a group share a tile, and so each read of the keys and values."""
        tiles, group, queries = self.call.tiles, self.region.group, self.most_queries
        if not self.is_short_chunk or (tiles is not None and tiles.spans.head_stride != 0):
            return 1
        fold = min(power_of_two(group), rows)
        folded_tiles = ceil_div(group, fold) * ceil_div(queries, rows // fold)
        return fold if self.is_decoding or folded_tiles < group * ceil_div(queries, rows) else 1

    def _heads_share_lists(self) -> bool:
        """Whether all heads of a group list the same keys, and a mask hides the same of those."""
        lists, tiles = self.call.lists, self.call.tiles
        masks_differ = lists.mask.head_stride or (tiles is not None and tiles.spans.head_stride)
        is_shared = lists.entries.head_stride == 0 or decoded(lists.sharing) > 1
        return is_shared and lists.lengths is None and not masks_differ

    def table_row(self, kernel: str) -> str:
        """The row of the tuning table that `kernel` uses here."""
        if self.is_listed:
            return "listed_grad" if kernel == "listed_grad" else "listed_forward"
        if self.is_decoding and kernel in ("forward", "selection", "weights"):
            return "decode"
        if kernel in ("selection", "weights"):
            return "scores"
        if kernel == "screen":
            return kernel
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
        wanted = tuning.architecture().processors * PROGRAMS_PER_PROCESSOR // programs
        return max(min(wanted, self.reach // _FEWEST_KEYS_PER_SPLIT, MOST_SPLITS), 1)

    def tiles(self, by_column: bool) -> Tiles | None:
        if self.classified is not None:
            length = self.region.queries if by_column else self.region.keys
            return tile_lists.list_classified(self.program, self.classified, length, by_column)
        if self.problem.tile_offsets is not None and self.region.keys:
            return tile_lists.list_sparse(self.problem, by_column)
        return None

    def within(self, region: Region) -> "Plan":
        return self._replace(region=region)

    def with_fields(self, **of_call: Any) -> "Plan":
        return self._replace(call=self.call._replace(**of_call))

    def encoded_region(self) -> Region:
        return Region._make(map(encode, self.region))

    def launch(self, kernel: Any, grid: tuple[int, ...], tiling: Tiling, *arguments: Any) -> None:
        arguments = self.call, self.encoded_region(), tiling.spec, *arguments
        if tiling.finer is not None:
            arguments = tuple(in_parts(argument, *tiling.finer) for argument in arguments)
        self.program.launch(kernel, grid, *arguments, warps=tiling.warps, stages=tiling.stages)


@functools.cache
def _constants(spec: Spec) -> Spec:
    return Spec._make(map(constant, spec))
