"""The fast route gives the bits of the checked one, and leaves it all that is unusual."""

import pytest
import torch
from support.inputs import operands

import fasterattn
from fasterattn.backends import cpu

DEFAULTS = {name: fasterattn.attention.__kwdefaults__[name] for name in cpu.SIMPLE_OPTIONS}
TAKEN = {
    "plain": lambda: {},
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
    "wider-mask": lambda: {"mask": torch.ones(3, 1, 5, 9, dtype=torch.bool)},
    "mask-of-rank-5": lambda: {"mask": torch.ones(1, 1, 1, 5, 9, dtype=torch.bool)},
    "empty-mask": lambda: {"mask": torch.ones(0, 9, dtype=torch.bool)},
    "sparse-layout": lambda: {"bias": torch.randn(5, 9).to_sparse()},
    "unaligned": lambda: {"causal": True},
    "huge-offset": lambda: {"causal": True, "query_offset": 2**70},
    "truthy-causal": lambda: {"causal": 1, "query_offset": 0},
}


def learned_operands():
    return [x.requires_grad_() for x in operands(5, 9, batch=2, heads=4, key_heads=2)]


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", TAKEN)
def test_results_and_gradients(name, create_graph):
    inputs, options = learned_operands(), TAKEN[name]()
    assert cpu.forward_if_simple(*inputs, DEFAULTS | options) is not None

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
    assert cpu.forward_if_simple(*learned_operands(), DEFAULTS | DECLINED[name]()) is None


def test_hooks_may_give_saved_tensors_back_in_another_layout():
    inputs = learned_operands()
    expected = torch.autograd.grad(fasterattn.attention(*inputs).sum(), inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.mT.contiguous(), lambda x: x.mT):
        output = fasterattn.attention(*inputs)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), inputs), expected)
