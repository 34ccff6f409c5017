"""The validated description of one attention call, which is all that a backend sees."""

import enum
from typing import Annotated, NamedTuple, cast

import torch
from torch import Tensor

from fasterattn._core.strides import nesting

TILE = 64  # queries and keys in one tile of a SparseMask; one int64 holds a tile's row
FULL_TILE = -1  # in `tile_kinds`: every key of the tile is visible to every query
STEP_BYTES = 4  # at the end of a uint8 row of `quantize`


class Role(enum.Flag):
    """What code that treats all fields alike must know about one. Each has at least one role."""

    FULL_BATCH = enum.auto()  # its first axis is the batch
    BROADCAST_BATCH = enum.auto()  # its first axis is the batch, or of size 1
    READS_BATCH_INDEX = enum.auto()  # so that samples cannot be moved to other places in a batch
    DIFFERENTIABLE = enum.auto()
    HIDES_KEYS = enum.auto()
    POSITIONAL = enum.auto()  # depends on a query's place in a way that slicing the rows would lose
    SCALED_SCORES = enum.auto()  # changes the scores or meets them, after their scale is applied
    PER_SCORE = enum.auto()  # adds work to every score, even in a wholly visible tile
    TORCH_SDPA = enum.auto()  # `backends.sdpa` expresses it
    BOOKKEEPING = enum.auto()  # changes how a result is reached, and not the result


_OPERAND = Role.FULL_BATCH | Role.DIFFERENTIABLE | Role.TORCH_SDPA
_LIMIT = Role.HIDES_KEYS | Role.TORCH_SDPA
_BY_PLACE = _LIMIT | Role.POSITIONAL
_CHANGES_SCORES = Role.SCALED_SCORES | Role.PER_SCORE
_ADDED = _CHANGES_SCORES | Role.TORCH_SDPA


class Problem(NamedTuple):
    """Operands at rank 4 on one device, with every option in its one canonical form.

    The fields are also the arguments of the torch.library operators, in this order, so a new one
    comes last. One that is off is None.
    """

    query: Annotated[Tensor, _OPERAND]  # [B, H, L, E], any strides
    # Where no derivative is taken, these two may be narrower than the query: see `features_of`.
    key: Annotated[Tensor, _OPERAND]  # [B, Hkv, S, E]; Hkv divides H
    value: Annotated[Tensor, _OPERAND]  # [B, Hkv, S, Ev]
    # Bool, and any floating dtype: [B or 1, H or 1, L or 1, S or 1].
    mask: Annotated[Tensor | None, _LIMIT | Role.BROADCAST_BATCH] = None
    bias: Annotated[Tensor | None, _ADDED | Role.BROADCAST_BATCH | Role.DIFFERENTIABLE] = None
    # Both [H], contiguous, in the scores' dtype. Slopes may also be [H, sequences], any strides;
    # until several batch axes are folded into one, the sequences lie along as many.
    sinks: Annotated[Tensor | None, Role.SCALED_SCORES | Role.DIFFERENTIABLE] = None
    alibi_slopes: Annotated[Tensor | None, _ADDED | Role.POSITIONAL] = None
    # int64 []; given exactly when dropout_p > 0.
    seed: Annotated[Tensor | None, Role.PER_SCORE | Role.READS_BATCH_INDEX | Role.TORCH_SDPA] = None
    left: Annotated[int | None, _BY_PLACE] = None  # keys visible before the query's position
    right: Annotated[int | None, _BY_PLACE] = None  # and after it; causal attention is 0
    query_offset: Annotated[int, Role.TORCH_SDPA] = 0
    top_k: Annotated[int | None, _CHANGES_SCORES] = None  # may exceed S
    scale: Annotated[float | None, Role.TORCH_SDPA] = None  # read it through `score_scale`
    softcap: Annotated[float | None, _CHANGES_SCORES] = None
    dropout_p: Annotated[float, Role.TORCH_SDPA] = 0.0

    # A SparseMask, in place of `mask`: the visible tiles of each row of tiles, by rising column.
    # The offsets, int64 [B or 1, H or 1, ceil(L / TILE) + 1], point into the next two.
    tile_offsets: Annotated[Tensor | None, _BY_PLACE | Role.BROADCAST_BATCH] = None
    tile_columns: Annotated[Tensor | None, _BY_PLACE] = None  # int32 [tiles]
    tile_kinds: Annotated[Tensor | None, _BY_PLACE] = None  # FULL_TILE, or an index into:
    # int64 [patterns, TILE]; bit j of word i: i sees j.
    tile_patterns: Annotated[Tensor | None, _BY_PLACE] = None

    # Packed sequences: B is 1, there is no mask or bias, and each sequence is aligned
    # bottom-right. The offsets are int64 [sequences + 1] and contiguous. Their values have not
    # been checked: that would synchronise a GPU.
    query_starts: Annotated[Tensor | None, _BY_PLACE | Role.READS_BATCH_INDEX] = None
    key_starts: Annotated[Tensor | None, _BY_PLACE | Role.READS_BATCH_INDEX] = None
    max_queries: Annotated[int | None, _LIMIT] = None  # the caller's bounds on one sequence
    max_keys: Annotated[int | None, _LIMIT] = None

    # The SparseMask again, as a GPU walks it; see `sorted_lines`. None if it was stored without.
    tile_spans: Annotated[Tensor | None, _BY_PLACE | Role.BROADCAST_BATCH] = None
    tile_entries: Annotated[Tensor | None, _BY_PLACE] = None

    # int32 or int64 [B or 1, H or Hkv or 1, L, n], any strides: the blocks of keys that each row
    # lists, or -1. The values have not been checked. Never with packed sequences.
    indices: Annotated[Tensor | None, _LIMIT | Role.BROADCAST_BATCH] = None
    index_block_size: Annotated[int | None, _LIMIT] = None  # given with `indices`

    # Room in the statistics for each row's kept keys. It is an argument so that a graph's shapes
    # stay those that it was compiled with.
    saved_keys: Annotated[int | None, Role.BOOKKEEPING] = None

    # A KV cache, for the forward pass alone, with no mask, bias, indices or dropout. The key and
    # the value are then [pages, Hkv, page size, ...]. A sequence is aligned bottom-right, and
    # is a batch entry or one of `query_starts` (`key_starts` is None). Its row of the table, int32
    # [sequences, n], lists its pages in order; its row of the ranges, int32 [sequences, 2], gives
    # the first and the end of its keys along those pages. The values have not been checked.
    # The Triton backend also takes a table of int64.
    page_table: Annotated[Tensor | None, _BY_PLACE | Role.READS_BATCH_INDEX] = None
    key_ranges: Annotated[Tensor | None, _BY_PLACE | Role.READS_BATCH_INDEX] = None

    # "high" or "low": a permission to round, which only a forward pass for inference may use.
    precision: Annotated[str | None, Role.BOOKKEEPING | Role.TORCH_SDPA] = None

    @property
    def score_scale(self) -> float:
        return max(self.query.shape[3], 1) ** -0.5 if self.scale is None else self.scale

    @property
    def is_narrow(self) -> bool:
        dtype = self.query.dtype
        return self.key.dtype is not dtype or self.value.dtype is not dtype

    def without(self, *names: str) -> "Problem":
        """With these options off."""
        return self._replace(**{name: _DEFAULTS[name] for name in names})

    def tiles(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The four tensors of the SparseMask, which must be present."""
        tiles = (self.tile_offsets, self.tile_columns, self.tile_kinds, self.tile_patterns)
        return cast(tuple[Tensor, Tensor, Tensor, Tensor], tiles)


_DEFAULTS = Problem._field_defaults
TILE_FIELDS = tuple(name for name in Problem._fields if name.startswith("tile_"))
SEQUENCE_FIELDS = ("query_starts", "key_starts", "max_queries", "max_keys")
FIELD_TYPES = {name: hint.__origin__ for name, hint in Problem.__annotations__.items()}
ROLES: dict[str, Role] = {
    name: hint.__metadata__[0] for name, hint in Problem.__annotations__.items()
}


def fields_with(roles: Role) -> tuple[str, ...]:
    """The names of the fields that have any of these roles, in order."""
    return tuple(name for name in Problem._fields if ROLES[name] & roles)


def any_is_set(problem: Problem, names: tuple[str, ...]) -> bool:
    return any(getattr(problem, name) is not None for name in names)


def features_of(stored: Tensor) -> int:
    """Of keys or values, which may be 16-bit under a float32 query, or rows of `quantize`."""
    return stored.shape[-1] - STEP_BYTES if stored.dtype is torch.uint8 else stored.shape[-1]


def most_keys(problem: Problem) -> int:
    """A bound on the keys of one sequence, found without reading any tensor."""
    room = problem.key.shape[-2]
    if problem.page_table is not None:
        room = room * problem.page_table.shape[1]
    return room if problem.max_keys is None else torch.sym_min(problem.max_keys, room)


class Saved(NamedTuple):
    """What a backward pass needs of its forward pass.

    It subtracts dO . O from every key's dO . V. The rounding of a 16-bit output would be the same
    error for all of a row's keys, and add up in dQ when keys and values have a mean. So a backend
    saves the output in the scores' dtype, or else with its residual.
    """

    output: Tensor
    residual: Tensor | None  # what rounding took from `output`, in the same dtype
    statistics: Tensor

    def unrounded(self) -> Tensor:
        return self.output if self.residual is None else self.output.float() + self.residual


class Gradients(NamedTuple):
    """What a backend's backward pass returns, each in the shape and dtype of its operand."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None  # contiguous


def score_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of scores, statistics and accumulators for inputs of `dtype`."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def empty_like_rows(like: Tensor, width: int, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised [B, H, N, width] tensor whose first three axes nest as those of `like`.

    A caller who transposed [B, N, H, E] on the way in can then transpose and view for free.
    """
    batch, heads, length, own_width = like.shape
    if type(like) is Tensor and like.is_contiguous():
        if width == own_width:  # the same in half the time, and less still with no keyword
            return torch.empty_like(like) if dtype is None else torch.empty_like(like, dtype=dtype)
        return like.new_empty(batch, heads, length, width, dtype=dtype)
    return torch.empty_permuted(
        (batch, heads, length, width),
        (*nesting(like), 3),
        dtype=dtype or like.dtype,
        device=like.device,
    )


def empty_output(problem: Problem, dtype: torch.dtype | None = None) -> Tensor:
    return empty_like_rows(problem.query, features_of(problem.value), dtype)


def with_adjacent_features(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy that can be read by the vector. Expanded axes stay expanded."""
    strides = tensor.stride()
    if strides[3] == 1:
        return tensor
    distinct = [size if stride else 1 for size, stride in zip(tensor.shape, strides, strict=True)]
    compact = tensor.as_strided((*distinct[:3], tensor.shape[3]), strides).contiguous()
    return compact.expand(tensor.shape)


def empty_weights(problem: Problem) -> Tensor:
    return problem.query.new_empty(*problem.query.shape[:3], problem.key.shape[2])


def empty_top_k_indices(problem: Problem) -> Tensor:
    assert problem.top_k is not None
    return problem.query.new_empty(*problem.query.shape[:3], problem.top_k, dtype=torch.int32)


def empty_statistics(problem: Problem) -> Tensor:
    """[B, H, 3, L]: `row_max` of the logits, `row_sum` of exp(logit - row_max), and `threshold`.

    The sink counts as a logit. An empty row has a finite first entry and a sum of 0. The two are
    kept apart because their log-sum-exp would lose the sum under a bias of -1e9. The top-k
    threshold is the backend's own affair, and so are `saved_keys` more entries.
    """
    batch, heads, length, _ = problem.query.shape
    entries = 3 if problem.saved_keys is None else 3 + problem.saved_keys
    dtype = score_dtype(problem.query.dtype)
    return problem.query.new_empty(batch, heads, entries, length, dtype=dtype)
