"""Selection is exact, keeps ties, and ends on any input."""

import pytest
import torch
from support.inputs import DTYPES, dtype_name, offsets, operands

import fasterattn
from fasterattn._functional.normalise import describe
from fasterattn.backends import reference
from fasterattn.testing import _ties


@pytest.mark.parametrize("top_k", [1, 2, 17, 64, 129, 130, 131, 2**70])
@pytest.mark.parametrize("causal", [False, True])
def test_ties_are_all_kept(target, top_k, causal):
    inputs = operands(130, heads=1, integers=True)
    target.check(*inputs, top_k=top_k, causal=causal, scale=0.25, exact_scores=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("queries", [1, 9])
def test_selection_is_exact_in_each_dtype(target, dtype, queries):
    inputs = operands(queries, 200, dtype=dtype, integers=True)
    target.check(*inputs, top_k=20, scale=0.125, exact_scores=True)


SCORES = {
    "equal": torch.zeros,
    "rising": lambda n: torch.linspace(-3, 3, n),
    "falling": lambda n: torch.linspace(3, -3, n),
    "two-values": lambda n: (torch.rand(n) < 0.05).float(),
    "clustered": lambda n: torch.randint(3, (n,)) + torch.randn(n) * 1e-6,
    "adjacent-floats": lambda n: 1 + torch.randperm(n) * 2.0**-23,
    "outlier-above": lambda n: torch.randn(n).index_fill(0, torch.tensor(3), 5.0) * 1e-6,
    "outlier-below": lambda n: torch.randn(n).index_fill(0, torch.tensor(3), -1e30),
    "heavy-tail": lambda n: -torch.empty(n).cauchy_().abs().clamp(max=50),
    "periodic": lambda n: torch.randn(n) + 8 * (torch.arange(n) // 16 % 3 == 0),
    "signed-zeros": lambda n: torch.randn(n).clamp(max=1).floor().clamp(max=0) * 0 - 0.0,
    "tiny": lambda n: torch.randn(n) * 1e-30,
}


@pytest.mark.parametrize("kind", SCORES)
def test_the_kept_set_for_any_distribution(target, kind):
    keys = 200 if target.emulated else 3000
    bias = target.place(torch.stack([SCORES[kind](keys) for _ in range(6)]))
    query, key = bias.new_zeros(6, 1), bias.new_zeros(keys, 1)
    for top_k in (1, 30, keys // 3, keys - 1):
        weights = fasterattn.attention_weights(
            query, key, bias=bias, top_k=top_k, backend=target.backend
        )
        kept = bias >= bias.topk(top_k).values[:, -1:]
        assert torch.equal(weights > 0, kept & (bias > -1e29))


@pytest.mark.parametrize("outlier", [1e4, 1e30, 3e38])
def test_the_threshold_beside_one_huge_score(target, outlier):
    # Every weight but one underflows, so the test is that it ends, with that one.
    bias = torch.randn(200).index_fill(0, torch.tensor(77), outlier)
    query, key, value = target.place(operands(5, 200))
    value = value.half().float()  # which a product in TF32 parts leaves exact
    output = fasterattn.attention(
        query, key, value, bias=target.place(bias), top_k=20, backend=target.backend
    )
    assert torch.equal(output, value[:, :, 77:78].expand_as(output))


@pytest.mark.parametrize("queries", [1, 9])
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_identical_keys_tie_in_every_tile_and_tail(target, queries, dtype):
    target.require(dtype=dtype)
    query, key, value = target.place(operands(queries, 147, heads=1, size=37, dtype=dtype))
    key = key[:, :, :1].expand_as(key).contiguous()
    options = {"softcap": 3.0, "bias": key.new_full((147,), 0.1), "backend": target.backend}
    assert (fasterattn.attention_weights(query, key, top_k=1, **options) > 0).all()
    output = fasterattn.attention(query, key, value, top_k=1, **options)
    torch.testing.assert_close(output, fasterattn.attention(query, key, value, **options))


def test_future_keys_are_hidden_before_the_selection(target):
    query, key, value = operands(130, heads=1, integers=True)
    bias = torch.arange(130.0)
    target.check(query, key, value, bias=bias, causal=True, top_k=3, scale=0.25, exact_scores=True)


def test_k_above_the_visible_keys_is_dense(target):
    inputs, options = target.place(operands(130, heads=1)), {"backend": target.backend}
    torch.testing.assert_close(
        fasterattn.attention(*inputs, window=(9, 0), top_k=10, **options),
        fasterattn.attention(*inputs, window=(9, 0), **options),
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("queries", [3, 40])
def test_backward_keeps_the_keys_that_forward_kept(target, dtype, queries):
    """Near-ties everywhere: a score recomputed with other rounding would change the kept set."""
    target.require(dtype=dtype)
    query, key, _ = operands(queries, 100, heads=1, size=48, dtype=torch.float64)
    key = key[:, :, :1] * (1 + torch.randn_like(key) * 2 * torch.finfo(dtype).eps)
    query, key, value = target.place((query.to(dtype), key.to(dtype), torch.eye(100, dtype=dtype)))
    weights = fasterattn.attention(
        query, key, value.requires_grad_(), top_k=9, softcap=7.0, backend=target.backend
    )[0, 0]
    weights.backward(torch.eye(queries, 100).to(weights))
    assert torch.equal(value.grad[:, :queries].T > 0, weights > 0)


def nearly_tied(queries, keys):
    """Scores so close that any other order of summing would keep other keys."""
    query, key, value = operands(queries, keys, heads=1, size=64)
    return query, key[:, :, :1] + 1e-6 * key, value


@pytest.mark.parametrize("name", ["window", "causal", "indices"])
def test_forward_mode_keeps_the_keys_that_forward_kept(target, name):
    target.require(large=True)
    query, key, value = target.place(nearly_tied(600, 600))
    options = {
        "window": {"window": (100, 0)},
        "causal": {"causal": True},
        "indices": {"indices": torch.arange(600, device=target.device).expand(600, -1)},
    }[name]
    if name == "indices" and target.backend == "triton":
        pytest.skip("its weights rank by the tiles' scores")

    def attend(value):
        return fasterattn.attention(query, key, value, top_k=16, backend=target.backend, **options)

    torch.testing.assert_close(*torch.func.jvp(attend, (value,), (value,)))


@pytest.mark.parametrize(("length", "top_k", "others"), [(300, 50, 33_000), (100, 128, 100)])
def test_a_packed_sequence_has_the_same_bits_beside_others(target, length, top_k, others):
    if target.backend != "cpu":
        pytest.skip("only the CPU promises this")
    packed = [x[0].transpose(0, 1) for x in operands(length + others, heads=1)]

    def first(*lengths):
        starts, tokens = offsets(*lengths), (x[: sum(lengths)] for x in packed)
        return fasterattn.varlen_attention(*tokens, starts, starts, top_k=top_k, window=(90, 0))

    assert torch.equal(first(length, others)[:length], first(length))


@pytest.mark.parametrize("size", [16, 64, 256])
def test_the_allowance_for_near_ties_covers_the_rounding_of_scores(target, size):
    """With one key, a row's lse is its score. Neighbouring rows stand for two contested keys."""
    target.require(large=True)
    query, key, value = operands(2000, 1, heads=1, size=size)
    inputs = target.place((query, key, value))
    scores = fasterattn.attention(*inputs, return_lse=True, backend=target.backend)[1].cpu()
    problem = describe(query.double(), key.double(), value.double())
    exact = reference.scores(problem)[..., 0]
    allowed = _ties.score_rounding(problem, exact, torch.float32)
    assert ((scores - exact).diff().abs() <= allowed.unfold(2, 2, 1).amax(-1)).all()
