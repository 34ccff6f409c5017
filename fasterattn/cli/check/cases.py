"""The problems on which `fasterattn check` tries our own kernels."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from fasterattn._core.cache_step import Step
from fasterattn._core.settings import TOLERANCES
from fasterattn._core.sparse_mask import SparseMask
from fasterattn._functional.attention import attention
from fasterattn._functional.normalise import Cache
from fasterattn._operators import cache_step
from fasterattn.flash_attn import _step
from fasterattn.testing._rule import Deviation, rounded_deviation

# Each takes its own route. Only inference has the kernels round and store a 16-bit output, and
# with no lse a call may take the C++ fast route.
CALLS: dict[str, dict[str, Any]] = {
    "inference": {"gradients": False, "return_lse": False},
    "training": {"gradients": True, "return_lse": False},
    "training with lse": {"gradients": True, "return_lse": True},
}

STEP = "step on a KV cache"  # which has a kernel on a GPU alone
_STEP_OPERANDS = "key_cache", "value_cache", "key", "value", "query", "cos", "sin"

# A GPU spends seconds compiling each kernel, and all the cases take over 500. These take about 40,
# and between them have every option, dtype and call.
SHORT_SET: tuple[tuple[str, ...], ...] = (
    ("bfloat16", "head size 128", "training"),
    ("bfloat16", "plain, top-k", "training"),
    ("bfloat16", "mask and sinks", "training"),
    ("bfloat16", "window and ALiBi", "inference"),
    ("bfloat16", "packed", "training"),
    ("bfloat16", "paged cache", "inference"),
    ("bfloat16", STEP),
    ("float16", "causal with dropout", "training"),
    ("float16", "bias and softcap", "training"),
    ("float16", "sparse mask", "inference"),
    ("float16", "indices", "training"),
    ("float16", "decode, top-k", "inference"),
    ("float32", "plain", "training with lse"),
)


def problems(dtype: torch.dtype, device: str) -> dict[str, dict[str, Any]]:
    """The arguments of `_verify.compare`, by name. They hold the same values in every call."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def operands(queries: int, keys: int, size: int, value_size: int) -> dict[str, Any]:
        key, value = draw(1, 2, keys, size), draw(1, 2, keys, value_size)
        return {"query": draw(1, 4, queries, size), "key": key, "value": value}

    def ints(*rows: Any) -> torch.Tensor:
        return torch.tensor(rows, dtype=torch.int32, device=device)

    square, decode = operands(150, 150, 40, 24), operands(1, 700, 64, 64)
    starts, pages = ints(0, 3, 3, 150), draw(2, 5, 16, 2, 64).transpose(2, 3)
    variants: dict[str, dict[str, Any]] = {
        "plain": square,
        "causal with dropout": square | {"causal": True, "dropout_p": 0.1},
        "mask and sinks": square | {"mask": draw(150, 150) > 0, "sinks": draw(4)},
        "bias and softcap": square
        | {"bias": draw(4, 150, 150).masked_fill(draw(150) > 1, -math.inf), "softcap": 5.0},
        "window and ALiBi": square | {"window": (70, 5), "alibi_slopes": draw(4).abs() / 8},
        "sparse mask": square | {"mask": SparseMask.longformer(150, 9, [0]).to(device)},
        "packed": square | {"cu_seqlens": (starts, starts), "causal": True},
        "indices": square | {"indices": draw(2, 150, 50).argsort()[..., :9], "index_block_size": 3},
        "mask of -1e4": square | {"bias": draw(150, 1).fill_(-1e4).expand(-1, 150).triu(1)},
        "decode": decode,
        "paged cache": decode
        | {"key": pages[0], "value": pages[1], "cache": Cache(ints([4, 0, 2]), ints([3, 41]))},
        "long": operands(20, 700, 64, 64),  # as the top-k screen needs
        "head size 128": operands(150, 150, 128, 128),  # two equal ones, as the fast path needs
    }
    return variants | {f"{name}, top-k": given | {"top_k": 12} for name, given in variants.items()}


def calls_of(problem: dict[str, Any]) -> list[str]:
    """No gradient passes through a KV cache."""
    return ["inference"] if "cache" in problem else list(CALLS)


def rounding_deviations(dtype: torch.dtype) -> Iterator[tuple[str, Deviation]]:
    """Of each precision, on the CPU and on enough tokens for it to round."""
    generator = torch.Generator().manual_seed(0)
    operands = torch.randn(3, 1, 2, 400, 72, generator=generator).to(dtype)
    bias = torch.randn(400, 400, generator=generator)
    variants: dict[str, dict[str, Any]] = {"causal": {"causal": True}, "bias": {"bias": bias}}
    for name, options in variants.items():
        attend = partial(attention, **options)
        exact, oracle = attend(*operands), attend(*operands.double(), backend="reference")
        for precision in TOLERANCES:
            found = rounded_deviation(
                precision, attend(*operands, precision=precision), exact, oracle
            )
            yield f"{name}, {precision} precision, inference", found


def step_deviations(dtype: torch.dtype, device: str) -> list[Deviation]:
    """The kernel that rotates and appends must give the very bits that PyTorch does."""

    def after(prepare: Callable[..., Any]) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        shapes = (2, 4, 16, 2, 64), (2, 2, 3, 2, 64), (1, 2, 3, 12, 64), (2, 32, 24)
        drawn = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
        operands = dict(zip(_STEP_OPERANDS, itertools.chain(*drawn), strict=True))
        table, lengths = (torch.tensor(x, device=device) for x in ([[3, 0], [1, 2]], [14, 29]))
        step = Step(4, 16, table, lengths, queries_advance=True)._replace(**operands)
        query, _, ranges = prepare(step, 2, table)
        return [query, ranges, operands["key_cache"], operands["value_cache"]]

    names = "rotated query", "range of keys", "key cache", "value cache"
    results = after(cache_step.run), after(partial(_step.in_pytorch, ("table", "lengths")))
    return [
        Deviation(name, float((ours.double() - plain).abs().max()), 0.0)
        for name, ours, plain in zip(names, *results, strict=True)
    ]
