"""`attention_weights`."""

import pytest
import torch
from support.inputs import DTYPES, dtype_name, operands

import fasterattn
from fasterattn.testing._rule import deviation


def options_for(target, dtype=torch.float32):
    options = {
        "mask": torch.rand(4, 70, 130) < 0.8,
        "bias": torch.randint(-2, 3, (70, 130)).to(dtype),
        "window": (70, 0),
        "query_offset": -2,
        "alibi_slopes": torch.tensor([0, 0.125, 0.25, 0.5]),
        "sinks": torch.randn(4).to(dtype),
        "scale": 0.25,
    }
    return {name: target.place(option) for name, option in options.items()}


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=dtype_name)
def test_weights_and_their_gradients(target, top_k, dtype):
    query, key, _ = target.place(
        operands(70, 130, heads=4, key_heads=2, dtype=dtype, integers=True)
    )
    options = options_for(target, dtype) | {"top_k": top_k, "softcap": None if top_k else 3.0}
    seed = target.place(torch.randn(1, 4, 70, 130).to(dtype))

    def results(backend, dtype):
        given = options | {"query": query, "key": key}
        leaves = {n: given[n].to(dtype).requires_grad_() for n in ("query", "key", "bias", "sinks")}
        weights = fasterattn.attention_weights(**given | leaves, backend=backend)
        return weights, *torch.autograd.grad(weights, list(leaves.values()), seed.to(dtype))

    ours, plain = results(target.backend, dtype), results("reference", dtype)
    for n, exact in enumerate(results("reference", torch.float64)):
        assert deviation(str(n), ours[n], plain[n], exact, 3 if n else 2).passes


def test_weights_make_the_output(target, top_k):
    query, key, value = target.place(operands(70, 130, heads=4, integers=True))
    options = options_for(target) | {"top_k": top_k, "backend": target.backend}
    torch.testing.assert_close(
        fasterattn.attention_weights(query, key, **options) @ value,
        fasterattn.attention(query, key, value, **options),
    )


@pytest.mark.parametrize(
    "rows", [slice(60, 66), slice(None, None, 30), [69, 3, -1, 3], torch.tensor([5]), []], ids=str
)
def test_rows(target, top_k, rows):
    query, key, _ = target.place(operands(70, 130, heads=4, integers=True))
    options = options_for(target) | {"top_k": top_k}
    torch.testing.assert_close(
        fasterattn.attention_weights(query, key, rows=rows, **options, backend=target.backend),
        fasterattn.attention_weights(query, key, **options, backend="reference")[:, :, rows],
    )


def test_rows_of_a_matrix_too_large_to_hold(target):
    target.require(large=True)
    query = target.place(torch.randn(300_000, 2))
    mask = fasterattn.SparseMask.longformer(300_000, 4).to(target.device)
    weights = fasterattn.attention_weights(
        query, query, rows=[1000], mask=mask, causal=True, backend=target.backend
    )
    assert weights.shape == (1, 300_000)
    assert weights[0].nonzero().flatten().tolist() == [996, 997, 998, 999, 1000]
