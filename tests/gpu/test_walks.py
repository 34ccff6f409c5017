"""Which tiles a program visits, in which loop, and in which order programs take their blocks."""

import pytest
import torch
from support.inputs import dtype_name, offsets, operands

import fasterattn
from fasterattn import SparseMask

pytest.importorskip("triton")

from fasterattn.kernels import aligned_bias, tuning
from fasterattn.kernels.arguments import all_lanes

LENGTH = 205  # four tiles of a mask, the last one cut short


@pytest.fixture
def small_tiles(monkeypatch):
    """Short inputs then have an interior, and a mask's tile takes two steps."""
    monkeypatch.setattr(tuning, "entry", lambda *_: tuning.Entry(32, 32, 4, 2))


def every_kind_of_tile():
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool)
    for row, column in ((0, 1), (1, 1), (2, 0), (2, 2), (3, 3)):
        tile = mask[64 * row : 64 * row + 64, 64 * column : 64 * column + 64]
        tile.copy_(torch.rand(tile.shape) < (0.5 if row else 0))
    return mask


WALKS = {
    "causal": lambda: {"causal": True, "query_offset": -40},
    "window": lambda: {"window": (70, 45)},
    "mask": lambda: {"mask": every_kind_of_tile()},
    "mask-in-a-window": lambda: {"mask": every_kind_of_tile(), "window": (140, 70)},
    "sparse": lambda: {"mask": SparseMask.from_dense(every_kind_of_tile()), "causal": True},
    "packed": lambda: {"cu_seqlens": (offsets(70, 130), offsets(101, 99)), "causal": True},
}


@pytest.mark.parametrize("name", WALKS)
def test_interior_and_edge_cover_each_visible_tile_once(target, small_tiles, name):
    target.check(*operands(LENGTH, heads=1, dtype=torch.float16), **WALKS[name]())


@pytest.mark.parametrize("heads", [3, 7])
def test_causal_blocks_are_ordered_across_heads(target, small_tiles, heads):
    """Three heads make a run, so seven leave one that is cut."""
    target.check(*operands(70, heads=heads), causal=True)


@pytest.mark.parametrize("mask_heads", [1, 2])
def test_padding_keeps_the_tiles_of_plain_attention(target, launches, mask_heads):
    """Unless it differs within a group. A padded key may score far above the row's maximum."""
    query, key, value = operands(40, 150, heads=2, key_heads=1, dtype=torch.float16)
    mask = torch.arange(150) < torch.tensor([50, 20])[:mask_heads, None, None]
    key[:, :, 50:] *= 100
    target.check(query, key, value, mask=mask)
    rows = {plan.table_row(name) for name, _, plan in launches if name == "key_grad"}
    assert rows == {"key_grad" if mask_heads == 1 else "masked_key_grad"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=dtype_name)
@pytest.mark.parametrize("options", [{}, {"causal": True, "dropout_p": 0.5}], ids=["all", "causal"])
def test_one_row_of_huge_scores_among_ordinary_ones(target, small_tiles, dtype, options):
    """Its shift would be off by whole powers of two, so the backward kernels must start again."""
    query, key, value = operands(70, heads=2, key_heads=1, dtype=dtype)
    sizes = torch.full((2, 70, 1), 2.0**-10, dtype=dtype)
    sizes[1, 50] = 2**13
    target.check(query * sizes, key * 2**10, value, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize(("size", "value_size"), [(72, 96), (80, 16), (33, 160)])
def test_a_head_of_two_parts(target, launches, dtype, size, value_size):
    inputs = operands(20, 70, heads=1, size=size, value_size=value_size, dtype=dtype)
    target.check(*inputs, dropout_p=0.1)
    call = launches[0][2].call
    lanes = [all_lanes(view) for view in (call.query, call.value)]
    assert lanes == [size + -size % 16, value_size]


@pytest.mark.parametrize(("most_bytes", "width"), [(2**20, 80), (100, 70)])
def test_an_odd_bias_is_padded_unless_it_is_large(target, launches, monkeypatch, most_bytes, width):
    monkeypatch.setattr(aligned_bias, "MOST_BYTES", most_bytes)
    target.check(*operands(20, 70), bias=torch.randn(20, 70, 2).permute(2, 0, 1))
    assert {plan.call.bias.width for _, _, plan in launches} == {width}


@pytest.mark.parametrize(
    "options",
    [{"causal": True, "query_offset": 530}, {"mask": torch.arange(550) > 100, "top_k": 130}],
    ids=["causal", "top-k"],
)
def test_a_short_chunk_splits_the_keys_and_folds_the_group(target, launches, options):
    target.check(*operands(20, 550, heads=2, key_heads=1, size=40), gradients=False, **options)
    assert {grid for name, grid, _ in launches if name == "_attend"} == {(1, 2)}


def test_a_sparse_mask_is_sorted_once(target, monkeypatch):
    mask = target.place(SparseMask.longformer(70, 9, [0]))
    inputs = [x.requires_grad_() for x in target.place(operands(heads=1))]

    def gradients():
        output = fasterattn.attention(*inputs, mask=mask, backend="triton")
        return torch.autograd.grad(output.sum(), inputs)

    with monkeypatch.context() as patches:
        patches.setattr(torch.Tensor, "sort", None)
        expected = gradients()
    del mask._lines  # as in a pickle of 0.1.0
    torch.testing.assert_close(gradients(), expected, rtol=0, atol=0)
