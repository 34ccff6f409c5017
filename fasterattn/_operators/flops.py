"""The operators' costs, for `torch.utils.flop_counter`.

As for torch's own attention, they count matrix products, and no mask or window lowers them.
"""

import functools
import math
import sys
from typing import Any

import torch

from fasterattn._core.eager import is_plain
from fasterattn._core.problem import Problem, features_of, most_keys
from fasterattn._core.torch_internals import dispatch_modes, run_while_tracing
from fasterattn._operators import library


@run_while_tracing
def tell_counters() -> None:
    """Before an operator runs. The counter imports Triton, which is too slow for our own import."""
    if module := sys.modules.get("torch.utils.flop_counter"):
        formulas = _registered(module)
        for mode in dispatch_modes():
            # A counter copies the registry when it is made.
            if isinstance(counter := getattr(mode, "counter", None), module.FlopCounterMode):
                counter.flop_registry = formulas | counter.flop_registry


@functools.cache
def _registered(module: Any) -> dict[Any, Any]:
    formulas = {
        "attention": _forward,
        "attention_inference": _forward,
        "attention_backward": _backward,
        "weights": _scores,
        "top_k_indices": _scores,
        "derivative": _derivative,
    }
    by_operator = {getattr(torch.ops.fasterattn, name): x for name, x in formulas.items()}
    module.flop_registry.update(by_operator)
    return by_operator


def _scores(backend: str, *fields: Any, **_: Any) -> int:
    problem = Problem(*fields)
    return 2 * _pairs(problem)[0] * problem.query.shape[-1]


def _forward(backend: str, *fields: Any, **_: Any) -> int:
    problem = Problem(*fields)
    return _scores(backend, *fields) + 2 * _pairs(problem)[1] * features_of(problem.value)


def _backward(backend: str, *arguments: Any, **_: Any) -> int:
    """The scores again, then the gradients of the weights, the values, the queries and the keys."""
    problem = library.read_backward(*arguments)[0]
    features = problem.query.shape[-1] + problem.value.shape[-1]
    return _scores(backend, *problem) + 4 * _pairs(problem)[1] * features


def _derivative(backend: str, steps: str, *arguments: Any, **_: Any) -> int:
    """An estimate: each step of differentiation turns a product into three."""
    problem = Problem(*arguments[3:])._replace(top_k=None, indices=None)
    return 3 ** len(steps) * _forward(backend, *problem)


def _pairs(problem: Problem) -> tuple[int, int]:
    """How many pairs of a query and a key are scored, and how many of those are kept."""
    *matrices, queries, _ = problem.query.shape
    sequences = [(queries, most_keys(problem))]
    key_bounds = problem.key_starts if problem.key_ranges is None else problem.key_ranges
    if key_bounds is not None and is_plain((problem.query_starts, key_bounds)):
        key_counts = key_bounds.diff().flatten().tolist()
        if problem.query_starts is None:
            matrices, row_counts = matrices[1:], [queries] * len(key_counts)
        else:
            row_counts = problem.query_starts.diff().tolist()
        sequences = list(zip(row_counts, key_counts, strict=True))
    scored = kept = 0
    for rows, keys in sequences:
        if problem.indices is not None and problem.index_block_size is not None:
            keys = torch.sym_min(keys, problem.indices.shape[-1] * problem.index_block_size)
        scored += rows * keys
        kept += rows * (keys if problem.top_k is None else torch.sym_min(keys, problem.top_k))
    return math.prod(matrices) * scored, math.prod(matrices) * kept
