"""Full sizes, repeatable bits and CUDA graphs, for a GPU. With none, most of it runs smaller."""

import pytest
import torch
from support.caches import cached_operands
from support.inputs import dtype_name, offsets, operands, some_indices

import fasterattn
from fasterattn import SparseMask, backends
from fasterattn.flash_attn import flash_attn_with_kvcache

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

OPTIONS = {
    "plain": lambda n: {},
    "causal": lambda n: {"causal": True},
    "padding": lambda n: {"mask": torch.arange(n) < n // 3},
    "documents": lambda n: {"mask": SparseMask.documents([n // 5, n - n // 5]).to_dense()},
    "longformer": lambda n: {"mask": SparseMask.longformer(n, n // 9, [0])},
    "bias": lambda n: {"bias": torch.randn(n, n), "dropout_p": 0.1},
    "top-k": lambda n: {"top_k": n // 10, "causal": True},
    "small-k": lambda n: {"top_k": n // 33 + 1, "causal": True},
    "indices": lambda n: {"indices": some_indices(n, n // 20, blocks=n), "causal": True},
}


def problem(target, name, **sizes):
    target.require(large=True)
    length, heads = (300, 2) if target.emulated else (2100, 8)
    inputs = operands(length, heads=heads, key_heads=max(heads // 4, 1), **sizes)
    options = {key: target.place(option) for key, option in OPTIONS[name](length).items()}
    return target.place(inputs), options


def step(inputs, options):
    """The output and every gradient."""
    leaves = [x.requires_grad_() for x in (*inputs, options.get("bias")) if x is not None]
    output = fasterattn.attention(*inputs, **options, backend="triton")
    return output.detach(), *torch.autograd.grad(output, leaves, inputs[0].detach())


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.bfloat16, 64), (torch.bfloat16, 128), (torch.float16, 256), (torch.float32, 64)],
    ids=lambda value: dtype_name(value),
)
@pytest.mark.parametrize("name", OPTIONS)
def test_results(target, name, dtype, size):
    inputs, options = problem(target, name, dtype=dtype, size=size)
    target.check(*inputs, **options)


@pytest.mark.parametrize("name", OPTIONS)
def test_every_bit_repeats(target, name):
    inputs, options = problem(target, name, dtype=torch.bfloat16, size=128)
    runs = []
    for _ in range(2 if target.emulated else 50):
        torch.manual_seed(1)
        # The keys' and values' gradients of listed keys are added atomically.
        runs.append(step(inputs, options)[: 2 if name == "indices" else None])
        torch.testing.assert_close(runs[-1], runs[0], rtol=0, atol=0)


@pytest.mark.parametrize("top_k", [None, 64])
def test_decoding_a_long_cache(target, top_k):
    target.require(large=True)
    inputs = operands(1, 40_000, heads=8, key_heads=2, size=128, dtype=torch.bfloat16)
    target.check(*inputs, top_k=top_k)


@pytest.mark.parametrize("top_k", [None, 64])
def test_a_packed_batch(target, top_k):
    target.require(large=True)
    starts = offsets(700, 0, 1, 129, 1500)
    inputs = operands(2400, heads=4, size=64, dtype=torch.bfloat16)
    target.check(*inputs, cu_seqlens=(starts, starts), causal=True, top_k=top_k)


@pytest.mark.parametrize(
    ("page_size", "queries", "top_k"),
    [(16, 1, None), (48, 1, 64), (4100, 1, None), (16, 600, None), (16, 300, 64), (48, 300, 200),
     (48, [1, 300, 0, 40], None)],
    ids=str,
)  # fmt: skip
def test_a_kv_cache(target, page_size, queries, top_k):
    target.require(large=True)
    sizes = {"heads": 8, "size": 128, "page_size": page_size, "dtype": torch.bfloat16}
    *inputs, cache = cached_operands([4000, 700, 0, 33], queries, firsts=[37, 0, 0, 5], **sizes)
    target.check(*inputs, cache=cache, causal=True, top_k=top_k, gradients=False)


def captured(call):
    """A function that replays `call` as a CUDA graph. Capture fails on any synchronisation."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()  # compiles
    with torch.cuda.graph(graph, stream=stream):
        results = call()

    def replay():
        graph.replay()
        return results

    return replay


@needs_gpu
@pytest.mark.parametrize("name", ["causal", "documents", "longformer", "top-k", "small-k"])
def test_a_cuda_graph_replays_on_new_values(target, name):
    inputs, options = problem(target, name, dtype=torch.bfloat16, size=128)
    replay = captured(lambda: step(inputs, options))
    for tensor in inputs:
        tensor.detach().normal_()
    if name == "documents":
        options["mask"].logical_not_()
    torch.testing.assert_close(replay(), step(inputs, options), rtol=0, atol=0)


@pytest.mark.parametrize("top_k", [None, 8])
def test_one_graph_decodes_at_any_lengths_and_pages(target, launches, monkeypatch, top_k):
    """With no GPU, the one plan that every step runs stands in for the graph."""
    entries = 3 if target.emulated else 300
    q, k, v = torch.randn(3, 2, 1, 1, 32, device=target.device)
    caches = torch.randn(2, 2 * entries, 16, 1, 32, device=target.device)
    table = torch.arange(2 * entries, dtype=torch.int32, device=target.device).view(2, -1)
    lengths = table.new_zeros(2)
    cos, sin = torch.rand(2, 16 * entries, 8, device=target.device)
    given = q, *caches, k, v, cos, sin, lengths

    def decode(*tensors, block_table=table):
        return flash_attn_with_kvcache(*tensors, block_table=block_table, top_k=top_k)

    def on_triton():
        with monkeypatch.context() as patch:
            if target.emulated:
                patch.setattr(backends, "choose", lambda *_: "triton")
            return decode(*given)

    replay = on_triton if target.emulated else captured(on_triton)
    for step_lengths in ([0, 15], [16 * entries - 1, 16]):
        lengths.copy_(torch.tensor(step_lengths))
        table.copy_(torch.randperm(2 * entries).view(2, -1))
        copies = [x.to("cpu", copy=True) for x in given]
        expected = decode(*copies, block_table=table.cpu())
        torch.testing.assert_close(replay().cpu(), expected)
        torch.testing.assert_close([*caches.cpu()], copies[1:3])
    table[0, 0] = 2 * entries
    bad, good = replay().cpu()
    assert bad.isnan().all()
    torch.testing.assert_close(good, expected[1])
    assert [name for name, _, _ in launches].count("_attend") == 1
