"""A step of `flash_attn_with_kvcache` on Triton, where one kernel checks, rotates and appends."""

import pytest
import torch
from drop_ins.cache_steps import (
    BAD_VALUES,
    LAYOUTS,
    Step,
    assert_spoils_its_sequence_alone,
    rotary_tables,
)
from drop_ins.flash_definition import attend_each
from support.inputs import DTYPES, dtype_name, offsets, with_gaps
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from fasterattn import backends
from fasterattn.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

pytest.importorskip("triton")

from fasterattn.kernels.program import Program

# Operators that allocate or make a view, and so start nothing on a device.
IDLE = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "as_strided"}
IDLE |= {"slice", "transpose", "unsqueeze", "alias", "_fw_primal", "_unpack_dual"}


@pytest.fixture
def launched(monkeypatch):
    """The name of each kernel that runs during the test."""
    names, run = [], Program.run

    def spy(program, *arguments):
        names.extend(launch.kernel.fn.__name__ for launch in program.launches)
        run(program, *arguments)

    monkeypatch.setattr(Program, "run", spy)
    return names


@pytest.fixture
def on_target(target, triton_by_default, launched):
    """`flash_attn_with_kvcache` for CPU tensors, which runs on the target."""

    def call(**given):
        placed = {name: target.place(x) for name, x in given.items()}
        results = flash_attn_with_kvcache(**placed)
        assert "_prepare_step" in launched
        for name in ("k_cache", "v_cache"):
            given[name].copy_(placed[name])
        return torch.utils._pytree.tree_map(torch.Tensor.cpu, results)

    return call


def float_step(*arguments, **options):
    return Step(*arguments, dtype=torch.float32, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("queries", "new"), [(1, 1), (1, 0), (3, 18), (6, 2)])
def test_each_layout(on_target, layout, queries, new):
    float_step(layout, queries, new, causal=True).check(on_target)


@pytest.mark.parametrize("limit", [{}, {"causal": True}, {"window_size": (-1, 5)}], ids=str)
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(("layout", "pairs", "new"), [("paged", 4, 5), ("indexed padded", 3, 2)])
def test_rotary(on_target, limit, interleaved, layout, pairs, new):
    options = {"rotary_interleaved": interleaved} | limit | rotary_tables(pairs)
    float_step(layout, 3, new, **options).check(on_target)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=dtype_name)
def test_the_cache_gets_the_same_bits_as_on_the_cpu(target, monkeypatch, dtype):
    """With more heads than a program takes, unequal head sizes, and every stride its own."""
    q, k, v = (torch.randn(2, 3, *sizes).to(dtype) for sizes in ((18, 40), (9, 40), (9, 24)))
    tables = torch.randn(2, 32, 12).to(dtype)
    strided = with_gaps(q), with_gaps(k, 2), with_gaps(v, 1), *with_gaps(tables)
    lengths = torch.tensor([[15, 0], [29, 0]])[:, 0]

    def caches_after_a_step(place):
        caches = [
            place(torch.zeros(4, 9, 16, size, dtype=dtype).transpose(1, 2)) for size in (40, 24)
        ]
        query, *rest = place(strided)
        table = place(torch.tensor([[3, 1], [0, 2]]).t())
        flash_attn_with_kvcache(query, *caches, *rest, place(lengths), block_table=table)
        return [cache.cpu() for cache in caches]

    expected = caches_after_a_step(lambda x: x)
    monkeypatch.setattr(backends, "choose", lambda *_: "triton")
    torch.testing.assert_close(caches_after_a_step(target.place), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("length", "new"), [(None, 0), (29, 3), (30, 3), (2**70, 3)])
def test_one_length_for_all(on_target, length, new):
    q, (k, v), caches = (
        torch.randn(2, 1, 2, 8),
        torch.randn(2, 2, new, 2, 8),
        torch.randn(2, 2, 32, 2, 8),
    )
    before, appended = caches.clone(), {"k": k, "v": v} if new else {}
    output = on_target(q=q, k_cache=caches[0], v_cache=caches[1], cache_seqlens=length, **appended)
    if length is not None and length + new > 32:
        assert output.isnan().all() and torch.equal(caches, before)
    else:
        assert torch.equal(caches, torch.cat([before[:, :, :length], torch.stack([k, v])], 2))
        torch.testing.assert_close(output, torch.stack(next(attend_each(q, *caches))))


@pytest.mark.parametrize("name", [*BAD_VALUES, "rotary position"])
def test_a_bad_value_writes_nothing_and_spoils_its_sequence(on_target, name):
    assert_spoils_its_sequence_alone(name, slice(None), on_target, torch.float32)


def test_an_empty_batch(target, triton_by_default):
    q, caches = target.place((torch.randn(0, 1, 2, 8), torch.randn(2, 3, 16, 2, 8)))
    assert flash_attn_with_kvcache(q, *caches, q, q, cache_seqlens=3).shape == q.shape


@pytest.mark.parametrize("paged", [False, True], ids=["rows", "paged"])
@pytest.mark.parametrize("integers", [torch.int32, torch.int64, int], ids=dtype_name)
def test_a_step_takes_four_launches_and_no_operator(
    target, triton_by_default, launched, paged, integers
):
    torch.use_deterministic_algorithms(False)  # or torch would fill each allocation
    floats = {"dtype": torch.bfloat16, "device": target.device}
    q, (k, v) = torch.randn(1, 1, 4, 64, **floats), torch.randn(2, 1, 1, 1, 64, **floats)
    caches, tables = torch.randn(2, 1, 1024, 1, 64, **floats), torch.randn(2, 1024, 32, **floats)
    dtype = torch.int32 if integers is int else integers
    options = {"cache_seqlens": 700 if integers is int else q.new_tensor([700], dtype=dtype)}
    if paged:
        caches = caches.view(2, 64, 16, 1, 64)
        options["block_table"] = torch.arange(64, dtype=dtype, device=target.device)[None]
    operands = q, *caches, k, v, *tables
    with pytest.MonkeyPatch.context() as patch:
        if target.emulated:  # the emulation itself uses torch
            patch.setattr(Program, "run", lambda program, *_: launched.extend(program.launches))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            flash_attn_with_kvcache(*operands, **options, causal=True)
    operators = {event.name for event in profile.events() if "aten::" in event.name}
    assert operators and {name.removeprefix("aten::") for name in operators} <= IDLE
    assert len(launched) == 4


@pytest.mark.parametrize(
    "mode", [FlopCounterMode(display=False), BaseTorchFunctionMode()], ids=["dispatch", "function"]
)
@pytest.mark.parametrize("new", [0, 2])
def test_the_kernel_also_runs_under_a_mode(on_target, mode, new):
    """As under `torch.set_default_device`."""
    with mode:
        float_step("padded", 2, new, causal=True, **(rotary_tables(3) if new else {})).check(
            on_target
        )


def test_a_compiled_step_on_views_of_one_pool(target, triton_by_default):
    def step(pool):
        return flash_attn_with_kvcache(q, pool[0], pool[1], k, v, cache_seqlens=lengths)

    (q, k, v), lengths = target.place((torch.randn(3, 2, 1, 2, 8), torch.tensor([3, 5])))
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for slots in (37, 48):
        pool = torch.randn(2, 2, slots, 2, 8, device=target.device)
        expected_pool = pool.clone()
        torch.testing.assert_close((compiled(pool), pool), (step(expected_pool), expected_pool))


def test_vmap_over_rotated_queries(target, triton_by_default):
    step = float_step(causal=True, **rotary_tables(4))
    given = {name: target.place(x) for name, x in step.given.items()}

    def attend(q, k_cache, v_cache):
        return flash_attn_with_kvcache(**given | {"q": q, "k_cache": k_cache, "v_cache": v_cache})

    mapped = [torch.stack([given[name], -given[name]]) for name in ("q", "k_cache", "v_cache")]
    expected = [attend(*(x[n].clone() for x in mapped)) for n in range(2)]
    torch.testing.assert_close(torch.vmap(attend)(*mapped), torch.stack(expected))


def test_new_tokens_that_lie_in_the_cache_are_read_before_any_is_written(target, triton_by_default):
    q, caches = target.place((torch.randn(1, 1, 2, 8), torch.randn(2, 1, 16, 2, 8)))
    expected = torch.cat([caches[:, :, :1], caches[:, :, :4], caches[:, :, 5:]], 2)
    flash_attn_with_kvcache(q, *caches, *caches[:, :, :4], cache_seqlens=1)
    assert torch.equal(caches, expected)


def test_a_backward_pass_that_saved_the_cache_notices_an_append(target, triton_by_default):
    q, caches = target.place((torch.randn(1, 1, 2, 8), torch.randn(2, 1, 16, 2, 8)))
    loss = (q.clone().requires_grad_() * caches[1]).sum()
    flash_attn_with_kvcache(q, *caches, q, q, cache_seqlens=3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_packed_queries_on_pages(target, triton_by_default, launched):
    step, queries = float_step(new=0), [9, 2, 1]
    q, starts = torch.randn(12, 4, 8), (offsets(*queries), offsets(*map(len, step.keys)))
    *given, table = target.place((q, *step.caches(), *starts, step.given["block_table"].long()))
    output = flash_attn_varlen_func(*given, 9, 70, block_table=table)
    expected = torch.cat(next(attend_each(q.split(queries), step.keys, step.values)))
    torch.testing.assert_close(output.cpu(), expected)
    assert launched[0] == "_prepare_step"


@pytest.mark.parametrize("paged", [False, True], ids=["rows", "paged"])
def test_nan_in_a_later_token_stays_hidden(target, triton_by_default, paged):
    q, (k, v) = torch.randn(1, 5, 2, 16), torch.randn(2, 1, 32, 1, 16)
    expected = flash_attn_with_kvcache(*target.place((q, k, v)), cache_seqlens=20, causal=True)
    k[:, 19] = v[:, 19] = torch.nan
    options = {"cache_seqlens": 20, "causal": True}
    if paged:
        k, v = k.view(2, 16, 1, 16), v.view(2, 16, 1, 16)
        options["block_table"] = torch.arange(2, dtype=torch.int32, device=target.device)[None]
    found = flash_attn_with_kvcache(*target.place((q, k, v)), **options)
    torch.testing.assert_close(found[:, :4], expected[:, :4])
    assert found[:, 4].isnan().all()
