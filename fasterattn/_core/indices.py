"""What a problem's `indices` mean, in plain PyTorch."""

import torch
from torch import Tensor

from fasterattn._core.eager import is_plain
from fasterattn._core.problem import TILE_FIELDS, Problem
from fasterattn._core.tile_bits import tiles_to_dense

PADDING = -1


def blocks_of(problem: Problem) -> int:
    """How many blocks of keys an entry may name."""
    assert problem.index_block_size is not None
    return (problem.key.shape[2] + problem.index_block_size - 1) // problem.index_block_size


def check_indices(problem: Problem) -> None:
    """Refuses repeated and stray entries, if reading them needs no synchronisation or tracing."""
    indices = problem.indices
    if indices is None or not indices.is_cpu or not is_plain((indices,)):
        return
    blocks = blocks_of(problem)
    stray = indices[(indices < PADDING) | (indices >= blocks)]
    if len(stray):
        raise ValueError(
            f"indices holds {int(stray[0])}, expected -1 for padding, or 0 to {blocks - 1}"
        )
    ordered = indices.sort().values
    repeated = ordered[..., 1:][(ordered.diff() == 0) & (ordered[..., 1:] != PADDING)]
    if len(repeated):
        raise ValueError(f"indices holds {int(repeated[0])} twice in one row; pad with -1 instead")


def listed_keys(problem: Problem) -> Tensor:
    """Bool [B or 1, H or 1, L, S]: whether the row lists the key. A stray entry lists none."""
    check_indices(problem)
    assert problem.indices is not None and problem.index_block_size is not None
    entries, blocks = problem.indices.long(), blocks_of(problem)
    entries = entries.masked_fill((entries < 0) | (entries >= blocks), blocks)  # one spare column
    listed = entries.new_zeros(*entries.shape[:3], blocks + 1, dtype=torch.bool)
    keys = torch.arange(problem.key.shape[2], device=entries.device)
    listed = listed.scatter(3, entries, True)[..., keys // problem.index_block_size]
    if listed.shape[1] == 1 or listed.shape[1] == problem.query.shape[1]:
        return listed
    return listed.repeat_interleave(problem.query.shape[1] // listed.shape[1], dim=1)


def with_indices_as_mask(problem: Problem) -> Problem:
    """For the weights, which take L x S memory anyway."""
    if problem.indices is None:
        return problem
    mask = listed_keys(problem)
    if problem.mask is not None:
        mask = mask & problem.mask
    if problem.tile_offsets is not None:
        mask = mask & tiles_to_dense(*problem.tiles(), mask.shape[2:])
    return problem.without("indices", "index_block_size", *TILE_FIELDS)._replace(mask=mask)
