"""The options of the cases. Each takes B, H, L and S, and gives keywords of `attention`.

"rule", if it is there, restates the mask for FlexAttention, and "fixed_bias" says that the bias
gets no gradient. Tensors go to the default device.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fasterattn._bench.peers import Options
from fasterattn._core.sparse_mask import SparseMask

Pattern = Callable[[int, int, int, int], Options]
_WINDOW, _DOCUMENTS = 256, 8


def fixed(**options: object) -> Pattern:
    return lambda *_: dict(options)


def _in_window(i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & (j > i - _WINDOW)


def _as_tensor(rule: Callable[[Tensor, Tensor], Tensor], queries: int, keys: int) -> Options:
    return {"mask": rule(torch.arange(queries)[:, None], torch.arange(keys)), "rule": rule}


causal = fixed(causal=True, rule=lambda i, j: j <= i)
window = fixed(window=(_WINDOW - 1, 0), rule=_in_window)


def window_tensor(_: int, __: int, queries: int, keys: int) -> Options:
    return _as_tensor(_in_window, queries, keys)


def padding(batch: int, _: int, queries: int, keys: int) -> Options:
    """[B, 1, L, S], as transformers makes it."""
    lengths = torch.linspace(keys / 4, keys, batch)[:, None, None, None]
    return {"mask": (torch.arange(keys) < lengths).expand(-1, -1, queries, -1).contiguous()}


def key_padding(batch: int, _: int, __: int, keys: int) -> Options:
    """[B, 1, 1, S]. Lengths are the middles of equal steps from 25%: any batch has one mean."""
    lengths = keys * (0.25 + 0.75 * (torch.arange(batch) + 0.5) / batch)
    return {"mask": torch.arange(keys) < lengths[:, None, None, None]}


def documents(_: int, __: int, queries: int, keys: int) -> Options:
    length = queries // _DOCUMENTS
    return _as_tensor(lambda i, j: i // length == j // length, queries, keys)


def sparse_documents(_: int, __: int, queries: int, ___: int) -> Options:
    return {"mask": SparseMask.documents([queries // _DOCUMENTS] * _DOCUMENTS)}


def longformer(_: int, __: int, queries: int, ___: int) -> Options:
    return {
        "mask": SparseMask.longformer(queries, _WINDOW, [0, 1]),
        "rule": lambda i, j: ((i - j).abs() <= _WINDOW) | (i < 2) | (j < 2),
    }


def random_mask(batch: int, _: int, queries: int, keys: int) -> Options:
    return {"mask": torch.rand(batch, 1, queries, keys) < 0.5}


def additive(pattern: Pattern, fill: float) -> Pattern:
    """What `pattern` hides, written as a bias of `fill` that nothing learns."""

    def as_bias(batch: int, heads: int, queries: int, keys: int) -> Options:
        options = pattern(batch, heads, queries, keys)
        mask = (options if "mask" in options else _as_tensor(options["rule"], queries, keys))[
            "mask"
        ]
        return {"bias": ~mask * fill, "fixed_bias": True}

    return as_bias


def t5_bias(_: int, heads: int, queries: int, keys: int) -> Options:
    return {"bias": torch.randn(queries, keys, heads).permute(2, 0, 1)[None]}


def bias(_: int, heads: int, queries: int, keys: int, dtype: torch.dtype | None = None) -> Options:
    return {"bias": torch.randn(1, heads, queries, keys, dtype=dtype)}


def top_tenth(_: int, __: int, ___: int, keys: int) -> Options:
    return {"top_k": max(keys // 10, 1)}


def top_64(_: int, __: int, ___: int, keys: int) -> Options:
    return {"top_k": min(64, keys // 2)}


def listed(entries: int, lists: int | None = None, block_size: int = 1) -> Pattern:
    """A random entry from each of so many equal ranges. `lists` defaults to one for each head."""

    def pattern(batch: int, heads: int, queries: int, keys: int) -> Options:
        blocks = -(-keys // block_size)
        count = min(entries, max(blocks // 2, 1))
        shape, step = (batch, heads if lists is None else lists, queries, count), blocks // count
        indices = torch.randint(step, shape) + step * torch.arange(count)
        return {"indices": indices.int(), "index_block_size": block_size}

    return pattern
