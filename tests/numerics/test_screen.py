"""The 8-bit screen decides only which keys are scored, so it must never change a bit."""

import contextlib
import math

import pytest
import torch
from support.inputs import dtype_name, offsets, operands

import fasterattn
from fasterattn._core.extension import extension

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
KEYS, TOP_K = 700, 8


@pytest.fixture(autouse=True)
def screened(target):
    if target.backend != "cpu" or not extension.has_screen():
        pytest.skip("this target has no 8-bit screen")


@contextlib.contextmanager
def margin(factor):
    """Scales the proven margin. An infinite one scores whole tiles."""
    extension.scale_screen_margin(factor)
    try:
        yield
    finally:
        extension.scale_screen_margin(1)


def assert_same_bits(run):
    with margin(math.inf):
        expected = run()
    torch.testing.assert_close(run(), expected, rtol=0, atol=0, equal_nan=True)


def assert_unchanged_by_screen(query, key, value, top_k=TOP_K, **options):
    assert_same_bits(lambda: fasterattn.top_k_indices(query, key, top_k, **options))
    assert_same_bits(lambda: fasterattn.attention(query, key, value, top_k=top_k, **options))


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("size", [8, 21, 64, 80, 200])
def test_each_dtype_and_head_size(target, dtype, size):
    inputs = operands(70, KEYS, size=size, dtype=dtype)
    assert_unchanged_by_screen(*inputs)
    target.check(*inputs, top_k=TOP_K)


OPTIONS = {
    "causal": lambda: {"causal": True, "query_offset": KEYS - 100},
    "window": lambda: {"window": (450, 30), "query_offset": 500},
    "mask": lambda: {"mask": torch.rand(4, 100, KEYS) < 0.5},
    "nearly-empty-rows": lambda: {"mask": torch.rand(100, KEYS) < torch.rand(100, 1) ** 6},
    "sparse-mask": lambda: {"mask": fasterattn.SparseMask.from_dense(torch.rand(100, KEYS) < 0.7)},
    "negative-scale": lambda: {"scale": -0.3},
    "zero-scale": lambda: {"scale": 0.0},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(target, name):
    inputs, options = operands(100, KEYS, batch=2, heads=4, key_heads=2, size=32), OPTIONS[name]()
    assert_unchanged_by_screen(*inputs, **options)
    target.check(*inputs, top_k=TOP_K, exact_scores=name == "zero-scale", **options)


def test_a_packed_batch(target):
    inputs = operands(150, 1500, size=32)
    starts = offsets(40, 3, 0, 107), offsets(600, 420, 30, 450)
    packed = [x[0].transpose(0, 1) for x in inputs]
    assert_same_bits(lambda: fasterattn.varlen_attention(*packed, *starts, top_k=TOP_K))
    target.check(*inputs, cu_seqlens=starts, top_k=TOP_K, causal=True)


def at(tensor, row, value):
    return tensor.index_fill(2, torch.tensor(row), value)


INPUTS = {
    "ties": lambda q, k: (q.round(), k.round()),
    "all-tied": lambda q, k: (q * 0, k),
    "repeated-keys": lambda q, k: (q, k[:, :, :50].repeat(1, 1, KEYS // 50, 1)),
    "nearly-equal-keys": lambda q, k: (q, k[:, :, :1] + k * 1e-6),
    "far-centre": lambda q, k: (q, k + 1000),
    "one-wide-feature": lambda q, k: (q, k * torch.tensor([500.0] + [1] * 63)),
    "lengths-of-every-size": lambda q, k: (q, k * 10 ** torch.randn(KEYS, 1)),
    "at-the-rounding-points": lambda q, k: ((q * 30).round() + 0.5, (k * 30).round() + 0.5),
    "all-at-the-limit": lambda q, k: (q.sign(), k.sign() + k * 1e-3),
    "rising": lambda q, k: (q.abs(), torch.linspace(-1, 1, KEYS)[:, None] + k * 1e-3),
    "huge": lambda q, k: (q * 1e18, k * 1e18),
    "overflowing": lambda q, k: (q * 1e20, k * 1e20),
    "tiny": lambda q, k: (q * 1e-20, k * 1e-20),
    "nan-key": lambda q, k: (q, at(k, 333, math.nan)),
    "infinite-key": lambda q, k: (q, at(k, 333, math.inf)),
    "nan-query": lambda q, k: (at(q, 5, math.nan), k),
}


@pytest.mark.parametrize("name", INPUTS)
def test_hard_inputs(name):
    query, key, value = operands(70, KEYS, size=64)
    assert_unchanged_by_screen(*INPUTS[name](query, key), value)


def built_to_fool_the_bound(dtype):
    """Key 1 is each row's best, by features that all round to zero and all meet the query's.

    Rounded, it scores 0 and its two rivals most of the margin. A first feature that the query lacks
    gives all three one step. The other keys are zero, and so is the screen's centre.
    """
    query = torch.tensor([0, 0, 127.0, 0] + [22.0] * 60).expand(1, 1, 40, 64)
    key = torch.zeros(1, 1, KEYS, 64)
    key[..., 1:4, 0] = 127
    key[..., 1, 4:] = 0.49
    key[..., 2:4, 2] = 5  # scores 635, against 646.8
    return query.to(dtype), key.to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_the_bound_holds_where_half_of_it_fails(dtype):
    query, key = built_to_fool_the_bound(dtype)
    assert (query.double() @ key.double().mT).argmax(-1).eq(1).all()
    assert fasterattn.top_k_indices(query, key, 1).eq(1).all()
    with margin(0.5):
        assert fasterattn.top_k_indices(query, key, 1).ne(1).any()


def test_bits_do_not_depend_on_the_batch_or_the_threads(request):
    query, key, value = operands(200, KEYS, batch=3, size=32)
    key[1] *= 0  # defeats the screen, which then rests for some strips
    expected = fasterattn.attention(query, key, value, top_k=TOP_K)
    request.addfinalizer(lambda count=torch.get_num_threads(): torch.set_num_threads(count))
    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert torch.equal(fasterattn.attention(query, key, value, top_k=TOP_K), expected)
        alone = fasterattn.attention(query[2], key[2], value[2], top_k=TOP_K)
        assert torch.equal(alone, expected[2])


@pytest.mark.parametrize("top_k", [TOP_K, 50])
def test_backward_where_ties_overflow_some_saved_rows(target, top_k):
    query, key, value = operands(100, KEYS, size=32, integers=True)
    query[:, :, ::2] = torch.randint(-999, 1000, query[:, :, ::2].shape) / 512  # few ties
    target.check(query, key, value, top_k=top_k, scale=0.125, exact_scores=True)
