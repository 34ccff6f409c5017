"""A number in a tensor or a NumPy value means what the plain number does."""

import numpy as np
import pytest
import torch
from support.inputs import offsets, operands

import fasterattn
from fasterattn import SparseMask

HOLDERS = {
    "0-d tensor": torch.tensor,
    "one element": lambda number: torch.tensor([[number]]),
    "NumPy scalar": lambda number: np.array(number)[()],
    "NumPy array": lambda number: np.array([number]),
}


def results(hold):
    torch.manual_seed(0)
    inputs, starts = operands(9), offsets(4, 5)
    tokens, listed = inputs[0][0].transpose(0, 1), torch.ones(9, 1, dtype=torch.int32)
    yield fasterattn.attention(
        *inputs, window=(hold(4), hold(2)), query_offset=hold(1), top_k=hold(3), scale=hold(0.5),
        softcap=hold(2), dropout_p=hold(0.25), causal=hold(True),
    )  # fmt: skip
    yield fasterattn.attention(*inputs, indices=listed, index_block_size=hold(2))
    yield fasterattn.scaled_dot_product_attention(*inputs, None, hold(0.0), hold(False), hold(0.5))
    yield fasterattn.varlen_attention(
        tokens, tokens, tokens, starts, starts, max_seqlen_q=hold(5), max_seqlen_k=hold(5)
    )
    yield fasterattn.sparse_attention(*inputs, hold(0.5))
    yield SparseMask.longformer(hold(9), hold(2), [hold(1)]).to_dense()
    yield SparseMask.bigbird(*map(hold, (40, 4, 3, 1, 2, 7))).to_dense()
    yield SparseMask.documents([hold(2), hold(3)]).to_dense()


@pytest.mark.parametrize("holder", HOLDERS)
def test_every_numeric_argument(holder):
    for held, plain in zip([*results(HOLDERS[holder])], results(lambda x: x), strict=True):
        assert torch.equal(held, plain)


@pytest.mark.parametrize("hold", [torch.tensor, np.array])
def test_both_sides_of_a_window_in_one_holder(hold):
    inputs = operands(9)
    held, plain = (fasterattn.attention(*inputs, window=pair) for pair in (hold([4, 2]), (4, 2)))
    assert torch.equal(held, plain)
    for bad in (3, [1, 2, 3], [[1], [2]], [1.5, 2.0]):
        with pytest.raises(TypeError, match="window.* must be"):
            fasterattn.attention(*inputs, window=hold(bad))


@pytest.mark.parametrize("name", ["scale", "softcap", "dropout_p"])
def test_a_derivative_is_never_lost(name):
    inputs, number, one = operands(3), torch.tensor(0.5), torch.tensor(1.0)

    def loss(held):
        return fasterattn.attention(*inputs, **{name: held}).sum()

    def within_another(held):
        return torch.func.grad(lambda factor: factor * loss(held * 1))(one)

    for attempt in (
        lambda: loss(number.clone().requires_grad_()),
        lambda: torch.func.grad(loss)(number),
        lambda: torch.func.grad(within_another)(number),
        lambda: torch.func.jvp(loss, (number,), (one,)),
    ):
        with pytest.raises(TypeError, match=f"{name} .* requires a gradient.*detach it"):
            attempt()


def test_a_parameter_serves_where_no_gradient_is_recorded():
    inputs = operands(3)
    with torch.no_grad():
        output = fasterattn.attention(*inputs, scale=torch.nn.Parameter(torch.tensor(0.5)))
    torch.testing.assert_close(output, fasterattn.attention(*inputs, scale=0.5))


def test_one_graph_reads_its_ints_at_each_call():
    tokens, starts = torch.randn(9, 2, 8), offsets(4, 5)

    def attend(left, top_k):
        return fasterattn.varlen_attention(
            tokens, tokens, tokens, starts, starts, max_seqlen_q=starts.diff().max(),
            window=(left, None), top_k=top_k, scale=1 / np.sqrt(7),
        )  # fmt: skip

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for left, top_k in ((1, 2), (2**62, 3)):
        assert torch.equal(compiled(torch.tensor(left), np.int64(top_k)), attend(left, top_k))
    with pytest.raises(RuntimeError, match="top_k must be at least 1"):
        compiled(torch.tensor(1), np.int64(0))


def test_a_compiled_call_reads_its_floats_at_each_call():
    inputs = operands(3)

    def attend(scale):
        return fasterattn.attention(*inputs, scale=scale)

    compiled = torch.compile(attend, backend="aot_eager")
    for scale in (0.5, 0.25):
        assert torch.equal(compiled(torch.tensor(scale)), attend(scale))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["query_offset", "top_k", "scale"])
def test_a_trace_refuses_a_number_that_has_changed_with_the_lengths(name):
    def attend(query, key):
        options = {"query_offset": 0, name: key.shape[2] - query.shape[2]}
        return fasterattn.attention(query, key, key, causal=True, **options)

    traced, longer = torch.jit.trace(attend, operands(3, 5)[:2]), operands(7, 9)[:2]
    assert torch.equal(traced(*longer), attend(*longer))
    with pytest.raises(RuntimeError, match=f"{name} is 6, but torch.jit.trace fixed it at 2"):
        traced(*operands(3, 9)[:2])
