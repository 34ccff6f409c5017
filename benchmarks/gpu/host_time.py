"""The host's time for a call of the Triton backend, beside a flat kernel's. It needs no GPU.

Both launch through Triton over a mock driver, so neither pays for the real driver or for CUDA's
allocator. Contenders take turns, and each keeps its best time.
"""

import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import flat
import torch
from mock_driver import MockDriver
from torch import Tensor

import fasterattn
from fasterattn import backends
from fasterattn.flash_attn import flash_attn_with_kvcache
from fasterattn.kernels.program import forget_programs

_ROUNDS, _CALLS = 200, 48
_LAYERS = 24  # calls that share each length of a growing cache

Call = Callable[[], object]
attention = partial(fasterattn.attention, backend="triton")


class Case(NamedTuple):
    name: str
    ours: Call
    flat: Call
    target: float | None = None  # the most times the flat kernel's that ours should take


def operands(queries: int, keys: int, heads: int, key_heads: int, size: int) -> list[Tensor]:
    """Few bytes each, as a large allocation would time the C library's allocator."""
    shapes = [(1, heads, queries, size), *[(1, key_heads, keys, size)] * 2]
    return [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]


def step(function: Callable[..., Tensor], inputs: list[Tensor], **options: object) -> Call:
    leaves = [x.detach().requires_grad_() for x in inputs]
    return lambda: torch.autograd.grad(function(*leaves, **options), leaves, inputs[0])


def growing(function: Callable[..., Tensor], inputs: list[Tensor]) -> Call:
    """Decodes from a cache that is one key longer after every `_LAYERS` calls."""
    query, key, value = inputs
    caches = [(key[:, :, :n], value[:, :, :n]) for n in range(1024, key.shape[2])]
    calls = itertools.cycle(cache for cache in caches for _ in range(_LAYERS))
    return lambda: function(query, *next(calls))


def cache_step(inputs: list[Tensor]) -> Call:
    """Rotates, appends and decodes, as a layer of a model does."""
    query, key_cache, value_cache = (x.transpose(1, 2).contiguous() for x in inputs)
    new, table = key_cache[:, :1].clone(), query.new_empty(key_cache.shape[1], query.shape[3] // 2)
    operands = query, key_cache, value_cache, new, new, table, table, torch.zeros(1).int()
    choose = backends.choose

    def on_triton() -> object:
        """It names no backend, and these tensors are not a GPU's."""
        backends.choose = lambda backend, problem, also=None: choose("triton", problem, also)
        output = flash_attn_with_kvcache(*operands, causal=True)
        backends.choose = choose
        return output

    return on_triton


def cases() -> list[Case]:
    square, cached = operands(256, 256, 2, 2, 64), operands(1, 4096, 32, 8, 128)
    flat_forward, flat_step = partial(flat.forward, *square), step(flat.Attention.apply, square)
    mask, sparse = torch.ones(256, 256, dtype=torch.bool), fasterattn.SparseMask.longformer(256, 9)

    def first_call() -> object:
        forget_programs()
        return attention(*square, causal=True)

    return [
        Case("forward", partial(attention, *square, causal=True), flat_forward, 1.5),
        Case("decoding", partial(attention, *cached), partial(flat.forward, *cached), 2),
        Case("forward+backward", step(attention, square, causal=True), flat_step, 1.5),
        Case("forward, bool mask", partial(attention, *square, mask=mask), flat_forward),
        Case("forward+backward, SparseMask", step(attention, square, mask=sparse), flat_step),
        Case("decoding, growing cache", growing(attention, cached), growing(flat.forward, cached)),
        Case(
            "a step on a KV cache, with rotary", cache_step(cached), partial(flat.forward, *cached)
        ),
        Case("forward, a shape's first call", first_call, flat_forward),
    ]


def best_seconds(*calls: Call) -> list[float]:
    best = [math.inf] * len(calls)
    for _, (index, call) in itertools.product(range(_ROUNDS), enumerate(calls)):
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        best[index] = min(best[index], (time.perf_counter() - start) / _CALLS)
    return best


def main() -> None:
    driver = MockDriver()
    print("| Call | Launches | fasterattn | Flat kernel | Ratio | Target |")
    print("|---|---|---|---|---|---|")
    for case in cases():
        with driver.recording() as launches:
            case.ours()
        ours, theirs = best_seconds(case.ours, case.flat)
        times = f"{ours * 1e6:.0f} us | {theirs * 1e6:.0f} us | {ours / theirs:.2f}"
        print(f"| {case.name} | {len(launches)} | {times} | {case.target or ''} |")


if __name__ == "__main__":
    main()
