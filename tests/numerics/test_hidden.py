"""What a query cannot see reaches neither its output nor any gradient, whatever it holds."""

import math

import pytest
import torch
from support.inputs import operands

import fasterattn
from fasterattn import SparseMask, backends

ROWS, KEYS = 70, 150
POISONS = {"nan": math.nan, "inf": math.inf, "huge": -3e38}
# Hidden from the first `ROWS // 2` rows by each of the options below, and seen by some later ones.
SPOILED = [116, 130, 149]


def pattern():
    visible = torch.rand(ROWS, KEYS) < 0.6
    visible[: ROWS // 2, SPOILED] = False
    return visible


def hiding_bias():
    return torch.randn(ROWS, KEYS).masked_fill(~pattern(), -math.inf)


def listed():
    return (torch.rand(ROWS, KEYS) + pattern()).topk(12).indices


HIDING = {
    "mask": lambda: {"mask": pattern()},
    "bias": lambda: {"bias": hiding_bias().requires_grad_()},
    "causal": lambda: {"causal": True, "query_offset": KEYS - ROWS},
    "window": lambda: {"window": (40, 9), "query_offset": 70},
    "tiles": lambda: {"mask": SparseMask.from_dense(pattern())},
    "indices": lambda: {"indices": listed()},
    "indices-bias": lambda: {
        "indices": torch.arange(110, KEYS).expand(ROWS, -1),
        "bias": hiding_bias(),
    },
    "top-k": lambda: {"mask": pattern(), "top_k": 5},
    "crowded-top-k": lambda: {"bias": hiding_bias(), "top_k": 70},
    "softcap-dropout": lambda: {"mask": pattern(), "softcap": 3.0, "dropout_p": 0.2},
}


def clean_and_spoiled(poison, dtype=torch.float32, rows=ROWS, keys=KEYS):
    clean = operands(rows, keys, heads=2, key_heads=1, size=16, dtype=dtype)
    query, key, value = (x.clone() for x in clean)
    key[:, :, SPOILED[:2], 3] = value[:, :, SPOILED[1:], 5:9] = poison
    return clean, (query, key, value)


def assert_same(found, expected):
    """But for the rounding of sums that a second pass takes in another order."""
    dtype = expected[0].dtype
    share = (2 if dtype is torch.bfloat16 else 16) * torch.finfo(dtype).eps
    for ours, clean in zip(found, expected, strict=True):
        allowed = share * float(clean.detach().abs().max())
        torch.testing.assert_close(ours, clean, rtol=0, atol=allowed)


def of_first_rows(attend, inputs, options):
    """Their outputs, and their gradients."""
    torch.manual_seed(1)
    leaves = [x.clone().requires_grad_() for x in inputs]
    output, bias = attend(*leaves, **options), options.get("bias")
    learned = [leaves[0], *[bias] * (bias is not None and bias.requires_grad)]
    results = output, *torch.autograd.grad(output, learned, torch.randn_like(output))
    return [x[..., : ROWS // 2, :] for x in results]


def check(attend, hiding, poison, dtype=torch.float32, place=lambda x: x):
    options = {name: place(x) for name, x in HIDING[hiding]().items()}
    clean, spoiled = map(place, clean_and_spoiled(POISONS[poison], dtype))
    assert_same(of_first_rows(attend, spoiled, options), of_first_rows(attend, clean, options))


def on(target):
    return lambda *given, **options: fasterattn.attention(*given, **options, backend=target.backend)


@pytest.mark.parametrize("poison", POISONS)
@pytest.mark.parametrize("hiding", HIDING)
def test_keys_that_only_other_rows_see(hiding, poison, target):
    if target.emulated and poison != "nan" and hiding != "mask":
        pytest.skip("one poison for each option is enough here")
    check(on(target), hiding, poison, place=target.place)


@pytest.mark.parametrize("hiding", ["causal", "bias", "indices"])
def test_hidden_in_bfloat16(hiding, target):
    check(on(target), hiding, "inf", torch.bfloat16, target.place)


@pytest.mark.parametrize("rows, keys", [(1, 1100), (20, 1100)])
def test_hidden_among_split_keys(rows, keys, target):
    mask = torch.ones(keys, dtype=torch.bool).index_fill(0, torch.tensor(SPOILED), False)
    clean, spoiled = map(target.place, clean_and_spoiled(math.nan, rows=rows, keys=keys))
    outputs = [[on(target)(*x, mask=target.place(mask))] for x in (spoiled, clean)]
    assert_same(*outputs)


@pytest.mark.parametrize("top_k", [4, 100])
def test_a_value_that_top_k_drops(top_k, target):
    clean, (query, _, value) = clean_and_spoiled(math.nan)
    bias = torch.zeros(KEYS).index_fill(0, torch.tensor(SPOILED), -50)
    options = {"bias": target.place(bias), "top_k": top_k}
    found = of_first_rows(on(target), target.place((query, clean[1], value)), options)
    assert_same(found, of_first_rows(on(target), target.place(clean), options))


@pytest.mark.parametrize("hiding", ["tiles", "indices"])
def test_one_document_spoils_no_gradient_of_another(hiding, target):
    same = torch.arange(ROWS)[:, None] // 10 == torch.arange(ROWS) // 10
    options = {"mask": SparseMask.from_dense(same)}
    if hiding == "indices":
        options = {"indices": same.nonzero()[:, 1].view(ROWS, 10)}
    clean = torch.randn(4, 1, 2, ROWS, 16)
    spoiled = clean.clone()
    spoiled[..., 10:20, :] = math.nan

    def results(tensors):
        *leaves, output_grad = (target.place(x).requires_grad_() for x in tensors)
        output = on(target)(*leaves, **{name: target.place(x) for name, x in options.items()})
        found = torch.stack([output, *torch.autograd.grad(output, leaves, output_grad)])
        return found[..., :10, :], found[..., 20:, :], found[..., 10:20, :]

    *others, own = results(spoiled)
    assert_same(others, results(clean)[:2])
    assert own.isnan().all()


@pytest.mark.parametrize("top_k", [None, 100])
def test_what_is_seen_still_shows_in_its_own_feature(top_k, target):
    query, key, value = operands(ROWS, KEYS, size=16)
    value[:, :, 100, :2] = torch.tensor([math.inf, math.nan])
    bias = torch.zeros(KEYS).index_fill(0, torch.tensor(100), 9)
    options = {"bias": target.place(bias), "causal": True, "query_offset": 80, "top_k": top_k}
    output = on(target)(*target.place((query, key, value)), **options).cpu()
    assert output[:, :, :20].isfinite().all() and output[..., 2:].isfinite().all()
    assert not output[:, :, 20:, :2].isfinite().any()
    if target.backend == "cpu":  # three TF32 passes make NaN of an infinity
        assert (output[:, :, 20:, 0] == math.inf).all()


def test_hidden_numbers_change_no_bit_on_the_cpu(target):
    if target.backend != "cpu":
        pytest.skip("Triton's second pass takes the tiles in another order")
    options, (clean, spoiled) = HIDING["mask"](), clean_and_spoiled(math.nan)
    found, expected = (of_first_rows(on(target), x, options) for x in (spoiled, clean))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def reference(*given, **options):
    return fasterattn.attention(*given, **options, backend="reference")


def through_weights(query, key, value, mask):
    return fasterattn.masked_self_attention(query, key, value, mask)[0]


def tangent(query, key, value, **options):
    def attend(*variables):
        return fasterattn.attention(*variables, **options)

    return torch.func.jvp(attend, (query, key, value), (query.cos(), key * 0.5, value * 0.5))[1]


def slope(query, key, value, **options):
    output = fasterattn.attention(query, key, value, **options)
    return torch.autograd.grad(output.square().sum(), query, create_graph=True)[0]


@pytest.mark.parametrize("poison", POISONS)
@pytest.mark.parametrize("hiding", HIDING)
def test_the_reference_hides_them(hiding, poison):
    check(reference, hiding, poison)


@pytest.mark.parametrize("poison", POISONS)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_call_that_returns_its_weights_hides_them(compiled, poison):
    attend = torch.compile(through_weights, backend="aot_eager") if compiled else through_weights
    check(attend, "mask", poison)


@pytest.mark.parametrize("hiding", HIDING)
@pytest.mark.parametrize("derivative", [tangent, slope])
def test_higher_derivatives_hide_them(derivative, hiding):
    options, (clean, spoiled) = HIDING[hiding](), clean_and_spoiled(math.nan)
    found, expected = (of_first_rows(derivative, x, options) for x in (spoiled, clean))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("hiding", ["mask", "bias", "causal", "tiles"])
def test_the_stand_in_hides_them(hiding, monkeypatch):
    monkeypatch.setattr(backends, "choose", lambda *_: "sdpa")
    monkeypatch.setattr(backends.cpu, "forward_if_simple", lambda *_: None)
    check(fasterattn.attention, hiding, "nan")
    query, key, value = clean_and_spoiled(math.inf, rows=KEYS)[1]
    output = fasterattn.attention(query, key, value, causal=True)
    assert output[:, :, : SPOILED[0]].isfinite().all() and output[:, :, SPOILED[0] :].isnan().all()
