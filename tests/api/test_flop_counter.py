"""torch's FLOP counter sees the operators."""

import pytest
import torch
from support.inputs import offsets, operands, some_indices
from support.processes import output_of
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count

import fasterattn
from fasterattn import attention


def flops(function, *arguments, **options):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **options)
    return counter.get_total_flops()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_as_many_as_plain_pytorch_spends(mode):
    query, key, value = operands(5, 7, batch=3, heads=4, key_heads=2, size=8, value_size=6)
    for function, inputs in (
        (attention, (query, key, value)),
        (fasterattn.attention_weights, (query, key)),
        (fasterattn.top_k_indices, (query, key, 2)),
    ):
        with mode():
            assert flops(function, *inputs) == flops(function, *inputs, backend="reference") > 0


def test_backward_counts_as_in_torchs_fused_kernels():
    inputs = [x.requires_grad_() for x in operands(5, 7, batch=3, size=8, value_size=6)]
    output = attention(*inputs)
    expected = sdpa_backward_flop_count(*(x.shape for x in (output, *inputs)))
    assert flops(output.sum().backward) == expected


def test_only_the_keys_that_are_read_count():
    inputs, per_pair = operands(10, heads=1, size=4), 2 * 4
    assert flops(attention, *inputs, top_k=3) == per_pair * 10 * (10 + 3)
    listed = some_indices(10, 2, blocks=5)
    assert flops(attention, *inputs, indices=listed, index_block_size=2) == per_pair * 10 * (4 + 4)
    packed = [x[0].transpose(0, 1) for x in inputs] + [offsets(3, 7)] * 2
    assert flops(fasterattn.varlen_attention, *packed) == per_pair * 2 * (3 * 3 + 7 * 7)


def test_a_tangent_counts():
    inputs = operands(5)
    assert flops(torch.func.jvp, attention, inputs, inputs) == 4 * flops(attention, *inputs)


@pytest.mark.parametrize("order", ["fasterattn, {}", "{}, fasterattn"])
def test_either_may_be_imported_first(order):
    printed = output_of(f"""
        import torch, {order.format("torch.utils.flop_counter")}
        with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
            fasterattn.attention(*torch.ones(3, 5, 2))
        print(counter.get_total_flops())
    """)
    assert printed == "200"
