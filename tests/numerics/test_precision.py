"""`precision` keeps its promise with every option, and rounds only where it may."""

import math

import pytest
import torch
from support.inputs import dtype_name, offsets, operands, some_indices, with_gaps
from support.rounding import TOLERANCES, excess_error, head_errors, rounds

import fasterattn
from fasterattn import flash_attn

QUERIES, KEYS = 200, 310


@pytest.fixture(params=TOLERANCES)
def precision(request):
    return request.param


@pytest.fixture
def on_cpu(target):
    if target.backend != "cpu":
        pytest.skip("the Triton kernels stay exact")
    return target


def assert_rounded_within_promise(target, inputs, precision, **options):
    error, was_rounded = excess_error(inputs, precision, **options)
    assert error <= TOLERANCES[precision]
    assert was_rounded == rounds(target.name, precision, inputs[0].dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=dtype_name)
@pytest.mark.parametrize(("size", "value_size"), [(16, 16), (35, 21), (64, 64), (150, 72)])
def test_each_dtype_and_head_size(on_cpu, precision, dtype, size, value_size):
    inputs = operands(QUERIES, KEYS, heads=1, size=size, value_size=value_size, dtype=dtype)
    assert_rounded_within_promise(on_cpu, inputs, precision)


@pytest.mark.parametrize(("queries", "keys"), [(192, 128), (193, 175), (255, 191), (600, 130)])
def test_lengths_that_end_within_a_tile(on_cpu, precision, queries, keys):
    assert_rounded_within_promise(on_cpu, operands(queries, keys, heads=1, size=32), precision)


def additive(fill):
    return torch.zeros(QUERIES, KEYS).masked_fill(torch.rand(QUERIES, KEYS) < 0.3, fill)


OPTIONS = {
    "causal": lambda: {"causal": True, "query_offset": KEYS - QUERIES},
    "window": lambda: {"window": (200, 40), "query_offset": 110},
    "mask": lambda: {"mask": torch.rand(4, QUERIES, KEYS) < 0.5},
    "padding": lambda: {"mask": torch.arange(KEYS) < 180},
    "empty-rows": lambda: {"mask": (torch.rand(QUERIES, 1) < 0.8).expand(-1, KEYS)},
    "pattern": lambda: {"mask": fasterattn.SparseMask.from_dense(torch.rand(QUERIES, KEYS) < 0.7)},
    "bias": lambda: {"bias": torch.randn(4, QUERIES, KEYS)},
    "bias-heads-last": lambda: {"bias": torch.randn(QUERIES, KEYS, 4).permute(2, 0, 1)},
    "bias-of--inf": lambda: {"bias": additive(-math.inf)},
    "bias-of-finfo.min": lambda: {"bias": additive(torch.finfo().min)},
    "faint-tile": lambda: {"bias": torch.where(torch.arange(KEYS) < 64, -1e9, 0)},
    "alibi": lambda: {"alibi_slopes": 0.3 ** torch.arange(4.0), "query_offset": 50},
    "softcap": lambda: {"softcap": 1.5},
    "sinks": lambda: {"sinks": torch.tensor([-math.inf, 0, 6, 12])},
    "negative-scale": lambda: {"scale": -0.2},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_on_grouped_heads(on_cpu, precision, option):
    query, key, value = operands(QUERIES, KEYS, heads=4, key_heads=2, size=24)
    inputs = query + 1, key - 1, value  # so that the centres' share of a score counts
    assert_rounded_within_promise(on_cpu, inputs, precision, **OPTIONS[option]())


def test_options_together_on_strided_operands(on_cpu, precision):
    options = {}
    for name in ("window", "mask", "bias", "softcap", "sinks"):
        options |= OPTIONS[name]()
    inputs = [with_gaps(x, 2) for x in operands(QUERIES, KEYS, heads=4, key_heads=1, size=24)]
    assert_rounded_within_promise(on_cpu, inputs, precision, **options)


def test_a_row_of_huge_bias_weighs_its_keys_alike_whatever_their_values(on_cpu, precision):
    query, key, value = operands(QUERIES, KEYS, heads=1)
    value = (value + 1) * 10 ** torch.rand(KEYS, 1)
    bias = torch.full((QUERIES, KEYS), torch.finfo().min)
    output = fasterattn.attention(query, key, value, bias=bias, precision=precision)
    assert head_errors(output, value.mean(2, True).expand_as(output)) <= TOLERANCES[precision]


def test_each_packed_sequence_has_the_bits_that_it_has_alone(on_cpu, precision):
    lengths = [(200, 200), (0, 10), (5, 300), (260, 260), (200, 0), (192, 192)]
    starts = [offsets(*each) for each in zip(*lengths, strict=True)]
    query = torch.randn(starts[0][-1], 2, 16)
    key, value = torch.randn(2, starts[1][-1], 1, 16)
    output = fasterattn.varlen_attention(query, key, value, *starts, precision=precision)
    exact = fasterattn.varlen_attention(query, key, value, *starts)
    for n, (queries, keys) in enumerate(lengths):
        rows, own = (slice(*each[n : n + 2]) for each in starts)
        alone = fasterattn.varlen_attention(
            query[rows], key[own], value[own], offsets(queries), offsets(keys), precision=precision
        )
        assert torch.equal(output[rows], alone)
        errors = head_errors(alone.transpose(0, 1), exact[rows].transpose(0, 1))
        assert (errors <= TOLERANCES[precision]).all()
        assert errors.any() == (min(queries, keys) >= 192 and rounds(on_cpu.name, precision))


def test_a_prompt_on_a_paged_cache(on_cpu, precision):
    query, (keys, values) = torch.randn(2, QUERIES, 2, 16), torch.randn(2, 40, 16, 1, 16)
    table, lengths = torch.randperm(40).view(2, 20).int(), torch.tensor([300, 210])
    output, exact = (
        flash_attn.flash_attn_with_kvcache(
            query, keys, values, cache_seqlens=lengths, block_table=table, precision=each
        ).transpose(1, 2)
        for each in (precision, "highest")
    )
    errors = head_errors(output, exact)
    assert errors.max() <= TOLERANCES[precision]
    assert errors.all() == rounds(on_cpu.name, precision)


@pytest.mark.parametrize("poison", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("by", ["mask", "bias", "causal"])
@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
def test_what_is_hidden_stays_hidden(on_cpu, precision, poison, by, operand):
    inputs = list(operands(QUERIES, KEYS, heads=1))
    seen = torch.arange(KEYS) < 260
    options = {
        "mask": {"mask": seen},
        "bias": {"bias": seen.log()},
        "causal": {"causal": True, "query_offset": 60},
    }[by]
    exact = fasterattn.attention(*inputs, **options)
    inputs[operand][:, :, ~seen] = poison
    error = head_errors(fasterattn.attention(*inputs, precision=precision, **options), exact)
    assert error <= TOLERANCES[precision]
    assert (error > 0) == rounds(on_cpu.name, precision)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("place", range(4), ids=["query", "key", "value", "bias"])
def test_a_visible_nan_shows_where_it_does_exactly(on_cpu, precision, poison, place):
    *inputs, bias = tensors = [*operands(QUERIES, KEYS), torch.zeros(1, 2, QUERIES, KEYS)]
    tensors[place][0, 0, 100, 3] = poison
    output, exact = (
        fasterattn.attention(*inputs, bias=bias, precision=each) for each in (precision, "highest")
    )
    assert not exact.isfinite().all()
    assert torch.equal(output.isfinite(), exact.isfinite())
    finite = (x.nan_to_num(0, 0, 0) for x in (output, exact))
    assert head_errors(*finite).max() <= TOLERANCES[precision]


def test_bits_depend_on_neither_the_batch_nor_the_threads(on_cpu, precision):
    query, key, value = operands(600, 320, batch=4, heads=2, key_heads=1)
    query[1] *= 4  # of which some tiles take 16 bits
    key[2, :, 160:], value[2, :, 160:] = key[2, :, :160], -value[2, :, :160]  # which is run again
    value[3, :, -1] = math.nan  # which takes the careful pass
    options = {"mask": torch.arange(320) != 319, "precision": precision}
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = [
            fasterattn.attention(*(x[n : n + 1] for x in (query, key, value)), **options)
            for n in range(4)
        ]
        torch.set_num_threads(5)
        assert torch.equal(fasterattn.attention(query, key, value, **options), torch.cat(alone))
    finally:
        torch.set_num_threads(threads)


STAYS_EXACT = {
    "top-k": lambda: {"top_k": 5},
    "indices": lambda: {"indices": some_indices(QUERIES, 8, blocks=KEYS)},
    "dropout": lambda: {"dropout_p": 0.2},
    "lse": lambda: {"return_lse": True},
}


@pytest.mark.parametrize("option", STAYS_EXACT)
def test_options_that_stay_exact(on_cpu, option):
    inputs, options = operands(QUERIES, KEYS, heads=1), STAYS_EXACT[option]()
    results = []
    for precision in ("low", "highest"):
        torch.manual_seed(1)
        results.append(fasterattn.attention(*inputs, precision=precision, **options))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "inputs", [{"queries": 20, "keys": 300}, {"queries": 200, "dtype": torch.float64}], ids=str
)
def test_short_or_float64_inputs_stay_exact(on_cpu, inputs):
    assert not excess_error(operands(**inputs), "low")[1]


def test_gradients_are_exact_on_every_backend(target):
    inputs = [target.place(x).requires_grad_() for x in operands(192, 128, heads=1)]
    results = []
    for precision in ("low", "highest"):
        output = fasterattn.attention(*inputs, precision=precision, backend=target.backend)
        results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
