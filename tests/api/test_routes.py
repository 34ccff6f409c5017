"""The short cut gives the bits of a checked call, and leaves it all that is unusual."""

import pytest
import torch
from support.inputs import operands

import fasterattn
from fasterattn._operators.short_cut import attention as simple_attention

TAKEN = {
    "plain": dict,
    "mask": lambda: {"mask": torch.rand(2, 1, 1, 9) < 0.7},
    "mask-of-rank-2": lambda: {"mask": torch.rand(9, 5).T < 0.7},
    "bias-of-rank-3": lambda: {"bias": torch.randn(4, 5, 9)},
    "bias-of-rank-0": lambda: {"bias": torch.tensor(3.0, dtype=torch.float64)},
    "causal": lambda: {"causal": True, "query_offset": 4, "scale": 0.3},
    "all": lambda: {
        "mask": torch.rand(9) < 0.7, "bias": torch.randn(5, 1), "causal": True, "query_offset": 0
    },
}  # fmt: skip
DECLINED = {
    "learned-bias": lambda: {"bias": torch.randn(5, 9, requires_grad=True)},
    "negated-bias": lambda: {"bias": torch.randn(5, 9, dtype=torch.complex64).conj().imag},
    "bool-bias": lambda: {"bias": torch.ones(5, 9, dtype=torch.bool)},
    "float-mask": lambda: {"mask": torch.ones(5, 9)},
    "meta-bias": lambda: {"bias": torch.empty(5, 9, device="meta")},
    "float8-bias": lambda: {"bias": torch.zeros(5, 9, dtype=torch.float8_e5m2)},
    "wider-mask": lambda: {"mask": torch.ones(3, 1, 5, 9, dtype=torch.bool)},
    "mask-of-rank-5": lambda: {"mask": torch.ones(1, 1, 1, 5, 9, dtype=torch.bool)},
    "empty-mask": lambda: {"mask": torch.ones(0, 9, dtype=torch.bool)},
    "sparse-layout": lambda: {"bias": torch.randn(5, 9).to_sparse()},
    "unaligned": lambda: {"causal": True},
    "huge-offset": lambda: {"causal": True, "query_offset": 2**70},
    "truthy-causal": lambda: {"causal": 1, "query_offset": 0},
}


def short_cut(inputs, mask=None, bias=None, causal=False, query_offset=None, scale=None):
    return simple_attention(*inputs, mask, bias, causal, query_offset, scale, "highest")


def learned_operands():
    return [x.requires_grad_() for x in operands(5, 9, batch=2, heads=4, key_heads=2)]


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", TAKEN)
def test_results_and_gradients(name, create_graph):
    inputs, options = learned_operands(), TAKEN[name]()
    assert short_cut(inputs, **options) is not None

    def with_gradients(output):
        return output, *torch.autograd.grad(
            output.square().sum(), inputs, create_graph=create_graph
        )

    checked = with_gradients(fasterattn.attention(*inputs, **options, return_lse=True)[0])
    fast = with_gradients(fasterattn.attention(*inputs, **options))
    torch.testing.assert_close(fast, checked, rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(fasterattn.attention(*inputs, **options), checked[0])


@pytest.mark.parametrize("name", DECLINED)
def test_it_declines(name):
    assert short_cut(learned_operands(), **DECLINED[name]()) is None


def test_hooks_may_give_saved_tensors_back_in_another_layout():
    inputs = learned_operands()
    expected = torch.autograd.grad(fasterattn.attention(*inputs).sum(), inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.mT.contiguous(), lambda x: x.mT):
        output = fasterattn.attention(*inputs)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), inputs), expected)


@pytest.mark.parametrize("learned", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("options", [{}, {"top_k": 2}], ids=["simple", "checked"])
def test_a_profile_shows_the_call(options, learned):
    inputs = [x.requires_grad_(learned) for x in operands(5)]
    with torch.profiler.profile() as profile:
        fasterattn.attention(*inputs, **options)
    expected = "fasterattn::attention" if learned else "fasterattn::attention_inference"
    assert expected in {event.name for event in profile.events()}


def test_every_other_way_of_training_takes_one_function():
    inputs = learned_operands()
    outputs = [
        fasterattn.attention(*inputs, top_k=2),
        fasterattn.attention(*inputs, window=(3, 3), query_offset=0),
        fasterattn.attention(*inputs, sinks=torch.zeros(4, requires_grad=True), return_lse=True)[0],
    ]
    with torch.device("cpu"):  # a function mode, so through the operator
        outputs.append(fasterattn.attention(*inputs))
    assert {output.grad_fn.name() for output in outputs} == {"FasterAttentionBackward"}
