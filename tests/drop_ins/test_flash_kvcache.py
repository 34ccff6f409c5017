"""FlashAttention's KV caches, against what it documents."""

import pytest
import torch
from drop_ins.cache_steps import (
    BAD_VALUES,
    LAYOUTS,
    LENGTHS,
    Step,
    assert_spoils_its_sequence_alone,
    ints,
    rotary_tables,
    with_entry,
)
from drop_ins.flash_definition import attend_each
from support.inputs import DTYPES, dtype_name, offsets
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from fasterattn import backends
from fasterattn._operators import cache_ranges
from fasterattn.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from fasterattn.testing._rule import deviation


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("queries", "new"), [(1, 1), (1, 0), (5, 5), (3, 18), (6, 2)])
def test_each_layout(layout, queries, new, kernel_calls):
    step = Step(layout, queries, new, causal=True)
    step.check()
    [(_, problem)] = kernel_calls
    assert problem.key.data_ptr() == step.given["k_cache"].data_ptr()
    assert problem.value.data_ptr() == step.given["v_cache"].data_ptr()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window_size": (9, -1)},
        {"window_size": (20, 1), "softcap": 1.5, "softmax_scale": 0.7},
        {"alibi_slopes": torch.tensor([0.5, 0.25, 0.125, 0.0625])},
        {"alibi_slopes": torch.arange(12.0).view(3, 4) / 16, "causal": True},
        {"top_k": 4, "causal": True, "num_splits": 3},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("layout", ["indexed padded", "paged"])
def test_options(options, layout):
    Step(layout, 4, 4, **options).check()


@pytest.mark.parametrize("limit", [{}, {"causal": True}, {"window_size": (-1, 5)}], ids=str)
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(("layout", "pairs", "new"), [("paged", 4, 3), ("indexed padded", 3, 2)])
def test_rotary(limit, interleaved, layout, pairs, new):
    Step(layout, 3, new, rotary_interleaved=interleaved, **limit, **rotary_tables(pairs)).check()


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=dtype_name)
def test_each_dtype(dtype):
    step = Step(dtype=dtype, causal=True, **rotary_tables(4, dtype))
    output, lse = step.run(return_softmax_lse=True)
    assert (output.dtype, lse.dtype) == (dtype, torch.float32)
    assert deviation("output", output, step.expected(dtype)[0], step.expected()[0]).passes
    step.assert_caches_are_right()


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(("length", "new"), [(None, 0), (20, 0), (29, 3), (0, 1)])
def test_one_length_for_all_or_the_whole_cache(paged, length, new):
    q, (k, v), cache = (
        torch.randn(2, 1, 2, 8),
        torch.randn(2, 2, new, 2, 8),
        torch.randn(2, 2, 32, 2, 8),
    )
    keys, values = (torch.cat([x[:, :length], y], 1) for x, y in zip(cache, (k, v), strict=True))
    table = {"block_table": torch.arange(4).view(2, 2)} if paged else {}
    operands = [*(cache.view(2, 4, 16, 2, 8) if paged else cache), *([k, v] if new else [])]
    output = flash_attn_with_kvcache(q, *operands, cache_seqlens=length, **table)
    torch.testing.assert_close(output, torch.stack(next(attend_each(q, keys, values))))


def test_int64_serves_as_well():
    step = Step("paged padded")
    step.given |= {name: x.long() for name, x in step.given.items() if x.dtype is torch.int32}
    step.check()


def test_autocast_leaves_the_cache_where_it_is():
    step = Step(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        output = step.run()
    assert torch.equal(output, step.run())


def test_an_empty_batch():
    step = Step()
    rows = {name: x[:0] for name, x in step.given.items() if not name.endswith("_cache")}
    assert step.run(**rows).shape == (0, 2, 4, 8)


def varlen_arguments(queries):
    step = Step(new=0)
    q, (k, v) = torch.randn(sum(queries), 4, 8).double(), step.caches()
    starts = {"cu_seqlens_q": offsets(*queries), "cu_seqlens_k": offsets(*LENGTHS)}
    bounds = {"max_seqlen_q": max(queries), "max_seqlen_k": max(LENGTHS)}
    return step, {
        "q": q,
        "k": k,
        "v": v,
        "block_table": step.given["block_table"],
    } | starts | bounds


@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "top_k": 5}, {"alibi_slopes": torch.arange(12.0).view(3, 4)}]
)
def test_varlen_with_a_block_table(options, kernel_calls):
    queries = [9, 2, 1]
    step, given = varlen_arguments(queries)
    output, lse, _ = flash_attn_varlen_func(**given, **options, return_attn_probs=True)
    outputs, lses = attend_each(given["q"].split(queries), step.keys, step.values, **options)
    torch.testing.assert_close((output, lse), (torch.cat(outputs), torch.cat(lses, 1)))
    assert output.is_contiguous() and kernel_calls[0][1].key.data_ptr() == given["k"].data_ptr()
    assert torch.equal(flash_attn_varlen_func(**given, **options), output)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dropout_p": 0.1}, "dropout_p must be 0 with a block_table"),
        ({"cu_seqlens_q": offsets(9, 2, 2)}, "cu_seqlens_q ends at 13"),
        ({"cu_seqlens_k": offsets(31, -1, 70)}, "cu_seqlens_k gives sequence 1 -1 keys"),
        ({"cu_seqlens_k": offsets(31, 0, 81)}, "a row of block_table has room for 80"),
        ({"cu_seqlens_k": offsets(33, 0, 70)}, r"block_table\[0, 2\] is 1073741824"),
        ({"max_seqlen_k": 69}, "max_seqlen_k is 69"),
        ({"max_seqlen_q": 8}, "max_seqlen_q is 8"),
        ({"block_table": ints(0, 1)[:, None]}, r"block_table has shape \[2, 1\]"),
    ],
)
def test_varlen_refuses(changes, message):
    with pytest.raises(ValueError, match=message):
        flash_attn_varlen_func(**varlen_arguments([9, 2, 1])[1] | changes)


def assert_refused(step, error, message, function=flash_attn_with_kvcache, **changes):
    before = step.caches()
    with pytest.raises(error, match=message):
        step.run(function, **changes)
    torch.testing.assert_close(step.caches(), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_raises_before_anything_is_written(name):
    layout, argument, place, value, message = BAD_VALUES[name]
    step = Step(layout)
    changes = {argument: with_entry(step.given[argument], place, value)}
    assert_refused(step, ValueError, f"{argument}.*{message}", **changes)


def test_a_bad_page_that_is_only_read_raises_too():
    step = Step()
    table = with_entry(step.given["block_table"], (2, 0), 99)
    assert_refused(step, ValueError, r"block_table\[2, 0\] is 99", block_table=table)


SHORT_TABLES = {name: x[:71] for name, x in rotary_tables(4).items()}
NEW = torch.zeros(3, 2, 2, 8, dtype=torch.float64)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"v": None}, TypeError, "v must be a tensor"),
        ({"k": None}, TypeError, "k must be a tensor"),
        ({"k": NEW.float()}, TypeError, "k is torch.float32"),
        ({"v": NEW[:, :1]}, ValueError, r"v has shape \[3, 1, 2, 8\], expected \[3, 2, 2, 8\]"),
        ({"k": NEW[:, :, :1]}, ValueError, "k has shape .* of k_cache"),
        ({"q": NEW.float()}, TypeError, "k_cache is torch.float64"),
        ({"k_cache": NEW, "v_cache": NEW}, ValueError, "page_block_size of at least 16"),
        (
            {"k_cache": NEW.mT.contiguous().mT, "v_cache": NEW},
            ValueError,
            "k_cache is read in place",
        ),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens must be given"),
        ({"cache_seqlens": ints(1)}, ValueError, r"cache_seqlens has shape \[1\]"),
        ({"cache_seqlens": 2.0}, TypeError, "cache_seqlens must be an int"),
        ({"cache_seqlens": 79}, ValueError, "has room for 80"),
        ({"cache_leftpad": torch.zeros(3)}, TypeError, "cache_leftpad must be int32"),
        ({"cache_batch_idx": ints(0, 1, 2)}, ValueError, "cache_batch_idx cannot be combined"),
        ({"block_table": ints(0, 1, 2)}, ValueError, r"block_table has shape \[3\]"),
        ({"block_table": None, "k_cache": NEW[:2], "v_cache": NEW[:2]}, ValueError, "batch of 2"),
        (SHORT_TABLES, ValueError, "have 71 positions, expected at least 72"),
        (SHORT_TABLES | {"rotary_sin": None}, TypeError, "rotary_sin must be a tensor"),
        (SHORT_TABLES | {"rotary_sin": NEW[0, 0]}, ValueError, r"rotary_sin has shape \[2, 8\]"),
        (SHORT_TABLES | {"k": None, "v": None}, ValueError, "only when k and v are appended"),
        (rotary_tables(5), ValueError, "rotary_dim of at most the headdim, 8"),
        ({"alibi_slopes": torch.ones(2)}, ValueError, "alibi_slopes"),
        ({"softcap": -1}, ValueError, "softcap"),
        ({"top_k": 0}, ValueError, "top_k"),
        ({"num_splits": -1}, ValueError, "num_splits"),
        ({"rotary_interleaved": None}, TypeError, "rotary_interleaved"),
    ],
)
def test_a_bad_argument_raises_before_anything_is_written(changes, error, message):
    assert_refused(Step(), error, message, **changes)


@pytest.fixture
def unchecked(monkeypatch):
    """CPU tensors are treated as those of a device that has no kernel, and must not be read."""
    monkeypatch.setattr(cache_ranges, "are_checked", lambda _: False)
    monkeypatch.setattr(backends, "choose", lambda *_: "reference")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_unchecked_good_values(unchecked, layout):
    Step(layout, 3, 3, causal=True, **rotary_tables(2)).check()


@pytest.mark.parametrize("name", [*BAD_VALUES, "rotary position"])
@pytest.mark.parametrize("sequences", [slice(None), slice(2, None)], ids=["among good", "alone"])
def test_unchecked_a_bad_value_writes_nothing_and_spoils_its_sequence(unchecked, name, sequences):
    assert_spoils_its_sequence_alone(name, sequences)


@pytest.mark.parametrize("layout", ["indexed padded", "paged"])
def test_no_value_is_read_off_the_cpu(layout):
    given = Step(layout, **rotary_tables(2)).given | {"alibi_slopes": torch.ones(3, 4)}
    output = flash_attn_with_kvcache(**{name: x.to("meta") for name, x in given.items()})
    assert output.shape == (3, 2, 4, 8)
    given = varlen_arguments([9, 2, 1])[1]
    given |= {name: x.to("meta") for name, x in given.items() if torch.is_tensor(x)}
    assert flash_attn_varlen_func(**given).shape == (12, 4, 8)


def test_inference_mode():
    with torch.inference_mode():
        Step(causal=True, **rotary_tables(4)).check()


def test_a_rising_int_length_does_not_compile_each_step():
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return graph

    def step(q, cache, length):
        return flash_attn_with_kvcache(q, cache, cache, q, q, cache_seqlens=length)

    compiled, cache = torch.compile(step, fullgraph=True, backend=keep), torch.zeros(2, 9, 2, 8)
    for length in range(2, 7):
        q = torch.randn(2, 1, 2, 8)
        expected = step(q, cache.clone(), length)
        assert torch.equal(compiled(q, cache, length), expected)
    assert len(graphs) == 2


def test_a_compiled_step_appends_and_refuses_as_the_eager_one():
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    step = Step("paged padded", causal=True, **rotary_tables(3))
    step.check(compiled)
    table = with_entry(step.given["block_table"], (2, 0), 99)
    changes = {"block_table": table, "return_softmax_lse": True}
    assert_refused(step, ValueError, r"block_table\[2, 0\] is 99", compiled, **changes)


@pytest.mark.parametrize("name", ["q", "k", "v_cache", "rotary_cos"])
def test_inputs_may_need_gradients_but_backward_raises(name):
    step = Step(**rotary_tables(4))
    step.given[name].requires_grad_()
    results = step.run(return_softmax_lse=True)
    torch.testing.assert_close(results, step.expected())
    assert step.given["k_cache"].grad_fn is None
    for result in results:
        with pytest.raises(NotImplementedError, match="KV cache .* has no derivatives"):
            result.sum().backward()


def test_a_compiled_backward_raises_only_when_it_runs():
    given = varlen_arguments([9, 2, 1])[1]
    expected = flash_attn_varlen_func(**given)
    given["k"].requires_grad_()
    output = torch.compile(flash_attn_varlen_func, fullgraph=True, backend="aot_eager")(**given)
    assert torch.equal(output, expected)
    with pytest.raises(NotImplementedError, match="has no derivatives"):
        output.sum().backward()


@pytest.mark.parametrize("name", ["q", "k", "v_cache", "rotary_cos"])
def test_a_tangent_is_refused_before_anything_is_written(name):
    step = Step(**rotary_tables(4))
    with forward_ad.dual_level():
        dual = {name: forward_ad.make_dual(step.given[name], step.given[name].clone())}
        assert_refused(step, NotImplementedError, "has no derivatives", **dual)


def test_forward_mode_and_torch_func_raise():
    step = Step(new=0)
    q = step.given["q"]
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="has no derivatives"):
        step.run(q=forward_ad.make_dual(q, q))
    with pytest.raises(NotImplementedError, match="has no derivatives"):
        torch.func.grad(lambda q: step.run(q=q).sum())(q)


def test_onnx_export_is_refused(monkeypatch):
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    assert_refused(Step(), NotImplementedError, "cannot be exported to ONNX")


def test_vmap_over_queries():
    step, queries = Step(new=0, causal=True), torch.randn(2, 3, 2, 4, 8).double()
    mapped = torch.vmap(lambda q: step.run(q=q))(queries)
    assert torch.equal(mapped, torch.stack([step.run(q=q) for q in queries]))


def test_flops_follow_the_lengths():
    for_each_pair = 4 * 2 * (8 + 8)
    with FlopCounterMode(display=False) as counter:
        Step().run()
    assert counter.get_total_flops() == for_each_pair * 2 * (33 + 2 + 72)
    with FlopCounterMode(display=False) as counter:
        flash_attn_varlen_func(**varlen_arguments([9, 2, 1])[1])
    assert counter.get_total_flops() == for_each_pair * (9 * 31 + 70)
