import pytest
import torch
from drop_ins import unfused
from drop_ins.agreement import assert_agrees, called

import fasterattn
from fasterattn import masked_self_attention, self_attention, sparse_attention


def operands(leading=(2, 3), keys=30):
    shapes = (7, 16), (keys, 16), (keys, 5)
    return [torch.randn(*leading, *shape, requires_grad=True) for shape in shapes]


def random_mask(*shape):
    return (torch.rand(shape) < 0.7).index_fill(-1, torch.tensor([0, 1, 2]), True)


@pytest.mark.parametrize("leading", [(), (3,), (2, 3), (2, 1, 3)], ids=str)
def test_self_attention_scores_once(leading, kernel_calls):
    assert_agrees(self_attention, unfused.attention, *operands(leading))
    assert called(kernel_calls) == ["weights"]


def test_without_weights_it_is_fused(kernel_calls):
    assert_agrees(
        lambda *inputs: masked_self_attention(*inputs, need_weights=False),
        lambda *inputs: (unfused.attention(*inputs)[0], None),
        *operands(),
        random_mask(7, 30),
    )
    assert called(kernel_calls) == ["forward", "backward"]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(30,), (7, 30), (3, 7, 30), (2, 1, 1, 30)], ids=str)
def test_masks_of_any_dtype_broadcast_from_the_right(dtype, shape):
    mask = (random_mask(*shape) * 2.5).to(dtype)
    assert_agrees(masked_self_attention, unfused.attention, *operands(), mask)


def test_an_expanded_mask_stays_expanded(kernel_calls):
    masked_self_attention(*operands(), torch.ones(2, 1, 1, 30).expand(2, 3, 7, 30))
    assert kernel_calls[0][1].mask.untyped_storage().nbytes() == 2 * 30


def test_a_hidden_row_is_zeros():
    mask = torch.ones(7, 30).index_fill(0, torch.tensor([4]), 0)
    output, weights = masked_self_attention(*operands(), mask)
    assert not output[..., 4, :].any() and not weights[..., 4, :].any()


@pytest.mark.parametrize("factor, top_k", [(0.1, 3), (0.25, 7), (0.001, 1), (1, 30)])
@pytest.mark.parametrize("masked", [False, True])
def test_sparse_attention(factor, top_k, masked, kernel_calls):
    mask = random_mask(7, 30).int() if masked else None
    query, key, value = operands()
    assert_agrees(
        lambda v: sparse_attention(query.detach(), key.detach(), v, factor, mask=mask),
        lambda v: unfused.attention(query.to(v).detach(), key.to(v).detach(), v, mask, top_k)[0],
        value,
    )
    assert kernel_calls[0][1].top_k == top_k


def test_sparse_attention_gradients():
    assert_agrees(sparse_attention, lambda *x: unfused.attention(*x, top_k=3)[0], *operands())


def test_checks_on_values_do_not_break_compilation_or_vmap(kernel_calls):
    def both(query, key, value, mask):
        sparse = sparse_attention(query, key, value, mask=mask)
        return sparse + masked_self_attention(query, key, value, mask)[0]

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for keys in (30, 50):
        inputs = *operands(keys=keys), random_mask(2, 1, 7, keys).float()
        assert torch.equal(compiled(*inputs), both(*inputs))
        assert torch.equal(torch.vmap(both)(*inputs), both(*inputs))
    assert len(kernel_calls) == 16


@pytest.mark.parametrize("function", [masked_self_attention, sparse_attention])
def test_errors(function):
    query, key, value = operands((2, 4))
    with pytest.raises(ValueError, match=r"negative entries.*bias"):
        function(query, key, value, mask=torch.full((7, 30), -torch.inf).triu(1))
    with pytest.raises(ValueError, match=r"key has shape .* expected 4 heads"):
        function(query, key[:, :2], value[:, :2])
    with pytest.raises(ValueError, match=r"value has (shape|length)"):
        function(query, key, value[:, :, 1:])
    with pytest.raises(ValueError, match="leading dimensions"):
        function(query, key, torch.ones(3, 4, 30, 5))
    with pytest.raises(TypeError, match=r"value is torch.float64"):
        function(query, key, value.double())


@pytest.mark.parametrize("factor", [-0.1, 10, float("nan")])
def test_sparsity_factor_is_a_share(factor):
    with pytest.raises(ValueError, match="sparsity_factor"):
        sparse_attention(*operands(), factor)


def test_a_graph_refuses_an_additive_mask_too():
    x, compiled = (
        torch.randn(1, 2, 5, 8),
        torch.compile(fasterattn.masked_self_attention, backend="aot_eager", fullgraph=True),
    )
    visible = torch.ones(5, 5).tril()
    assert torch.equal(compiled(x, x, x, visible)[1] > 0, visible.bool().expand(1, 2, 5, 5))
    with pytest.raises(RuntimeError, match="negative entries"):
        compiled(x, x, x, visible.log())
