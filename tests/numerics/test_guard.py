"""Inputs that are built to break the promise of `precision`, and do break it without the guard."""

import math
import os
import random

import pytest
import torch
from support.inputs import operands
from support.rounding import TOLERANCES, excess_error, no_guard, rounds

QUERIES, KEYS, SIZE = 192, 320, 32
HALF = KEYS // 2
HARD, DISARMED = {}, {}


@pytest.fixture(autouse=True)
def rounding(target):
    if not rounds(target.name, "low"):
        pytest.skip("this target stays exact")


def hard(change):
    """Registers a function that changes Gaussian operands in place, and may return options."""
    HARD[change.__name__] = change
    return change


def disarmed(change):
    """The same, for what the centres and the values' own steps should leave cheap."""
    DISARMED[change.__name__] = change
    return change


def nearly_repeat(key):
    key[..., HALF:, :] = key[..., :HALF, :] + 0.01 * torch.randn(HALF, SIZE)


@hard
def outlier_channels(query, key, value):
    query[..., 0] *= 300
    key[..., 0] /= 300
    query[..., 1] /= 300
    key[..., 1] *= 300


@hard
def outlier_keys(query, key, value):
    query[..., 0] = 0
    key[..., ::64, 0] = 1e4


@hard
def two_shared_offsets(query, key, value):
    query[..., 0] = 0
    key[..., ::2, 0] += 500


@hard
def sharp_heads(query, key, value):
    nearly_repeat(key)
    query *= 100


@hard
def huge_scale(query, key, value):
    nearly_repeat(key)
    return {"scale": 30.0}


@hard
def tiny_queries_on_huge_keys(query, key, value):
    query *= 1e-14
    key *= 1e14


@hard
def giant_hidden_keys(query, key, value):
    key[..., ::16, :] *= 1e4
    return {"mask": torch.arange(KEYS) % 16 != 0}


@hard
def giant_values_that_cancel_for_a_few_rows(query, key, value):
    key[..., 200, :] = key[..., 10, :] + 0.01 * torch.randn(SIZE)
    value[..., 10, :], value[..., 200, :] = 1e6, -1e6
    mask = torch.ones(QUERIES, KEYS, dtype=torch.bool)
    mask[:, [10, 200]] = (torch.arange(QUERIES) // 8 == 3)[:, None]
    return {"mask": mask}


@hard
def values_that_cancel_in_pairs(query, key, value):
    nearly_repeat(key)
    value[..., HALF:, :] = -value[..., :HALF, :]


@hard
def repeated_keys_whose_roundings_agree(query, key, value):
    """The output is as large as that of independent keys, so only a witness can tell."""
    sides = torch.tensor([1.0, -1.0]).repeat(HALF)[:, None]
    direction = torch.randn(SIZE)
    query -= 0.98 * (query @ direction)[..., None] * direction / direction.square().sum()
    query *= 1.5
    key.copy_(1.5 * sides * direction)
    value.copy_(sides * torch.randn(SIZE))


@hard
def a_sink_that_leaves_a_tiny_output(query, key, value):
    value *= 1e-4
    value[..., 0, :] = 0
    return {"bias": torch.where(torch.arange(KEYS) == 0, 65.0, 0)}


@disarmed
def large_shared_offsets(query, key, value):
    query[..., :8] += 20
    key[..., 8:16] += 20
    value += 1000


@disarmed
def giant_hidden_values(query, key, value):
    value[..., ::16, :] *= 1e8
    return {"mask": torch.arange(KEYS) % 16 != 0}


@disarmed
def giant_faint_values(query, key, value):
    value[..., ::16, :] *= 1e8
    return {"bias": torch.where(torch.arange(KEYS) % 16 == 0, -math.log(1e8), 0)}


@disarmed
def a_sink_key_whose_value_is_zero(query, key, value):
    value[..., 0, :] = 0
    return {"bias": torch.where(torch.arange(KEYS) == 0, 15.0, 0)}


@disarmed
def heavy_sinks(query, key, value):
    return {"sinks": torch.tensor([25.0])}


@disarmed
def tiny_scale(query, key, value):
    return {"scale": 1e-8}


def changed_by(*changes):
    inputs, options = operands(QUERIES, KEYS, heads=1, size=SIZE), {}
    for change in changes:
        options |= change(*inputs) or {}
    return inputs, options


@pytest.mark.parametrize("name", HARD)
def test_the_promise_holds_with_the_guard_alone(name):
    inputs, options = changed_by(HARD[name])
    for precision, tolerance in TOLERANCES.items():
        assert excess_error(inputs, precision, **options)[0] <= tolerance
    with no_guard():
        assert excess_error(inputs, "low", **options)[0] > TOLERANCES["low"]


@pytest.mark.parametrize("name", DISARMED)
@pytest.mark.parametrize("precision", TOLERANCES)
def test_what_needs_no_guard_is_still_rounded(target, name, precision):
    inputs, options = changed_by(DISARMED[name])
    error, was_rounded = excess_error(inputs, precision, **options)
    assert error <= TOLERANCES[precision]
    assert was_rounded == rounds(target.name, precision)


@pytest.mark.parametrize("gap", [9.6, 9.8])
def test_evenly_faint_weights_that_all_round_one_way(gap):
    query, key, value = operands(QUERIES, KEYS, heads=1, size=SIZE)
    bias = torch.where(torch.arange(KEYS) % 64 == 0, gap, 0)
    bias = bias * torch.where(torch.arange(QUERIES) % 64 < 6, 2, 1)[:, None]  # not the witnesses
    inputs = query * 0, key, torch.ones_like(value)
    inputs[2][..., ::64, ::2] = -1
    assert excess_error(inputs, "high", bias=bias)[0] <= TOLERANCES["high"]


@pytest.mark.parametrize("seen_by", ["first rows", "middle document"])
@pytest.mark.parametrize("precision", TOLERANCES)
def test_roundings_that_agree_in_a_part_of_a_head(seen_by, precision):
    part, _ = changed_by(repeated_keys_whose_roundings_agree)
    inputs = operands(4 * QUERIES, 3 * KEYS, heads=1, size=SIZE)
    mask = torch.zeros(4 * QUERIES, 3 * KEYS, dtype=torch.bool)
    rows = slice(QUERIES, 2 * QUERIES) if seen_by == "middle document" else slice(0, 64)
    if seen_by == "middle document":
        mask[:QUERIES, :KEYS] = mask[2 * QUERIES :, 2 * KEYS :] = True
    mask[rows, KEYS : 2 * KEYS] = True
    inputs[0][:, :, rows] = part[0][:, :, : rows.stop - rows.start]
    for whole, own in zip(inputs[1:], part[1:], strict=True):
        whole[:, :, KEYS : 2 * KEYS] = own
    assert excess_error(inputs, precision, mask=mask)[0] <= TOLERANCES[precision]


def test_an_output_too_large_to_square_clears_nothing():
    query, key, value = operands(QUERIES, KEYS, heads=1, size=SIZE)
    value[..., 0, :] = 1e30
    mask = torch.ones(QUERIES, KEYS, dtype=torch.bool)
    mask[:, 0] = torch.arange(QUERIES) == 10
    assert not excess_error((query, key, value), "low", mask=mask)[1]


@pytest.mark.parametrize("size", [1e-30, 1e-15, 1e-6, 1e6, 1e15, 1e30])
@pytest.mark.parametrize("precision", TOLERANCES)
def test_operands_of_any_size(size, precision):
    query, key, value = operands(QUERIES, KEYS, heads=1, size=SIZE)
    for inputs, scale in (
        ((query, key, value * size), None),
        ((query * size, key / size, value), None),
        ((query, key * size, value), 0.2 / size),
    ):
        assert excess_error(inputs, precision, scale=scale)[0] <= TOLERANCES[precision]


def test_random_mixtures_of_them():
    changes, seed = [*HARD.values(), *DISARMED.values()], int(os.environ.get("FUZZ_SEED", 0))
    for case in range(int(os.environ.get("FUZZ_CASES", 20))):
        draw = random.Random(f"{seed} {case}")
        torch.manual_seed(draw.getrandbits(32))
        chosen = draw.sample(changes, draw.randint(0, 3))
        (query, key, value), options = changed_by(*chosen)
        value *= torch.randn(KEYS, 1).mul(draw.choice([0, 1, 5])).exp()
        inputs = query * 10 ** draw.uniform(-2, 1), key, value
        options |= draw.choice([{}, {"causal": True, "query_offset": 100}, {"softcap": 5.0}])
        for precision, tolerance in TOLERANCES.items():
            assert excess_error(inputs, precision, **options)[0] <= tolerance, (case, chosen)
