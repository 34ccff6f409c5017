"""What a step writes to a KV cache, on the CPU's route, on Triton's, and where no value is read."""

import math

import pytest
import torch
from drop_ins.cache_steps import Step, ints, rotary_tables
from support.inputs import dtype_name, offsets
from torch.autograd import forward_ad

import fasterattn
from fasterattn import backends
from fasterattn._core.quantised import stored_as, widened
from fasterattn._operators import cache_ranges
from fasterattn.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

CACHES = "k_cache", "v_cache"


@pytest.fixture
def step_on(target, monkeypatch):
    """`flash_attn_with_kvcache` for CPU tensors, which runs on the target."""

    def call(**given):
        placed = {name: target.place(x) for name, x in given.items()}
        with monkeypatch.context() as patch:
            patch.setattr(backends, "choose", lambda *_: target.backend)
            output = flash_attn_with_kvcache(**placed)
        for name in CACHES:
            given[name].copy_(placed[name])
        return output.cpu()

    return call


@pytest.mark.parametrize("form", [torch.uint8, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize("layout", ["paged", "indexed padded"])
def test_an_append_rounds_to_the_form_of_the_cache(step_on, layout, form):
    step = Step(layout, dtype=torch.float32, causal=True, **rotary_tables(3, torch.float32))
    step.given["v"][:, 0] *= torch.tensor([0, 1e-41, 1e20])[:, None, None]
    narrow = {name: stored_as(step.given[name], form) for name in CACHES}
    output = step.run(step_on, **narrow)

    step.run()
    for name, found in narrow.items():
        expected = stored_as(step.given[name], form)
        torch.testing.assert_close(
            *(widened(x, torch.float32) for x in (found, expected)), rtol=0, atol=0, equal_nan=True
        )
    described = {n: x for n, x in step.given.items() if n not in ("k", "v", *rotary_tables(1))}
    described |= {name: widened(x, torch.float32) for name, x in narrow.items()}
    described |= {
        "q": torch.stack(step.operands()[0]),
        "cache_seqlens": described["cache_seqlens"] + 2,
    }
    expected = flash_attn_with_kvcache(**described)
    scale = expected.abs().amax((1, 2, 3), keepdim=True)
    torch.testing.assert_close(output / scale, expected / scale)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_appended_row_that_is_not_finite_stands_for_nan(step_on, value):
    (q, k), cache = torch.randn(2, 1, 1, 2, 8), fasterattn.quantize(torch.zeros(1, 16, 2, 8))
    k[0, 0, 1, 5] = value
    output = step_on(q=q, k_cache=cache, v_cache=cache.clone(), k=k, v=q, cache_seqlens=3)
    assert output.isnan().all(3).tolist() == [[[False, True]]]
    assert fasterattn.dequantize(cache)[0, 3].isnan().sum(1).tolist() == [0, 8]


# The arguments, the new tokens, and the sequences that append to one slot.
CLASHES = {
    "row": ({"cache_batch_idx": ints(1, 0, 1), "cache_seqlens": 4}, 1, [0, 2]),
    "in part": ({"cache_batch_idx": ints(1, 1, 1), "cache_seqlens": ints(0, 4, 6)}, 3, [1, 2]),
    "page": (
        {"block_table": ints((0, 1), (2, 3), (1, 0)), "cache_seqlens": ints(15, 3, 1)},
        3,
        [0, 2],
    ),
    "itself": ({"block_table": ints((0, 1), (2, 2), (3, 4)), "cache_seqlens": 0}, 17, [1]),
    "side by side": ({"cache_batch_idx": ints(1, 1, 1), "cache_seqlens": ints(0, 3, 6)}, 3, []),
}


def clashing(name):
    places, new, sequences = CLASHES[name]
    q, k, v = torch.randn(3, 3, new, 2, 8)
    return {"q": q, "k": k, "v": v, **places} | dict(
        zip(CACHES, torch.randn(2, 5, 16, 2, 8), strict=True)
    ), sequences


@pytest.mark.parametrize("name", CLASHES)
def test_two_appends_to_one_slot_are_refused(target, step_on, name):
    given, sequences = clashing(name)
    before = given["k_cache"].clone()
    if target.backend == "cpu" and sequences:
        message = f"(block_table|cache_batch_idx) has sequences {sequences[0]} and {sequences[-1]}"
        with pytest.raises(ValueError, match=message):
            step_on(**given)
        assert torch.equal(given["k_cache"], before)
    else:
        assert step_on(**given).flatten(1).isnan().any(1).nonzero().flatten().tolist() == sequences
        if name == "row":
            assert torch.equal(given["k_cache"][1], before[1])


@pytest.mark.parametrize("name", CLASHES)
def test_they_give_nan_where_no_value_may_be_read(name, monkeypatch):
    monkeypatch.setattr(cache_ranges, "are_checked", lambda _: False)
    monkeypatch.setattr(backends, "choose", lambda *_: "reference")
    given, sequences = clashing(name)
    output = flash_attn_with_kvcache(**given)
    assert output.flatten(1).isnan().any(1).nonzero().flatten().tolist() == sequences


def _made_in_inference(cache):
    with torch.inference_mode():
        return cache.clone()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x: {"v_cache": _made_in_inference(x["v_cache"])}, ValueError, "inference_mode"),
        (lambda x: {"v_cache": x["v_cache"][:1].expand(4, -1, -1, -1)}, ValueError, "is expanded"),
        (lambda x: {"v_cache": x["k_cache"]}, ValueError, "k_cache is v_cache"),
        (lambda x: {"v_cache": x["v_cache"].byte()[..., :3]}, ValueError, "v_cache has uint8 rows"),
        (lambda x: {"k_cache": x["k_cache"].byte()}, ValueError, r"8 features \+ 4"),
        (lambda x: {"v": fasterattn.quantize(x["v"])}, TypeError, "v is torch.uint8"),
        (lambda x: {"sinks": torch.ones(3)}, ValueError, "sinks has shape"),
        (
            lambda x: {"sinks": forward_ad.make_dual(*torch.ones(2, 4))},
            NotImplementedError,
            "no deriv",
        ),
    ],
)
def test_a_refused_step_writes_nothing(change, error, message):
    step = Step("rows", dtype=torch.float32)
    before = step.caches()
    with forward_ad.dual_level(), pytest.raises(error, match=message):
        step.run(**change(step.given))
    torch.testing.assert_close(step.caches(), before, rtol=0, atol=0, equal_nan=True)


def test_new_values_may_lie_in_either_cache():
    q, caches = torch.randn(1, 1, 2, 8), torch.randn(2, 1, 16, 2, 8)
    expected = torch.cat([caches[:, :, :1], caches[:, :, :4].flip(0), caches[:, :, 5:]], 2)
    flash_attn_with_kvcache(q, *caches, caches[1, :, :4], caches[0, :, :4], cache_seqlens=1)
    assert torch.equal(caches, expected)


@pytest.mark.parametrize("pairs", [3, 4])
def test_autocast_does_not_apply(pairs):
    step = Step(dtype=torch.float16, causal=True, **rotary_tables(pairs, torch.float16))
    expected = step.run()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(step.run(), expected)


@pytest.mark.parametrize(("queries", "new"), [(1, 0), (1, 1), (4, 1), (1, 9)])
def test_pages_behind_the_window_may_be_freed(step_on, queries, new):
    step = Step("paged", queries, new, torch.float32, window_size=(23 - queries + new, 0))
    step.given["block_table"][2, :2] = -1  # the first key that is seen is the 47th
    torch.testing.assert_close(step.run(step_on), step.expected(torch.float32)[0])


def test_a_page_within_the_window_may_not():
    step = Step("paged", 1, 0, window_size=(22, 0))
    step.given["block_table"][2, :3] = -1
    with pytest.raises(ValueError, match=r"block_table\[2, 2\] is -1"):
        step.run()
    step.run(window_size=(21, 0))


def test_packed_queries_may_free_their_pages_too():
    q, (k, v), table = (
        torch.randn(21, 2, 8),
        torch.randn(2, 6, 16, 2, 8),
        torch.arange(6).view(2, 3),
    )
    arguments = q, k, v, offsets(20, 1), offsets(40, 40), 20, 40
    expected = flash_attn_varlen_func(*arguments, window_size=(4, 0), block_table=table)
    table[0, 0] = table[1, :2] = -1
    found = flash_attn_varlen_func(*arguments, window_size=(4, 0), block_table=table)
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("dynamic", "form"), [(False, torch.uint8), (True, torch.float32)], ids=str
)
@torch.no_grad()
def test_a_compiled_step_copies_no_part_of_its_pool(dynamic, form):
    def step(pool):
        return flash_attn_with_kvcache(q, pool[2, 0], pool[2, 1], k, v, cache_seqlens=lengths)

    (q, k, v), lengths = torch.randn(3, 2, 1, 3, 8), ints(5, 9)
    pool = stored_as(torch.randn(4, 2, 2, 2048, 3, 8), form)
    compiled, expected_pool = torch.compile(step, fullgraph=True, dynamic=dynamic), pool.clone()
    torch.testing.assert_close((compiled(pool), pool), (step(expected_pool), expected_pool))
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(pool)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < pool[0, 0].nbytes / 8
