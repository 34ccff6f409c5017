"""Cuts a problem into blocks of whole rows, whose scores are few enough to hold in PyTorch."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasterattn._core.extension import extension
from fasterattn._core.indices import PADDING, blocks_of
from fasterattn._core.problem import SEQUENCE_FIELDS, TILE, TILE_FIELDS, Problem
from fasterattn._core.tile_bits import ranges, tile_count, tiles_to_dense
from fasterattn.backends import reference

# Scores in a block, of which a second derivative holds about ten copies. On a CPU those should stay
# in the cache; on a GPU, each launch should fill the device.
_SCORES_ON_CPU, _SCORES_ON_GPU = 2**19, 2**22
# With fewer rows, adding up the keys' gradients costs more than the scores. With more, a causal
# block holds more hidden keys, and fewer heads share its mask.
_USUAL_ROWS = 128
# The CPU kernels sum the products of a few rows in another order, which could change a top k.
_FEWEST_ROWS = 32

_OF_ROWS, _OF_KEYS = ("batch", "heads", "rows", None), ("batch", "key_heads", "keys", None)
_OF_SCORES = ("batch", "heads", "rows", "keys")
# The last axes of each kind of tensor, by the fields of `Block` that cut them.
AXES: dict[str, tuple[str | None, ...]] = {
    "query": _OF_ROWS,
    "key": _OF_KEYS,
    "value": _OF_KEYS,
    "bias": _OF_SCORES,
    "sinks": ("heads",),
    "output": _OF_ROWS,
    "lse": _OF_ROWS[:3],
}


class Block(NamedTuple):
    """Some rows of some whole groups of heads, with all the keys that they may see."""

    batch: slice
    heads: slice
    key_heads: slice
    rows: slice
    keys: slice
    sequences: slice  # the batch entries again, or else one packed sequence
    query_offset: int  # the first row's position, counted from the first of these keys
    # Under a sparse pattern: the keys of the tiles, or of the index blocks, that the rows use.
    gathered: Tensor | None = None

    def cut(self, tensor: Tensor, axes: tuple[str | None, ...]) -> Tensor:
        """An axis that broadcasts stays whole."""
        view, axis = self._view(tensor, axes)
        return (
            view
            if axis is None or self.gathered is None
            else view.index_select(axis, self.gathered)
        )

    def add(self, total: Tensor, axes: tuple[str | None, ...], part: Tensor) -> None:
        """To the place in `total` that `cut` reads."""
        view, axis = self._view(total, axes)
        if axis is None or self.gathered is None:
            view.add_(part)
        else:
            view.index_add_(axis, self.gathered, part.expand(self.cut(total, axes).shape))

    def places(self, device: torch.device) -> list[Tensor]:
        """The numbers of its batch entries, heads, rows and keys."""
        parts = self.batch, self.heads, self.rows, *[self.keys] * (self.gathered is None)
        places = [torch.arange(part.start, part.stop, device=device) for part in parts]
        return places if self.gathered is None else [*places, self.gathered]

    def _view(self, tensor: Tensor, axes: tuple[str | None, ...]) -> tuple[Tensor, int | None]:
        """With the axis along which keys are yet to be gathered, if any."""
        of_keys = None
        for axis, name in enumerate(axes, -len(axes)):
            if name is not None:
                part, size = getattr(self, name), tensor.shape[axis]
                if part.start == part.stop:
                    tensor = tensor.narrow(axis, 0, 0)
                elif name == "keys" and self.gathered is not None:
                    of_keys = axis if size == part.stop else None
                elif size not in (1, part.stop - part.start):
                    tensor = tensor.narrow(axis, part.start, part.stop - part.start)
        return tensor, of_keys


def blocks(problem: Problem, samples: int) -> Iterator[Block]:
    """Each row is in one block. Each block will be computed for `samples` problems at once."""
    batch, heads = problem.query.shape[:2]
    key_heads = problem.key.shape[1]
    if not (batch and heads and samples):
        return
    group = heads // key_heads
    room = (_SCORES_ON_CPU if problem.query.is_cpu else _SCORES_ON_GPU) // (samples * group)
    for sequence, (all_rows, all_keys) in enumerate(_sequences(problem)):
        rows_of_one = room // max(len(all_keys), 1)
        most_rows = max(min(rows_of_one, _USUAL_ROWS), rows_of_one // (batch * key_heads))
        most_rows = _USUAL_ROWS if _gathers(problem) else max(most_rows, _FEWEST_ROWS)
        for rows in _evenly(all_rows, most_rows):
            position = rows.start + problem.query_offset
            if problem.query_starts is not None:
                position += all_keys.stop - all_rows.stop
            gathered = _used_keys(problem, rows) if _gathers(problem) else None
            keys = slice(0, len(all_keys))
            if gathered is None:
                keys = _keys_of(problem, all_keys, position, rows.stop - rows.start)
            width = keys.stop - keys.start if gathered is None else len(gathered)
            matrices = room // ((rows.stop - rows.start) * max(width, 1))
            for entries, groups in itertools.product(
                _evenly(range(batch), matrices // key_heads), _evenly(range(key_heads), matrices)
            ):
                members = slice(groups.start * group, groups.stop * group)
                which = entries
                if problem.query_starts is not None:  # rows past the last one count as part of it
                    own = min(sequence, len(problem.query_starts) - 2)
                    which = slice(own, own + 1)
                offset = position - keys.start
                yield Block(entries, members, groups, rows, keys, which, offset, gathered)


def part_of(problem: Problem, block: Block) -> Problem:
    """The block as a problem with no dropout, in which there is no SparseMask or packing."""
    fields: dict[str, Any] = {
        name: block.cut(tensor, axes)
        for name, axes in AXES.items()
        if (tensor := getattr(problem, name, None)) is not None
    }
    if (slopes := problem.alibi_slopes) is not None:
        fields["alibi_slopes"] = block.cut(slopes, ("heads", "sequences")[: slopes.dim()])
    if problem.indices is not None:
        heads = "heads" if problem.indices.shape[1] == problem.query.shape[1] else "key_heads"
        fields["indices"] = block.cut(problem.indices, ("batch", heads, "rows", None))
    expressed = "seed", "dropout_p", "saved_keys", *SEQUENCE_FIELDS, *TILE_FIELDS
    fields |= {"mask": _mask_of(problem, block), "query_offset": block.query_offset}
    part = problem.without(*expressed)._replace(**fields)
    return part if block.gathered is None else _among_gathered(part, block.gathered)


def _mask_of(problem: Problem, block: Block) -> Tensor | None:
    """A problem has a mask or a SparseMask, never both."""
    if problem.tile_offsets is None:
        return None if problem.mask is None else block.cut(problem.mask, _OF_SCORES)
    _, columns, kinds, patterns = problem.tiles()
    offsets = block.cut(problem.tile_offsets, ("batch", "heads", None))
    rows, keys = block.places(offsets.device)[2:]
    if block.gathered is None or problem.indices is not None:
        size = problem.query.shape[2], problem.key.shape[2]
        return tiles_to_dense(offsets, columns, kinds, patterns, size, rows)[..., keys]
    columns = torch.searchsorted(keys[::TILE] // TILE, columns.long())
    return tiles_to_dense(offsets, columns, kinds, patterns, (0, len(keys)), rows)


def _gathers(problem: Problem) -> bool:
    """A backend that selects a top k again would count ALiBi's distances among the wrong keys."""
    is_sparse = problem.indices is not None or problem.tile_offsets is not None
    return is_sparse and (problem.top_k is None or problem.alibi_slopes is None)


def _used_keys(problem: Problem, rows: slice) -> Tensor:
    """In rising order, for any batch entry and head."""
    keys = problem.key.shape[2]
    if problem.indices is not None and problem.index_block_size is not None:
        size, groups = (
            min(problem.index_block_size, max(keys, 1)),
            problem.indices[:, :, rows].long(),
        )
        groups = groups[(groups >= 0) & (groups < blocks_of(problem))]
    else:
        offsets, columns, *_ = problem.tiles()
        first, stop = offsets[..., rows.start // TILE], offsets[..., tile_count(rows.stop)]
        size, groups = TILE, columns[ranges(first.flatten(), (stop - first).flatten())[1]].long()
        enough = tile_count(_fewest_keys(problem, keys))
        groups = torch.cat([groups, torch.arange(enough, device=groups.device)])
    used = (groups.unique()[:, None] * size + torch.arange(size, device=groups.device)).flatten()
    return used[used < keys]


def _among_gathered(part: Problem, keys: Tensor) -> Problem:
    """`part` has only these `keys`. Whatever counted on their positions follows them."""
    rows = torch.arange(part.query.shape[2], device=keys.device)
    distances = keys - (rows[:, None] + part.query_offset)
    if part.left is not None or part.right is not None:
        seen = keys.new_ones((), dtype=torch.bool) if part.mask is None else part.mask
        seen = reference.within_window(part, distances[None, None], seen)
        part = part.without("left", "right")._replace(mask=seen)
    if part.indices is not None and part.index_block_size is not None:
        groups = keys[:: part.index_block_size] // part.index_block_size
        entries = part.indices.long().contiguous()
        places = torch.searchsorted(groups, entries).masked_fill(entries < 0, PADDING)
        part = part._replace(indices=places)
    return part


def _fewest_keys(problem: Problem, keys: int) -> int:
    """The CPU kernels sum in another order if there are enough keys to screen."""
    if problem.top_k is None or not problem.query.is_cpu:
        return 0
    enough = extension.fewest_screened_keys(min(problem.top_k, keys))
    return enough if enough <= keys else 0


def _sequences(problem: Problem) -> list[tuple[range, range]]:
    """The rows and the keys of each. The rows past the last packed sequence have no keys."""
    queries, keys = problem.query.shape[2], problem.key.shape[2]
    if problem.query_starts is None or problem.key_starts is None:
        return [(range(queries), range(keys))]
    query_starts, key_starts = problem.query_starts.tolist(), problem.key_starts.tolist()
    bounds = zip([*query_starts, queries], [*key_starts, key_starts[-1]], strict=True)
    return [
        (range(queries)[start[0] : stop[0]], range(keys)[start[1] : stop[1]])
        for start, stop in itertools.pairwise(bounds)
    ]


def _keys_of(problem: Problem, keys: range, position: int, rows: int) -> slice:
    """Those that the window leaves the rows, and more if the backend's selection needs them."""
    if problem.indices is not None:  # which count from the first key
        return slice(keys.start, keys.stop)
    start = keys.start if problem.left is None else max(keys.start, position - problem.left)
    stop = keys.stop if problem.right is None else min(keys.stop, position + rows + problem.right)
    if start >= stop:
        return slice(0, 0)
    if stop - start < (enough := _fewest_keys(problem, len(keys))):
        start = min(start, keys.stop - enough)
        stop = start + enough
    return slice(start, stop)


def _evenly(whole: range, most: int) -> list[slice]:
    """`whole` in as few parts as hold `most` each, or one."""
    parts = -(-len(whole) // max(most, 1))
    bounds = [whole.start + len(whole) * n // max(parts, 1) for n in range(parts + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
