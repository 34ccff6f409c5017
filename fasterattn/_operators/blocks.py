"""Cuts a problem into blocks of whole rows, whose scores are few enough to hold in PyTorch."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasterattn._core.extension import extension
from fasterattn._core.problem import Problem
from fasterattn._core.tile_bits import tiles_to_dense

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

    def cut(self, tensor: Tensor, axes: tuple[str | None, ...]) -> Tensor:
        """A view. An axis that broadcasts stays whole."""
        for axis, name in enumerate(axes, -len(axes)):
            if name is not None:
                part, size = getattr(self, name), tensor.shape[axis]
                if part.start == part.stop:
                    tensor = tensor.narrow(axis, 0, 0)
                elif size not in (1, part.stop - part.start):
                    tensor = tensor.narrow(axis, part.start, part.stop - part.start)
        return tensor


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
        for rows in _evenly(all_rows, max(most_rows, _FEWEST_ROWS)):
            position = rows.start + problem.query_offset
            if problem.query_starts is not None:
                position += all_keys.stop - all_rows.stop
            keys = _keys_of(problem, all_keys, position, rows.stop - rows.start)
            matrices = room // ((rows.stop - rows.start) * max(keys.stop - keys.start, 1))
            for entries, groups in itertools.product(
                _evenly(range(batch), matrices // key_heads), _evenly(range(key_heads), matrices)
            ):
                members = slice(groups.start * group, groups.stop * group)
                which = entries
                if problem.query_starts is not None:  # rows past the last one count as part of it
                    own = min(sequence, len(problem.query_starts) - 2)
                    which = slice(own, own + 1)
                yield Block(entries, members, groups, rows, keys, which, position - keys.start)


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
    absent: dict[str, Any] = {"bias": None, "sinks": None, "alibi_slopes": None}
    return Problem(
        **absent | fields, mask=_mask_of(problem, block), seed=None, left=problem.left,
        right=problem.right, query_offset=block.query_offset, top_k=problem.top_k,
        scale=problem.scale, softcap=problem.softcap, dropout_p=0.0,
        index_block_size=problem.index_block_size,
    )  # fmt: skip


def _mask_of(problem: Problem, block: Block) -> Tensor | None:
    """A problem has a mask or a SparseMask, never both."""
    if problem.tile_offsets is None:
        return None if problem.mask is None else block.cut(problem.mask, _OF_SCORES)
    offsets = block.cut(problem.tile_offsets, ("batch", "heads", None))
    rows = torch.arange(block.rows.start, block.rows.stop, device=problem.query.device)
    size = problem.query.shape[2], problem.key.shape[2]
    return tiles_to_dense(offsets, *problem.tiles()[1:], size, rows)[..., block.keys]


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
    if problem.top_k is not None and problem.query.is_cpu:
        # The CPU kernels sum in another order if there are enough keys to screen.
        enough = extension.fewest_screened_keys(min(problem.top_k, len(keys)))
        if stop - start < enough <= len(keys):
            start = min(start, keys.stop - enough)
            stop = start + enough
    return slice(start, stop)


def _evenly(whole: range, most: int) -> list[slice]:
    """`whole` in as few parts as hold `most` each, or one."""
    parts = -(-len(whole) // max(most, 1))
    bounds = [whole.start + len(whole) * n // max(parts, 1) for n in range(parts + 1)]
    return [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
