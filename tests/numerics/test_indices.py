"""`indices` hides the keys that a row does not list, and `top_k_indices` makes such lists."""

import math

import pytest
import torch
from support.inputs import DTYPES, dtype_name, operands, some_indices

import fasterattn
from fasterattn import SparseMask


def test_the_definition_is_a_mask_of_the_listed_blocks():
    query, key, value = operands(2, 7, heads=4, key_heads=2)
    indices = torch.tensor([[[2, -1], [1, 0]], [[-1, -1], [-1, 1]]])
    seen = torch.tensor([[[0, 0, 0, 0, 0, 0, 1], [1] * 6 + [0]], [[0] * 7, [0, 0, 0, 1, 1, 1, 0]]])
    mask = seen.bool().repeat_interleave(2, 0)
    assert torch.equal(
        fasterattn.attention(
            query, key, value, indices=indices, index_block_size=3, backend="reference"
        ),
        fasterattn.attention(query, key, value, mask=mask, backend="reference"),
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("heads", [4, 2, 1], ids=["own", "group's", "shared"])
def test_each_dtype_and_way_of_sharing(target, dtype, heads):
    inputs = operands(5, 90, heads=4, key_heads=2, size=24, value_size=40, dtype=dtype)
    target.check(*inputs, indices=some_indices(1, heads, 5, 37, blocks=90))


@pytest.mark.parametrize("block_size", [2, 7, 64, 500, 2**70])
def test_blocks_are_cut_at_the_last_key(target, block_size):
    indices = some_indices(6, 4, blocks=math.ceil(150 / block_size), dtype=torch.int64)
    target.check(*operands(6, 150), indices=indices, index_block_size=block_size)


OPTIONS = {
    "causal": lambda: {"causal": True, "query_offset": 40},
    "window": lambda: {"window": (20, 9), "query_offset": 30},
    "mask": lambda: {"mask": torch.rand(2, 1, 7, 80) < 0.6},
    "sparse-mask": lambda: {"mask": SparseMask.from_dense(torch.rand(2, 7, 80) < 0.6)},
    "bias": lambda: {"bias": torch.randn(2, 2, 7, 80).masked_fill(torch.rand(80) < 0.2, -math.inf)},
    "shared-bias": lambda: {"bias": torch.randn(80, dtype=torch.bfloat16)},
    "softcap": lambda: {"softcap": 1.5},
    "alibi": lambda: {"alibi_slopes": torch.tensor([0.5, 0.0625]), "query_offset": 3},
    "sinks": lambda: {"sinks": torch.randn(2)},
    "dropout": lambda: {"dropout_p": 0.3},
    "top-k": lambda: {"top_k": 6},
}


@pytest.mark.parametrize("names", [*OPTIONS, " ".join(OPTIONS)], ids=[*OPTIONS, "together"])
def test_with_other_options(target, names):
    options = {key: x for name in names.split() for key, x in OPTIONS[name]().items()}
    inputs = operands(7, 80, batch=2, key_heads=1)
    target.check(*inputs, indices=some_indices(2, 1, 7, 45, blocks=80), **options)


@pytest.mark.parametrize(("keys", "entries"), [(9, 0), (9, 3), (0, 3)])
def test_a_row_that_lists_nothing_gives_zeros(target, keys, entries):
    target.check(*operands(3, keys), indices=torch.full((3, entries), -1))


def test_keys_that_no_row_lists_are_never_read(target):
    query, key, value = operands(9, 60)
    indices = target.place(some_indices(9, 11, blocks=30) * 2 + 1)
    options = {"indices": indices, "backend": target.backend}
    expected = fasterattn.attention(*target.place((query, key, value)), **options)
    key[:, :, ::2] = value[:, :, ::2] = math.nan
    inputs = [x.requires_grad_() for x in target.place((query, key, value))]
    output = fasterattn.attention(*inputs, **options)
    assert torch.equal(output, expected)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(output.sum(), inputs))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("top_k", [None, 1])
def test_a_listed_nan_shows_in_its_row_alone(target, poison, top_k):
    bias = torch.zeros(9).index_fill(0, torch.tensor(4), poison)
    indices = torch.tensor([[0, 4, 8], [0, 5, 8]])
    query, key, value, bias, indices = target.place((*operands(2, 9), bias, indices))
    output = fasterattn.attention(
        query, key, value, bias=bias, indices=indices, top_k=top_k, backend=target.backend
    )
    assert output[:, :, 0].isnan().all() and output[:, :, 1].isfinite().all()


@pytest.mark.parametrize("rows", [None, [4, 0]])
@pytest.mark.parametrize("other", ["sparse-mask", "mask", "causal", "top-k"])
def test_weights(target, rows, other):
    query, key, _ = target.place(operands(7, 80, batch=2))
    options = OPTIONS[other]() | {"indices": some_indices(7, 9, blocks=27), "index_block_size": 3}
    options = {name: target.place(option) for name, option in options.items()}
    expected = fasterattn.attention_weights(query, key, backend="reference", **options)
    torch.testing.assert_close(
        fasterattn.attention_weights(query, key, rows=rows, backend=target.backend, **options),
        expected if rows is None else expected[:, :, rows],
    )


@pytest.mark.parametrize(
    ("row", "block_size", "message"),
    [
        ([3, -1, 3], 1, "indices holds 3 twice"),
        ([0, 1, 9], 1, "indices holds 9, expected -1 for padding, or 0 to 8"),
        ([0, 1, -2], 1, "indices holds -2"),
        ([0, 1, 3], 4, "indices holds 3, expected -1 for padding, or 0 to 2"),
        ([0, 1, 2**32 + 2], 1, "indices holds 4294967298"),
    ],
)
def test_bad_entries_raise_on_the_cpu(target, row, block_size, message):
    if target.backend == "triton" and not target.interpreted:
        pytest.skip("reading the entries would synchronise")
    query, key, value = operands(2, 9)
    # Causality hides the bad entries, which excuses nothing.
    options = {"indices": torch.tensor([[0, 1, 2], row]), "index_block_size": block_size}
    options |= {"causal": True, "query_offset": 0}
    for backend in (target.backend, "reference"):
        with pytest.raises(ValueError, match=message):
            fasterattn.attention(query, key, value, backend=backend, **options)
        with pytest.raises(ValueError, match=message):
            fasterattn.attention_weights(query, key, backend=backend, **options)
        with pytest.raises(ValueError, match=message):
            fasterattn.top_k_indices(query, key, 2, backend=backend, **options)


def test_the_definition_of_top_k_indices():
    scores = [[1, 5, 1, 1, 7], [math.nan, 0, math.inf, 9, 8], [-math.inf] * 4 + [-1e9]]
    found = fasterattn.top_k_indices(
        torch.zeros(3, 1), torch.zeros(5, 1), 3, bias=torch.tensor(scores), backend="reference"
    )
    assert found.dtype is torch.int32 and found.tolist() == [[0, 1, 4], [0, 2, 3], [4, -1, -1]]


def assert_chooses_as_defined(target, query, key, top_k, **options):
    target.require(dtype=query.dtype)
    query, key = target.place((query, key))
    options = {name: target.place(option) for name, option in options.items()}
    found = fasterattn.top_k_indices(query, key, top_k, backend=target.backend, **options)
    expected = fasterattn.top_k_indices(query, key, top_k, backend="reference", **options)
    assert found.dtype is torch.int32 and torch.equal(found, expected)


@pytest.mark.parametrize("top_k", [1, 17, 129, 150, 170])
@pytest.mark.parametrize("queries", [1, 20])
def test_ties_go_to_the_lower_keys(target, top_k, queries):
    query, key, _ = operands(queries, 150, key_heads=1, integers=True)
    assert_chooses_as_defined(target, query, key, top_k, causal=True, query_offset=140)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_top_k_indices_in_each_dtype(target, dtype):
    assert_chooses_as_defined(target, *operands(9, 100, dtype=dtype, integers=True)[:2], 12)


@pytest.mark.parametrize("name", ["window", "mask", "sparse-mask", "bias", "alibi", "indices"])
def test_top_k_indices_with_options(target, name):
    query, key, _ = operands(7, 80, batch=2, integers=True)
    listed = {"indices": some_indices(7, 20, blocks=40), "index_block_size": 2}
    assert_chooses_as_defined(target, query, key, 9, **OPTIONS.get(name, lambda: listed)())


@pytest.mark.parametrize("top_k", [1, 2, 5])
def test_nan_ranks_first(target, top_k):
    bias = torch.randn(4, 70)
    bias[0, 66] = bias[1, [3, 50, 60]] = math.nan
    bias[1, 40] = bias[2, 8] = math.inf
    assert_chooses_as_defined(target, torch.zeros(4, 1), torch.zeros(70, 1), top_k, bias=bias)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_top_k_indices_of_nothing(target, queries, keys):
    assert_chooses_as_defined(target, *operands(queries, keys)[:2], 3)


def test_choosing_then_attending_is_top_k(target):
    query, key, value = target.place(operands(20, 130))
    options = {"causal": True, "query_offset": 0, "backend": target.backend}
    chosen = fasterattn.top_k_indices(query.requires_grad_(), key, 8, **options)
    torch.testing.assert_close(
        fasterattn.attention(query, key, value, indices=chosen, backend=target.backend),
        fasterattn.attention(query, key, value, top_k=8, **options),
    )
