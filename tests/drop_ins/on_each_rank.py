"""The checks that every process of a gloo group runs: RANK RANKS STORE_FILE.

It prints a JSON object that gives, for each check, None or how it failed.
"""

import copy
import datetime
import functools
import json
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from drop_ins import dtensors
from drop_ins.agreement import assert_agrees, watching_kernels
from torch.autograd import forward_ad

import fasterattn
from fasterattn.distributed import sequence_parallel_attention
from fasterattn.testing._rule import deviation

HEADS = 6  # splits among 2 and among 3


def matches_one_process(
    lengths=(40, 71, 9), key_lengths=None, key_heads=HEADS, batch=(2,), group=None, **options
):
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    lengths, key_lengths = lengths[:ranks], (key_lengths or lengths)[:ranks]
    shapes = (HEADS, sum(lengths), 16), *[(key_heads, sum(key_lengths), e) for e in (16, 5)]
    whole = [torch.randn(*batch, *shape) for shape in shapes]
    if "top_k" in options:  # small integers score exactly, so every dtype selects the same keys
        whole[:2] = (x.mul(2).round() for x in whole[:2])
    output_grad = torch.randn(*batch, HEADS, sum(lengths), 5)

    def mine(tensors):
        splits = lengths, key_lengths, key_lengths, lengths
        return [x.split(split, -2)[rank] for x, split in zip(tensors, splits, strict=True)]

    def run(function, *tensors):
        inputs = [x.detach().requires_grad_() for x in tensors[:3]]
        output = function(*inputs, **options)
        return *torch.autograd.grad(output, inputs, tensors[3]), output

    reference = functools.partial(fasterattn.attention, backend="reference")
    parallel = functools.partial(sequence_parallel_attention, group=group)
    results = zip(
        ("query gradient", "key gradient", "value gradient", "output"),
        run(parallel, *mine([*whole, output_grad])),
        mine(run(reference, *whole, output_grad)),
        mine(run(reference, *(x.double() for x in (*whole, output_grad)))),
        (3, 3, 3, 2),
        strict=True,
    )
    found = [deviation(*result) for result in results]
    assert all(each.passes for each in found), found


def has_every_derivative():
    lengths = (4, 7, 2)[: dist.get_world_size()]
    whole = torch.randn(1, HEADS, sum(lengths), 4, dtype=torch.float64)

    def derivatives(function, x):
        def attend(x):
            return function(x, x.cos(), x, causal=True, top_k=3).sin()

        leaf = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(attend(leaf).sum(), leaf, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.square().sum(), leaf)
        gradient = torch.func.grad(lambda x: attend(x).sum())
        return curvature, *(torch.func.jvp(f, (x,), (x.exp(),))[1] for f in (attend, gradient))

    def mine(x):
        return x.split(lengths, -2)[dist.get_rank()].clone()

    expected = derivatives(functools.partial(fasterattn.attention, backend="reference"), whole)
    found = derivatives(sequence_parallel_attention, mine(whole))
    torch.testing.assert_close(found, [mine(x) for x in expected])
    with forward_ad.dual_level(), pytest.raises(ValueError, match="whether key has a tangent"):
        key = forward_ad.make_dual(whole, whole) if dist.get_rank() else whole
        sequence_parallel_attention(whole, key, whole)


def in_a_subgroup():
    members = [dist.get_world_size() - 2, dist.get_world_size() - 1]
    group = dist.new_group(members)
    if dist.get_rank() in members:
        matches_one_process(group=group, causal=True)
    else:
        with pytest.raises(ValueError, match="group does not include this process"):
            sequence_parallel_attention(*torch.ones(3, 1, HEADS, 4, 8), group=group)
        matches_one_process(group=dist.new_group([0], use_local_synchronization=True))


def heads_drop_different_weights():
    """The ranks are seeded alike, and each head has the same inputs."""
    query, key, value = torch.randn(3, 1, 1, 20, 8).expand(-1, -1, HEADS, -1, -1)
    output = sequence_parallel_attention(query, key, value, dropout_p=0.5)
    assert len(output[0].unique(dim=0)) == HEADS
    draws = [torch.empty(()) for _ in range(dist.get_world_size())]
    dist.all_gather(draws, torch.rand(()))
    assert len(set(map(float, draws))) == 1, "the ranks' generators are out of step"


def every_rank_gets_the_same_error():
    last = dist.get_world_size() - 1
    x = torch.ones(1, HEADS, 4, 8)

    def call(everywhere=(), on_last=()):
        arguments = {"query": x, "key": x, "value": x} | dict(everywhere)
        sequence_parallel_attention(**arguments | dict(on_last if dist.get_rank() == last else ()))

    def operands(tensor):
        return dict.fromkeys(("query", "key", "value"), tensor)

    for error, message, everywhere, on_last in [
        (ValueError, "5 heads, which cannot be split", operands(x[:, :5]), {}),
        (ValueError, f"is 6 on rank 0 and 3 on rank {last}", {}, operands(x[:, :3])),
        (ValueError, "query's shape without its length", {}, operands(x[..., :4])),
        (ValueError, "the dtype must be the same", {}, operands(x.double())),
        (ValueError, "causal and window", {}, {"causal": True}),
        (ValueError, "as many queries as keys", {"causal": True}, {"query": x[:, :, :3]}),
        (ValueError, "key needs a gradient", {}, {"key": x.clone().requires_grad_()}),
        (ValueError, f"on rank {last}: value has length 3", {}, {"value": x[:, :, :3]}),
        (ValueError, "on rank 0: query has shape", operands(x[0, 0]), {}),
        (TypeError, f"on rank {last}: top_k must be an int", {}, {"top_k": "é" * 5000}),
    ]:
        with pytest.raises(error, match=message):
            call(everywhere, on_last)
    call()


def converted_model_trains_under_ddp():
    whole = torch.nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)
    model = torch.nn.parallel.DistributedDataParallel(fasterattn.convert(copy.deepcopy(whole)))
    batches = torch.randn(2, 2, dist.get_world_size(), 7, 16)  # steps, (input, target), samples

    def trained(layer, batches):
        optimiser = torch.optim.SGD(layer.parameters(), 0.5)
        for x, target in batches:
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(layer(x), target).backward()
            optimiser.step()
        return torch.nn.utils.parameters_to_vector(layer.parameters()).detach()

    assert_agrees(
        lambda x: trained(model, x[:, :, dist.get_rank(), None]),
        lambda x: trained(copy.deepcopy(whole).to(x.dtype), x),
        batches,
    )


def _matching(**options):
    return functools.partial(matches_one_process, **options)


CHECKS = {
    "dense": _matching(lengths=(32, 32, 32), scale=0.5, softcap=2.0),
    "causal": _matching(causal=True),
    "window": _matching(window=(50, 3)),
    "top-k": _matching(causal=True, top_k=7),
    "two-key-heads": _matching(key_heads=2, causal=True),
    "three-key-heads": _matching(key_heads=3),
    "one-key-head-rank-3": _matching(key_heads=1, batch=()),
    "rank-5": _matching(batch=(2, 3)),
    "empty-slice": _matching(lengths=(0, 17, 4), causal=True),
    "cross-attention": _matching(key_lengths=(5, 1, 30)),
    "derivatives": has_every_derivative,
    "dropout": heads_drop_different_weights,
    "errors": every_rank_gets_the_same_error,
    "ddp": converted_model_trains_under_ddp,
    "subgroup": in_a_subgroup,
    **dtensors.CHECKS,
}


def main(rank, ranks, store_file):
    dist.init_process_group(
        "gloo", f"file://{store_file}", datetime.timedelta(seconds=60), int(ranks), int(rank)
    )
    failures = dict.fromkeys(CHECKS)
    for name, check in CHECKS.items():
        torch.manual_seed(0)
        try:
            with watching_kernels() as kernel_ran:
                check()
            assert kernel_ran(), "our kernel did not run"
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    dist.barrier()
    dist.destroy_process_group()
    print(json.dumps(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
