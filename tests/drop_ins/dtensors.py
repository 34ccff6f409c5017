"""Checks of DTensor arguments, which `on_each_rank` runs on every rank of a gloo group."""

import pytest
import torch
import torch.distributed as dist
from support.inputs import offsets, operands, some_indices
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.testing import assert_close

import fasterattn
from fasterattn import attention

BATCH, HEADS, ROWS, FEATURES = (Shard(axis) for axis in range(4))


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def assert_same(function, tensors, placements, result_placements, mesh=None):
    """Results and gradients. A placement of None leaves that tensor plain."""
    mesh = mesh or line()

    def place(x, placement):
        if placement is None:
            return x.clone()
        if placement == Partial():
            return DTensor.from_local(x / mesh.size(), mesh, [placement])
        return distribute_tensor(x, mesh, placement if type(placement) is list else [placement])

    def whole(tensors):
        return [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]

    def run(inputs):
        learned = [x.requires_grad_() for x in inputs if x.is_floating_point()]
        results = function(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        loss = sum(x.sin().sum() for x in whole(results))
        return results, whole([*results, *torch.autograd.grad(loss, learned)])

    results, found = run([place(*pair) for pair in zip(tensors, placements, strict=True)])
    assert_close(found, run([x.clone() for x in tensors])[1])
    assert all(list(result.placements) == result_placements for result in results)


def inputs(heads=6, key_heads=6, batch=2):
    return operands(5, batch=batch, heads=heads, key_heads=key_heads, size=4, dtype=torch.float64)


def with_every_option():
    slopes = torch.rand(2, 12)

    def function(query, key, value, mask, bias, sinks):
        options = {"mask": mask, "bias": bias, "sinks": sinks, "alibi_slopes": slopes, "top_k": 3}
        weights = fasterattn.attention_weights(query, key, **options)
        return *attention(query, key, value, **options, causal=True, return_lse=True), weights

    options = torch.rand(2, 1, 5, 5) < 0.8, torch.randn(12, 5, 5).double(), torch.randn(12).double()
    tensors = [*inputs(12, 6), *options]
    assert_same(function, tensors, [BATCH] * 4 + [Replicate(), None], [BATCH])
    assert_same(function, tensors, [HEADS] * 3 + [None, Shard(0), Replicate()], [HEADS])


def with_masks_for_each_head():
    sparse = fasterattn.SparseMask.from_dense(torch.rand(12, 5, 5) < 0.6)
    for options in ({"mask": sparse}, {"indices": some_indices(6, 5, 2, blocks=5)}):
        for backend in (None, "reference"):

            def function(*operands, options=options, backend=backend):
                return attention(*operands, **options, backend=backend)

            assert_same(function, inputs(12, 6), [HEADS] * 3, [HEADS])


def with_awkward_heads():
    assert_same(attention, inputs(5, 5), [HEADS] * 3, [HEADS])
    assert_same(attention, inputs(2, 1), [HEADS, Replicate(), None], [HEADS])
    assert_same(attention, inputs(10, 5), [HEADS] * 3, [Replicate()])  # groups would be split


def with_other_placements():
    assert_same(attention, inputs(), [ROWS] * 3, [Replicate()])
    assert_same(attention, inputs(), [FEATURES, Partial(), HEADS], [Replicate()])
    assert_same(attention, inputs(), [BATCH, HEADS, ROWS], [BATCH])
    assert_same(attention, inputs(), [None, HEADS, HEADS], [Replicate()])
    grid = init_device_mesh("cpu", (1, dist.get_world_size()))
    assert_same(attention, inputs(), [[BATCH, HEADS]] * 3, [BATCH, HEADS], grid)
    query, key, value = inputs()
    with pytest.raises(ValueError, match="must share a mesh"):
        attention(distribute_tensor(query, line()), distribute_tensor(key, grid), value)


def through_other_entry_points():
    def activated(*operands):
        fasterattn.activate()
        try:
            return torch.nn.functional.scaled_dot_product_attention(*operands, enable_gqa=True)
        finally:
            fasterattn.deactivate()

    def packed(*operands):
        return fasterattn.varlen_attention(*operands, offsets(2, 3), offsets(4, 1))

    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    assert_same(compiled, inputs(), [HEADS] * 3, [HEADS])
    assert_same(activated, inputs(12, 6), [HEADS] * 3, [HEADS])
    assert_same(packed, [x[0].transpose(0, 1) for x in inputs()], [HEADS] * 3, [HEADS])
    for rank_changed in ([x[0] for x in inputs()], [x[:, None] for x in inputs()]):
        assert_same(fasterattn.scaled_dot_product_attention, rank_changed, [BATCH] * 3, [BATCH])


def with_dropout():
    alike = torch.ones(dist.get_world_size(), 1, 20, 4)
    x = distribute_tensor(alike, line(), [BATCH])
    first, *others = attention(x, x, x, dropout_p=0.5).full_tensor()
    assert not any(torch.equal(first, other) for other in others)
    torch.manual_seed(dist.get_rank())
    x = distribute_tensor(alike, line(), [Replicate()])
    output = attention(x, x, x, dropout_p=0.5).to_local()
    assert torch.equal(output, distribute_tensor(output.clone(), line()).to_local())


CHECKS = {
    f"dtensors-{check.__name__}": check
    for check in (
        with_every_option,
        with_masks_for_each_head,
        with_awkward_heads,
        with_other_placements,
        through_other_entry_points,
        with_dropout,
    )
}
