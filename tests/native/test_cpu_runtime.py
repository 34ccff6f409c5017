"""The CPU backend's promises about threads, bits, memory and the process around it."""

import contextlib
import ctypes
import platform
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.inputs import DTYPES, offsets, operands, with_gaps
from support.processes import output_of, run_python

from fasterattn import attention, attention_weights
from fasterattn._core.dropout import dropout_factors
from fasterattn._core.extension import extension, using_instruction_set
from fasterattn.testing import _verify

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or forks")


@contextlib.contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@pytest.mark.parametrize("name", extension.instruction_sets())
@pytest.mark.parametrize("top_k", [None, 40])
@pytest.mark.parametrize("queries", [1, 9, 600])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_output_bits_depend_on_neither_threads_nor_batch(name, top_k, queries, dtype):
    inputs = operands(queries, 1500, batch=3, heads=4, key_heads=2, dtype=dtype)
    mask = torch.arange(1500) < torch.tensor([1500, 700, 65])[:, None, None, None]
    options = {"causal": True, "query_offset": 1500 - queries, "top_k": top_k}
    with using_instruction_set(name):
        with threads(1):
            expected = attention(*inputs, mask=mask, **options)
        for count in (1, 2, 7):
            with threads(count):
                assert torch.equal(attention(*inputs, mask=mask, **options), expected)
                alone = attention(*(x[1:2] for x in inputs), mask=mask[1:2], **options)
                assert torch.equal(alone, expected[1:2])


@pytest.mark.parametrize("count", [2, 3, 16])
@pytest.mark.parametrize("top_k", [None, 30])
@pytest.mark.parametrize(
    ("batch", "heads", "bias_shape"),
    [
        (1, 1, None),
        (3, 2, (300, 300)),
        (5, 2, (2, 1, 300)),
        (1, 2, (300, 1)),
        (2, 2, (2, 1, 1, 300)),
    ],
    ids=str,
)
def test_gradients_shared_among_threads_are_right_and_repeat(
    count, top_k, batch, heads, bias_shape
):
    inputs = operands(300, batch=batch, heads=heads, key_heads=1)
    bias = None if bias_shape is None else torch.randn(bias_shape)
    options = {"bias": bias, "causal": True, "top_k": top_k}
    leaves = [x.requires_grad_() for x in (*inputs, bias) if x is not None]
    with threads(count):
        assert all(found.passes for found in _verify.compare(*inputs, backend="cpu", **options))
        first, *others = (
            torch.autograd.grad(attention(*inputs, **options).square().sum(), leaves)
            for _ in range(4)
        )
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


@pytest.mark.parametrize("name", extension.instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("top_k", [None, 9])
@pytest.mark.parametrize("queries", [1, 3, 70])
def test_operands_read_in_place_stay_whole_and_match_copied_ones(name, dtype, top_k, queries):
    def run(query, key, value, output_grad):
        inputs = [x.detach().requires_grad_() for x in (query, key, value)]
        with using_instruction_set(name):
            output = attention(*inputs, top_k=top_k)
            return output, *torch.autograd.grad(output, inputs, output_grad)

    compact = operands(queries, 1100, size=32, dtype=dtype)
    compact = *compact, torch.randn_like(compact[0])
    apart = [with_gaps(x, 2) for x in compact]
    torch.testing.assert_close(run(*compact), run(*apart), rtol=0, atol=0)
    torch.testing.assert_close(list(compact), apart, rtol=0, atol=0)


def test_one_long_packed_sequence_is_shared_among_threads():
    starts = offsets(5, 500, 70)
    with threads(5):
        found = _verify.compare(*operands(575), backend="cpu", cu_seqlens=(starts, starts))
    assert all(deviation.passes for deviation in found)


def test_dropout_follows_the_seed():
    inputs = operands()

    def draw(seed):
        torch.manual_seed(seed)
        with torch.no_grad():
            return [attention(*inputs, dropout_p=0.2) for _ in range(2)]

    assert torch.equal(draw(1)[1], draw(1)[1])
    assert not torch.equal(*draw(1))
    assert not torch.equal(draw(1)[0], draw(2)[0])


@pytest.mark.parametrize("dropout_p", [0.01, 0.5])
def test_dropout_draws_are_unbiased_and_uncorrelated(dropout_p):
    like = torch.empty(4, 4, 256, 256)
    kept = torch.stack(
        [dropout_factors(torch.tensor(seed), dropout_p, like) > 0 for seed in (0, 1)]
    )
    standard = (kept.double() - (1 - dropout_p)) / (dropout_p * (1 - dropout_p)) ** 0.5
    five_sigma = 5 * (2 / standard.numel()) ** 0.5
    assert standard.mean().abs() < five_sigma
    for axis in range(5):
        assert (standard * standard.roll(1, axis)).mean().abs() < five_sigma
    for axis in (3, 4):
        assert 0.9 < standard.sum(axis).var() / 256 < 1.1


def test_calls_from_several_python_threads():
    problems = [operands(200 + 10 * n) for n in range(8)]
    expected = [attention(*inputs, top_k=20) for inputs in problems]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda inputs: attention(*inputs, top_k=20), problems * 5))
    torch.testing.assert_close(found, expected * 5, rtol=0, atol=0)


@linux_only
def test_a_forked_child():
    assert "same" in output_of("""
        import os, signal, torch, fasterattn
        torch.set_num_threads(2)
        x = torch.randn(1, 4, 300, 16)
        mask = torch.rand(4, 300, 300) < 0.5
        expected = fasterattn.attention(x, x, x, mask=mask)
        if os.fork() == 0:
            signal.alarm(60)
            torch.set_num_threads(1)
            os._exit(not torch.equal(fasterattn.attention(x, x, x, mask=mask), expected))
        print("same" if os.wait()[1] == 0 else "failed")
    """)


@pytest.mark.parametrize("flushing", [False, True])
def test_the_callers_subnormal_mode_is_kept(flushing):
    inputs = operands(200)
    expected = attention(*inputs, scale=8.0)
    with threads(2):
        torch.set_flush_denormal(flushing)
        try:
            assert torch.equal(attention(*inputs, scale=8.0), expected)
            assert (sys.float_info.min / 2 == 0) == flushing
        finally:
            torch.set_flush_denormal(False)
        assert (torch.full((2**20,), 1e-38) / 4).all()  # on torch's other thread too


@linux_only
def test_the_callers_exception_flags_are_kept():
    libm, inputs = ctypes.CDLL("libm.so.6"), operands(200)
    # Every exception but "inexact", which nearly any arithmetic raises.
    flags = 0x0F if platform.machine() == "aarch64" else 0x1D
    torch.use_deterministic_algorithms(False)  # filling fresh tensors with NaN raises one
    libm.feclearexcept(flags)
    attention(*inputs, scale=8.0, causal=True, top_k=9)
    assert libm.fetestexcept(flags) == 0


@linux_only
@pytest.mark.slow
def test_no_buffer_of_queries_by_keys():
    """At this size one float32 matrix of scores would be 4,096 MB, and one of bits 128 MB."""
    megabytes = output_of("""
        import torch, fasterattn
        from fasterattn._bench.harness.memory import peak_bytes
        inputs = [torch.randn(1, 1, 32768, 64, requires_grad=True) for _ in "qkv"]
        for top_k in (None, 3276):
            def step():
                output = fasterattn.attention(*inputs, dropout_p=0.1, top_k=top_k)
                torch.autograd.grad(output.sum(), inputs)
            print(peak_bytes(step) // 2**20)
    """, OMP_NUM_THREADS="2")  # fmt: skip
    assert [32 <= int(used) < 100 for used in megabytes.split()] == [True, True], megabytes


@linux_only
def test_memory_does_not_grow_over_ten_thousand_calls():
    growth = output_of("""
        import torch, fasterattn
        from fasterattn._bench.harness.memory import resident_bytes
        x = torch.randn(1, 2, 70, 8, requires_grad=True)
        mask = torch.rand(70, 70) < 0.5
        def calls(count):
            for n in range(count):
                output = fasterattn.attention(x, x, x, mask=mask, top_k=9 if n % 2 else None)
                torch.autograd.grad(output.sum(), x)
            return resident_bytes()
        before = calls(1000)
        print(calls(10_000) - before)
    """, OMP_NUM_THREADS="1")  # fmt: skip
    assert int(growth) < 10_000 * 32  # less than the smallest allocation for each call


def test_results_too_large_for_memory():
    huge = torch.zeros(1, 1, 1, 1).expand(1, 1, 2**24, 1)
    with pytest.raises(RuntimeError, match="allocate"):
        attention_weights(huge, huge)
    with pytest.raises(RuntimeError, match="allocate"):
        attention(huge, huge[:, :, :1], huge[:, :, :1].expand(1, 1, 1, 2**24))


@linux_only
def test_running_out_of_scratch_inside_a_parallel_region():
    assert output_of("""
        import resource, torch, fasterattn
        torch.set_num_threads(2)
        query = torch.zeros(1, 2, 64, 1)
        key = torch.zeros(1, 1, 1, 1).expand(1, 2, 2**30, 1)
        resource.setrlimit(resource.RLIMIT_AS, (2**34, 2**34))
        try:
            fasterattn.attention(query, key, key, top_k=3)
        except MemoryError:
            print(fasterattn.attention(query, query, query + 1).mean().item())
    """) == "1.0"  # fmt: skip


def test_the_environment_forces_an_instruction_set():
    code = "from fasterattn._core.extension import extension; print(extension.instruction_set())"
    assert output_of(code, FASTERATTN_ISA="portable") == "portable"
    error = run_python("import fasterattn", FASTERATTN_ISA="mmx").stderr
    assert "FASTERATTN_ISA is 'mmx', expected one that this machine runs" in error


@pytest.mark.parametrize("stand_in", ["None", "types.ModuleType('stale')"])
def test_a_missing_or_stale_extension_says_how_to_mend_it(stand_in):
    code = f"import sys, types; sys.modules['fasterattn._C'] = {stand_in}; import fasterattn"
    assert "pip install --force-reinstall" in run_python(code).stderr.splitlines()[-1]


QUERY_LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced": lambda x: torch.cat([x, x], 3)[..., : x.shape[3]],
    "expanded": lambda x: x[:1, :1].expand_as(x),
    "overlapping": lambda x: x.as_strided(x.shape, (1, 1, 1, 1)),
}


@pytest.mark.parametrize("layout", QUERY_LAYOUTS)
@pytest.mark.parametrize("scale", [None, -0.5, 2])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_call_with_no_options_equals_the_general_route(layout, scale, dtype):
    query, key, value = operands(5, 9, batch=2, heads=4, key_heads=2, dtype=dtype)
    inputs = QUERY_LAYOUTS[layout](query), key, value
    general, _ = attention(*inputs, scale=scale, return_lse=True)
    simple = attention(*inputs, scale=scale)
    torch.testing.assert_close(simple, general, rtol=0, atol=0, check_stride=True)
