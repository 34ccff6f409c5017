"""Keys and values that are narrower than the query give the results of their widened selves."""

import math

import pytest
import torch
from support.caches import cached_operands
from support.inputs import dtype_name, offsets, operands, some_indices

import fasterattn
from fasterattn import SparseMask, quantize
from fasterattn._core.quantised import stored_as

FORMS = [torch.uint8, torch.bfloat16, torch.float16]
narrow = pytest.mark.parametrize("form", FORMS[:2], ids=dtype_name)


def check(target, query, key, value, form, **options):
    """Each row is rounded where a heads-last tensor has it, as a cache's is."""
    forms = form if isinstance(form, tuple) else (form, form)
    key, value = (
        stored_as(x.transpose(1, 2), each).transpose(1, 2)
        for x, each in zip((key, value), forms, strict=True)
    )
    target.check(query, key, value, gradients=False, **options)


def grouped(queries, keys, heads=4, key_heads=2, size=16, value_size=None):
    shapes = (heads, queries, size), (key_heads, keys, size), (key_heads, keys, value_size or size)
    return [torch.randn(2, *shape) for shape in shapes]


@pytest.mark.parametrize("form", FORMS, ids=dtype_name)
@pytest.mark.parametrize("queries", [1, 2, 70])
def test_each_form_with_odd_sizes(target, form, queries, top_k):
    check(target, *grouped(queries, 131, size=37, value_size=70), form, top_k=top_k)


@pytest.mark.parametrize("form", [*FORMS[:2], torch.float32], ids=dtype_name)
@pytest.mark.parametrize("group", range(3, 10))
def test_a_step_with_each_size_of_group(target, form, group):
    """Up to eight rows, the CPU has a product for each count."""
    target.require(large=True)
    mask = torch.rand(2, 2 * group, 1, 600) < 0.9
    check(target, *grouped(1, 600, heads=2 * group, size=88), form, mask=mask)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=dtype_name)
@pytest.mark.parametrize("queries", [1, 20])
def test_quantised_rows_under_any_query(target, dtype, queries):
    check(target, *(x.to(dtype) for x in grouped(queries, 70)), torch.uint8)


@pytest.mark.parametrize(
    "forms", [(torch.bfloat16, torch.uint8), (torch.uint8, torch.float32)], ids=str
)
def test_keys_and_values_in_two_forms(target, forms):
    check(target, *grouped(1, 70), forms)
    mask = torch.zeros(20, 200).index_fill(1, torch.arange(64, 200), -1e9)  # in faint tiles
    check(target, *grouped(20, 200), forms, bias=mask)


@narrow
@pytest.mark.parametrize("queries", [1, 40])
def test_all_options_together(target, form, queries, top_k):
    options = {
        "mask": torch.rand(2, 1, queries, 150) < 0.8, "bias": torch.randn(4, queries, 150),
        "window": (90, 3), "query_offset": 150 - queries, "softcap": 5.0, "top_k": top_k,
        "alibi_slopes": torch.rand(4) / 8, "sinks": torch.randn(4), "dropout_p": 0.2,
    }  # fmt: skip
    check(target, *grouped(queries, 150), form, **options)


@narrow
def test_listed_keys_patterns_and_packing(target, form, top_k):
    inputs = grouped(70, 70)
    check(target, *inputs, form, indices=some_indices(2, 2, 70, 9, blocks=70), top_k=top_k)
    check(target, *inputs, form, mask=SparseMask.longformer(70, 8), top_k=top_k)
    starts = offsets(1, 60, 9), offsets(40, 30, 0)
    check(target, *(x[:1] for x in inputs), form, cu_seqlens=starts, causal=True, top_k=top_k)


@narrow
def test_top_k_through_the_screen(target, form):
    target.require(large=True)
    check(target, *grouped(64, 1500, size=32), form, top_k=8)


@narrow
@pytest.mark.parametrize("queries", [1, 9, [3, 0, 1]], ids=str)
def test_pages(target, form, queries, top_k):
    *inputs, cache = cached_operands([70, 0, 131], queries, page_size=17, firsts=[20, 0, 3])
    check(target, *inputs, form, cache=cache, causal=True, top_k=top_k)


@pytest.mark.parametrize("form", [*FORMS[:2], torch.float32], ids=dtype_name)
@pytest.mark.parametrize(("heads", "key_heads"), [(3, 3), (33, 11), (24, 3)])
def test_a_task_that_takes_several_key_heads_changes_no_bit(target, form, heads, key_heads):
    target.require(large=True)
    query, *others = target.place((*grouped(1, 2100, heads, key_heads),))
    first = [stored_as(x, form) for x in others]
    last = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in first]
    options = {"mask": target.place(torch.rand(2, heads, 1, 2100) < 0.5), "backend": target.backend}
    assert torch.equal(*(fasterattn.attention(query, *x, **options) for x in (first, last)))


@pytest.mark.parametrize("size", [1e-30, 1e-3, 1e30])
def test_rows_of_any_magnitude(target, size):
    query, key, value = grouped(1, 70)
    check(target, query / size, key * size, value * size, torch.uint8)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("by", ["mask", "bias"])
def test_a_nan_row_reaches_only_the_queries_that_see_it(target, queries, by):
    query, key, value = grouped(queries, 70)
    seen = (torch.arange(70) != 30) | (torch.arange(4) == 0)[:, None, None]
    hiding = seen if by == "mask" else torch.where(seen, 0.0, -math.inf)

    def attend():
        inputs = target.place((query, quantize(key), quantize(value), hiding))
        return fasterattn.attention(*inputs[:3], **{by: inputs[3]}, backend=target.backend)

    clean = attend()
    key[0, :, 30, 3] = value[1, :, 30, 3] = math.nan
    spoiled = attend()
    assert spoiled[:, 0].isnan().all()
    torch.testing.assert_close(spoiled[:, 1:], clean[:, 1:])
    assert target.backend == "triton" or torch.equal(spoiled[:, 1:], clean[:, 1:])


@narrow
def test_precision_keeps_its_promise(target, form):
    target.require(large=True)
    query, *others = target.place(operands(300, 300))
    inputs = query, *(stored_as(x, form) for x in others)
    exact, rounded = (
        fasterattn.attention(*inputs, precision=each, backend=target.backend)
        for each in ("highest", "high")
    )
    assert (rounded - exact).norm() <= 2e-3 * exact.norm()
