"""How `assert_matches` judges top-k rows whose k-th and next scores are equal, or nearly."""

import contextlib
import math

import pytest
import torch

from fasterattn import attention, top_k_indices
from fasterattn.testing import assert_matches


def small_integers(dtype):
    return [torch.randint(-2, 3, (2, 50, 6)).to(dtype) for _ in range(2)]


def repeated_keys(dtype):
    return torch.randn(2, 50, 6, dtype=dtype), torch.randn(2, 25, 6, dtype=dtype).repeat(1, 2, 1)


def zero_queries(dtype):
    return torch.zeros(2, 50, 6, dtype=dtype), torch.randn(2, 50, 6, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("draw", [small_integers, repeated_keys, zero_queries])
def test_exact_ties_must_all_stay(draw, dtype):
    given = (*draw(dtype), torch.randn(2, 50, 6, dtype=dtype))
    assert_matches(attention(*given, top_k=3), *given, top_k=3)
    only_k = attention(*given, indices=top_k_indices(*given[:2], 3))
    with pytest.raises(AssertionError, match="output is off by"):
        assert_matches(only_k, *given, top_k=3)


def with_near_ties(rows, of=200):
    """The scores of the first `rows` queries are 2, 1 + eps, 1 and 0; the others' are far apart."""
    query = torch.tensor([[1.0, 0.0]] * rows + [[0.0, 1.0]] * (of - rows))
    key = torch.tensor([[2, 4], [1 + 2**-23, 3], [1, 2], [0, 1]])
    return query, key, torch.randn(4, 32)


@pytest.mark.parametrize("kept", [[0, 1], [0, 2], [0, 1, 2]])
def test_a_near_tie_may_go_either_way(kept):
    query, key, value = with_near_ties(1)
    output, lse = attention(query, key, value, top_k=2, scale=1, return_lse=True)
    output[:1], lse[:1] = attention(query[:1], key[kept], value[kept], scale=1, return_lse=True)
    assert_matches((output, lse), query, key, value, top_k=2, scale=1, return_lse=True)


@pytest.mark.parametrize(("size", "is_near"), [(16, False), (256, True)])
def test_a_longer_dot_product_may_round_further(size, is_near):
    """The first row's two best scores are 12 epsilons apart, and it keeps the lesser."""
    query, key = torch.zeros(200, size), torch.zeros(3, size)
    query[0, 0], query[1:, 1] = 1, 1
    key[:, :2] = torch.tensor([[1 + 12 * 2**-23, 3], [1, 2], [0, 1]])
    value = torch.randn(3, 8)
    output = attention(query, key, value, top_k=1, scale=1)
    output[0] = value[1]
    with contextlib.nullcontext() if is_near else pytest.raises(AssertionError, match="is off by"):
        assert_matches(output, query, key, value, top_k=1, scale=1)


def test_a_tie_that_needs_more_than_float32_is_only_near():
    """Summed from the left in float32, the second key's score is 1, and the first's 1 + eps."""
    query, mask = torch.ones(2, 3), torch.tensor([[True, True], [True, False]])
    key, value = torch.tensor([[1, 2**-23, 0], [1, 2**-24, 2**-24]]), torch.randn(2, 8)
    assert_matches(value[:1].expand(2, -1), query, key, value, mask=mask, scale=1, top_k=1)


@pytest.mark.parametrize("garbage", [math.nan, math.inf, 5.0, 0.0])
def test_a_row_with_a_near_tie_cannot_hold_garbage(garbage):
    given = with_near_ties(1)
    output = attention(*given, top_k=2, scale=3)
    output[0] = garbage
    with pytest.raises(AssertionError, match=r"worst element, \[0, "):
        assert_matches(output, *given, top_k=2, scale=3)


@pytest.mark.parametrize(("rows", "of"), [(3, 200), (1, 1)])
def test_too_many_near_ties_are_refused(rows, of):
    given = with_near_ties(rows, of)
    with pytest.raises(ValueError, match=f"top_k cannot be judged: in {rows} of {of} rows"):
        assert_matches(attention(*given, top_k=2), *given, top_k=2)
