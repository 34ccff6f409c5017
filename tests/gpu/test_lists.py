"""Attention to listed keys on Triton: shared reads, split lists, bad entries and atomics."""

import contextlib

import pytest
import torch
from support.inputs import operands, some_indices

import fasterattn
from fasterattn import SparseMask, backends
from fasterattn.testing import _verify

pytest.importorskip("triton")

from fasterattn.kernels import attention, tuning

# Some tests go below the backend, which is what keeps the interpreter's numpy quiet about inf.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def real_tiles(monkeypatch):
    """As wide as a GPU's, so that a list takes several steps."""
    monkeypatch.setattr(tuning, "_INTERPRETER", tuning._INTERPRETER._replace(listed_keys_factor=1))


@pytest.mark.parametrize(
    ("heads", "key_heads", "listed_heads", "fold"),
    [(4, 2, 4, 1), (4, 2, 2, 2), (6, 2, 1, 4), (20, 1, 1, 16)],
)
def test_heads_that_share_a_list_share_a_tile(
    target, real_tiles, launches, heads, key_heads, listed_heads, fold
):
    inputs = operands(3, 40, heads=heads, key_heads=key_heads)
    target.check(*inputs, indices=some_indices(listed_heads, 3, 9, blocks=40))
    assert {name for name, _, _ in launches} == {"_attend", "listed_grad"}
    assert {plan.tiling("forward").fold for _, _, plan in launches} == {fold}


@pytest.mark.parametrize("top_k", [None, 4])
def test_a_sparse_mask_of_full_mixed_and_empty_tiles(target, top_k):
    dense = torch.rand(2, 70, 330) < 0.5
    dense[0, :64, 64:192], dense[0, :, 256:], dense[1, :, :128] = True, False, False
    dense[1, 64:] = False
    indices = some_indices(70, 12, blocks=330)
    options = {"mask": SparseMask.from_dense(dense), "indices": indices, "top_k": top_k}
    target.check(*operands(70, 330, key_heads=1), gradients=False, **options)


def test_decoding_splits_a_long_list(target, real_tiles, launches):
    indices = some_indices(1, 9, blocks=11)
    inputs = operands(1, 700, heads=4, key_heads=1)
    target.check(*inputs, gradients=False, indices=indices, index_block_size=64)
    assert [grid for name, grid, _ in launches if name == "_attend"] == [(1, 2)]


@pytest.mark.parametrize("block_size", [1, 4])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_stray_entries_list_nothing(target, dtype, block_size):
    """Below the check that CPU tensors get, as on a GPU. The interpreter checks each address."""
    most = torch.iinfo(dtype).max
    stray = [20 // block_size, -2, most, -most - 1, 2**30, 2**30 + 1]
    stray += [2**32 + 1, 1 - 2**32] if dtype is torch.int64 else []
    given = dict(zip(("query", "key", "value"), operands(2, 20, heads=1), strict=True))
    given |= {"bias": torch.randn(2, 20), "mask": torch.rand(2, 20) < 0.9}

    def results(others):
        indices = torch.tensor([[0, 3, *others], [*others, 4, 2]], dtype=dtype)
        placed = {name: target.place(x) for name, x in (given | {"indices": indices}).items()}
        problem = _verify._describe(placed | {"index_block_size": block_size})
        output, saved = attention.forward(problem, for_backward=True)
        gradients = attention.backward(problem, saved, output, None, True)
        return output, *gradients, attention.top_k_indices(problem._replace(top_k=3))

    torch.testing.assert_close(results(stray), results([-1] * len(stray)))


def test_a_repeated_entry_stays_within_the_result(target):
    query, key, _ = target.place(operands(2, 20, heads=1))
    indices = target.place(torch.full((2, 9), 7))
    problem = _verify._describe({"query": query, "key": key, "value": key, "indices": indices})
    assert attention.top_k_indices(problem._replace(top_k=2)).flatten().tolist() == [7] * 4


def test_lists_too_wide_to_count():
    query = torch.empty(1, 1, 2**20, 16, device="meta")
    indices = torch.empty(2**20, 300, dtype=torch.int32, device="meta")
    options = {"indices": indices, "index_block_size": 2**20}
    problem = _verify._describe({"query": query, "key": query, "value": query, **options})
    with pytest.raises(ValueError, match="takes indices that list up to 268435456 keys"):
        attention.forward(problem)


@pytest.mark.parametrize(
    ("is_asked", "warn_only", "alert"),
    [
        (False, False, contextlib.nullcontext),
        (True, True, lambda: pytest.warns(UserWarning, match="is not deterministic")),
        (True, False, lambda: pytest.raises(RuntimeError, match="is not deterministic")),
    ],
)
def test_atomic_gradients_obey_torchs_switch(target, monkeypatch, is_asked, warn_only, alert):
    monkeypatch.setattr(backends.kernels("triton"), "_RUNS_IN_ORDER", False)
    query, key, value, indices = target.place((*operands(1, 4, heads=1), torch.tensor([[2]])))
    value.requires_grad_()
    output = fasterattn.attention(query, key, value, indices=indices, backend="triton")
    torch.use_deterministic_algorithms(is_asked, warn_only=warn_only)
    with alert():
        output.sum().backward()
        assert value.grad[0, 0, :, 0].tolist() == [0, 0, 1, 0]
