"""KV caches for the tests. Every slot and table entry that is not in use is poisoned."""

import math

import torch
from support.inputs import offsets

from fasterattn._functional.normalise import Cache

NO_PAGE = 2**30


def in_pages(sequences, page_size, *, firsts=None, room=0, seed=0):
    """A cache `[pages, page size, Hkv, E]` of shuffled pages, and its table.

    Sequence n, `[length, Hkv, E]`, starts at slot `firsts[n]`, and has pages for `room` more keys.
    """
    firsts = firsts or [0] * len(sequences)
    spans = [(first, first + len(x) + room) for first, x in zip(firsts, sequences, strict=True)]
    width = max(math.ceil(end / page_size) for _, end in spans)
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(sequences) * width + 2, generator=generator)[2:]
    table = order.view(len(sequences), width).int()
    cache = sequences[0].new_full((len(order) + 2, page_size, *sequences[0].shape[1:]), math.nan)
    for row, keys, (first, end) in zip(table, sequences, spans, strict=True):
        places = first + torch.arange(len(keys))
        cache[row[places // page_size], places % page_size] = keys
        row[: first // page_size] = -1
        row[math.ceil(end / page_size) :] = NO_PAGE
    return cache, table


def cached_operands(
    lengths, queries=1, *, page_size=16, firsts=None, heads=4, key_heads=2, size=16,
    value_size=None, dtype=torch.float32,
):  # fmt: skip
    """The query, key and value of a `Problem`, and its `Cache`. A list of `queries` packs them."""
    firsts = firsts or [0] * len(lengths)
    (key, table), (value, _) = (
        in_pages(
            [torch.randn(n, key_heads, e).to(dtype) for n in lengths], page_size, firsts=firsts
        )
        for e in (size, value_size or size)
    )
    ranges = torch.tensor([(first, first + n) for first, n in zip(firsts, lengths, strict=True)])
    if isinstance(queries, list):
        query = torch.randn(1, sum(queries), heads, size)
        cache = Cache(table, ranges.int(), offsets(*queries).long())
    else:
        query, cache = torch.randn(len(lengths), queries, heads, size), Cache(table, ranges.int())
    return *(x.transpose(1, 2) for x in (query.to(dtype), key, value)), cache
