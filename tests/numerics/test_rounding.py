"""Inputs on which a fused kernel rounds more than plain PyTorch, unless it takes care."""

import pytest
import torch
from support.inputs import dtype_name, offsets, operands

import fasterattn


def peak_at_first_key(keys, height):
    return torch.zeros(keys).index_fill(0, torch.tensor(0), height)


def test_a_weight_that_only_rounds_to_one_still_has_a_gradient(target):
    query, key, value = operands(20, 130, heads=1)
    value[:, :, 0] = 0
    target.check(query, key, value, bias=peak_at_first_key(130, 24.0), through_lse=False)


def test_a_long_tail_after_a_dominant_key(target):
    # Enough queries that the keys are not split into pieces, each of which would start afresh.
    queries, keys = (20, 4096) if target.emulated else (65, 16384)
    query, key, value = operands(queries, keys, heads=1)
    target.check(0.3 * query, key, value, bias=peak_at_first_key(keys, 21.0), gradients=False)


def test_a_bias_gradient_summed_over_many_rows(target):
    target.require(large=True)
    target.check(*operands(512, 64, batch=2, heads=8), bias=torch.randn(64), through_lse=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
def test_keys_and_values_with_a_mean(target, dtype):
    query, key, value = operands(32, 512, heads=1, size=64, dtype=dtype)
    target.check(query, key + 10, value + 10, through_lse=False)


@pytest.mark.parametrize("keys", [2, 31, 130])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
def test_the_lse_of_16_bit_operands_is_nearly_as_good_as_float32(target, dtype, keys):
    inputs = operands(40, keys, dtype=dtype)
    _, lse = fasterattn.attention(*target.place(inputs), return_lse=True, backend=target.backend)
    query, key, _ = (x.double() for x in inputs)
    expected = (query @ key.mT * query.shape[-1] ** -0.5).logsumexp(-1)
    torch.testing.assert_close(lse.double().cpu(), expected, atol=1e-5, rtol=0)


def test_a_very_large_head(target):
    target.check(*operands(20, 70, heads=1, size=4096, value_size=8))


@pytest.mark.parametrize(("queries", "size"), [(1, 128), (5, 128), (1, 256), (10, 256)])
def test_a_few_wide_queries(target, queries, size):
    # torch's BLAS is at its most accurate here. A large scale makes the scores' error the main one.
    target.require(large=True)
    target.check(*operands(queries, 128, batch=32, heads=9, key_heads=1, size=size), scale=0.5)


@pytest.mark.parametrize("softcap", [1e30, 3e38])
def test_a_huge_softcap_changes_nothing(target, softcap):
    inputs = target.place(operands(9))
    torch.testing.assert_close(
        fasterattn.attention(*inputs, softcap=softcap, backend=target.backend),
        fasterattn.attention(*inputs, backend=target.backend),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
def test_a_packed_sequence_has_the_same_bits_alone(target, dtype):
    if target.backend != "cpu":
        pytest.skip("a promise of the CPU backend only")
    query, key, value = (x[0].transpose(0, 1) for x in operands(40, 400, dtype=dtype))
    together = fasterattn.varlen_attention(query, key, value, offsets(2, 38), offsets(300, 100))
    alone = fasterattn.varlen_attention(query[:2], key[:300], value[:300], offsets(2), offsets(300))
    assert torch.equal(together[:2], alone)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=dtype_name)
def test_a_strided_bias_large_enough_to_be_compacted(target, dtype):
    target.require(large=True)
    bias = torch.randn(90, 600, 3).to(dtype).permute(2, 0, 1)
    target.check(*operands(90, 600, batch=2, heads=3), bias=bias, top_k=50)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_name)
def test_one_key_that_all_but_outweighs_the_sink(target, dtype):
    bias = 20 + torch.randn(40, 1, dtype=dtype)
    inputs = operands(40, 1, heads=1, dtype=dtype)
    target.check(*inputs, bias=bias, sinks=torch.zeros(1, dtype=dtype), through_lse=False)
