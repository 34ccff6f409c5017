"""The kernels read each sequence's keys where a KV cache has them."""

import math

import pytest
import torch
from support.caches import cached_operands
from support.inputs import DTYPES, dtype_name

import fasterattn
from fasterattn._functional import routes
from fasterattn._functional.normalise import Cache, describe
from fasterattn.backends import onnx, sdpa


def check(target, query, key, value, cache, **options):
    target.check(query, key, value, cache=cache, gradients=False, **options)


def attend(target, query, key, value, cache, **options):
    inputs, options = target.place((query, key, value)), {"cache": target.place(cache), **options}
    return routes.run(routes.OUTPUT, *inputs, target.backend, options)[0]


@pytest.mark.parametrize("queries", [3, [2, 0, 7, 3]], ids=["batched", "packed"])
def test_the_definition_is_attention_on_each_sequences_own_keys(queries, top_k):
    lengths, firsts = [40, 5, 2, 0], [19, 0, 31, 4]
    query, key, value, cache = cached_operands(lengths, queries, firsts=firsts, dtype=torch.float64)
    slopes = torch.rand(4, 4, dtype=torch.float64)
    options = {"window": (20, 1), "softcap": 2.0, "top_k": top_k}
    output, lse = routes.run(
        routes.OUTPUT_AND_LSE, query, key, value, "reference",
        options | {"cache": cache, "alibi_slopes": slopes},
    )  # fmt: skip
    is_packed = isinstance(queries, list)
    parts = [x[0].split(queries, 1) if is_packed else x for x in (query, output, lse)]
    for n, (rows, *results) in enumerate(zip(*parts, strict=True)):
        places = firsts[n] + torch.arange(lengths[n])
        pages = cache.page_table[n, places // 16]
        own = [x[pages, :, places % 16].transpose(0, 1)[None] for x in (key, value)]
        expected = fasterattn.attention(
            rows[None], *own, query_offset=lengths[n] - rows.shape[1], alibi_slopes=slopes[n],
            return_lse=True, backend="reference", **options,
        )  # fmt: skip
        torch.testing.assert_close(results, [x[0] for x in expected])


@pytest.mark.parametrize("page_size", [16, 17, 48, 100, 256])
@pytest.mark.parametrize("queries", [1, 9])
def test_any_page_size(target, page_size, queries):
    inputs = cached_operands([0, 1, 65, 131], queries, page_size=page_size, firsts=[3, 0, 0, 45])
    check(target, *inputs, causal=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("queries", [1, 40, [1, 40]], ids=str)
def test_each_dtype_with_unequal_head_sizes(target, dtype, queries, top_k):
    sizes = {"size": 24, "value_size": 41, "page_size": 19, "dtype": dtype}
    check(target, *cached_operands([70, 33], queries, firsts=[0, 21], **sizes), top_k=top_k)


@pytest.mark.parametrize("page_size", [24, 1200], ids=["paged", "contiguous"])
@pytest.mark.parametrize(("queries", "window"), [(1, None), (7, (600, 0)), (2, (30, 0))])
def test_long_sequences_are_split_beside_short_ones(target, page_size, queries, window):
    sizes = {"page_size": page_size, "heads": 2, "key_heads": 1}
    inputs = cached_operands([1130, 0, 513, 7], queries, firsts=[70, 0, 0, 600], **sizes)
    check(target, *inputs, window=window)


def test_more_rows_than_a_block_and_than_keys(target):
    target.require(large=True)
    check(target, *cached_operands([700, 300], 600, page_size=40, heads=2), causal=True)


OPTIONS = {
    "causal": lambda: {"causal": True},
    "window": lambda: {"window": (20, 2)},
    "softcap": lambda: {"softcap": 1.5, "scale": 0.4},
    "alibi": lambda: {"alibi_slopes": torch.rand(4) / 4},
    "alibi-for-each": lambda: {"alibi_slopes": torch.rand(3, 4) / 4},
    "sinks": lambda: {"sinks": torch.randn(4)},
    "top-k": lambda: {"top_k": 6},
}


@pytest.mark.parametrize("queries", [2, 11, [70, 0, 2]], ids=str)
@pytest.mark.parametrize("names", [*OPTIONS, " ".join(OPTIONS)], ids=[*OPTIONS, "together"])
def test_options(target, names, queries):
    options = {key: x for name in names.split() for key, x in OPTIONS[name]().items()}
    check(target, *cached_operands([90, 17, 4], queries, firsts=[13, 0, 30]), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize("page_size", [20, 700], ids=["paged", "contiguous"])
@pytest.mark.parametrize("queries", [1, 70, [70, 1, 40]], ids=str)
def test_top_k_of_many_keys(target, dtype, page_size, queries):
    """With enough rows, these take the CPU's screen."""
    sizes = {"page_size": page_size, "heads": 2, "key_heads": 1, "size": 32, "dtype": dtype}
    inputs = cached_operands([610, 9, 400], queries, firsts=[37, 0, 0], **sizes)
    check(target, *inputs, top_k=12, causal=True)


@pytest.mark.parametrize("top_k", [16, 17, 47, 48, 10**9])
def test_a_top_k_past_a_page_or_a_sequence(target, top_k):
    check(target, *cached_operands([48, 20], 2), top_k=top_k)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("page_size", [16, 100], ids=["paged", "contiguous"])
def test_keys_and_values_with_their_own_strides(target, queries, page_size, top_k):
    query, key, value, cache = cached_operands([90, 33], queries, page_size=page_size)
    wide = torch.stack([torch.full_like(value, math.nan), value], 3)[:, :, :, 1]
    table, ranges = (x.t().contiguous().t() for x in cache[:2])
    check(target, query, key.contiguous(), wide, Cache(table, ranges), top_k=top_k)


@pytest.mark.parametrize("page_size", [16, 100], ids=["paged", "contiguous"])
@pytest.mark.parametrize("queries", [1, 20, [20, 20]], ids=str)
def test_slots_behind_the_window_may_hold_anything(target, page_size, queries, top_k):
    query, key, value, cache = cached_operands([100, 100], queries, page_size=page_size)
    options = {"window": (9, 0), "top_k": top_k}
    clean = attend(target, query, key, value, cache, **options)
    places = torch.arange(100 - 9 - (1 if queries == 1 else 20))
    for operand in (key, value):
        operand[cache.page_table[:, places // page_size], :, places % page_size] = math.nan
    assert torch.equal(attend(target, query, key, value, cache, **options), clean)


def test_sequences_may_share_pages(target):
    query, key, value, cache = cached_operands([50, 50], 2)
    ranges = torch.tensor([[0, 50], [3, 35]], dtype=torch.int32)
    check(target, query, key, value, Cache(cache.page_table[:1].expand(2, -1), ranges))


def test_packed_queries_with_bounds_and_spare_rows(target):
    query, key, value, cache = cached_operands([40, 70], [3, 9])
    starts = torch.tensor([0, 3, 8])
    check(target, query, key, value, Cache(*cache[:2], starts, 5, 70), causal=True)


@pytest.mark.parametrize("queries", [2, [2, 1]], ids=str)
def test_an_empty_cache_gives_zeros(target, queries, top_k):
    check(target, *cached_operands([0, 0], queries), top_k=top_k)
    check(target, *cached_operands([0, 0], queries, firsts=[20, 5]), top_k=top_k)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("top_k", [None, 9])
def test_a_sequences_bits_do_not_depend_on_the_batch_or_the_pages(target, dtype, queries, top_k):
    if target.backend != "cpu":
        pytest.skip("a GPU splits the keys to fill the device")
    lengths = [1300, 600, 90, 5]
    query, key, value, cache = cached_operands(lengths, queries, page_size=24, dtype=dtype)
    together = attend(target, query, key, value, cache, top_k=top_k, causal=True)
    for n, length in enumerate(lengths):
        own = Cache(cache.page_table[n : n + 1], cache.key_ranges[n : n + 1])
        alone = attend(target, query[n : n + 1], key, value, own, top_k=top_k, causal=True)
        assert torch.equal(alone[0], together[n])
        if top_k and length <= top_k:
            continue  # a plain call is then dense, and the BF16 build rounds only dense weights
        pages = cache.page_table[n, : math.ceil(length / 24)]
        flat = [x[pages].transpose(0, 1).flatten(1, 2)[None, :, :length] for x in (key, value)]
        options = {"top_k": top_k, "causal": True, "query_offset": length - queries}
        assert torch.equal(fasterattn.attention(query[n : n + 1], *flat, **options), alone)


BAD_ENTRIES = {
    "page past the last": ("page_table", (1, 1), 10**6),
    "negative page": ("page_table", (1, 0), -1),
    "range past the table": ("key_ranges", (1, 1), 49),
    "negative start": ("key_ranges", (1, 0), -1),
    "start after the end": ("key_ranges", (1, 0), 21),
}


def spoiled(name, queries):
    query, key, value, cache = cached_operands([48, 20], queries)
    field, place, entry = BAD_ENTRIES[name]
    getattr(cache, field)[place] = entry
    return query, key, value, cache


@pytest.mark.parametrize("name", BAD_ENTRIES)
def test_the_cpu_kernels_refuse_a_bad_entry(name):
    *inputs, cache = spoiled(name, 1)
    with pytest.raises(ValueError, match="sequence 1"):
        routes.run(routes.OUTPUT, *inputs, "cpu", {"cache": cache})


@pytest.mark.parametrize("name", BAD_ENTRIES)
@pytest.mark.parametrize("queries", [2, [2, 2]], ids=str)
def test_in_the_reference_a_bad_entry_spoils_its_sequence_alone(name, queries):
    *inputs, cache = spoiled(name, queries)
    [output] = routes.run(routes.OUTPUT, *inputs, "reference", {"cache": cache, "causal": True})
    rows = output.transpose(1, 2).flatten(0, 1)
    assert rows[:2].isfinite().all() and rows[2:].isnan().all()


@pytest.mark.parametrize("queries", [3, [5, 1, 2]], ids=str)
@pytest.mark.parametrize(
    "run", [sdpa.attention, lambda x: onnx.attention(x)[0]], ids=["sdpa", "onnx"]
)
def test_the_backends_without_kernels(run, queries):
    *inputs, cache = cached_operands([40, 0, 2], queries, firsts=[19, 0, 31])
    options = {"cache": cache, "causal": True, "alibi_slopes": torch.rand(3, 4)}
    [expected] = routes.run(routes.OUTPUT, *inputs, "cpu", options)
    torch.testing.assert_close(run(describe(*inputs, **options)), expected)
