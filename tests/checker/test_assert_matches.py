"""`fasterattn.testing.assert_matches` takes what `attention` takes, and fails what is wrong."""

import math

import pytest
import torch
from support.sdpa_functions import CORRECT, WRONG_OUTPUTS

import fasterattn
from fasterattn import SparseMask, attention
from fasterattn.backends import reference
from fasterattn.testing import _matches, assert_matches
from fasterattn.testing._cases import CASES, inputs
from fasterattn.testing._function import DTYPES


def operands(*shapes, dtype=torch.float32):
    shapes = shapes or [(2, 4, 37, 16), (2, 2, 37, 16), (2, 2, 37, 8)]
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def assert_is_judged(*given, **options):
    """Our own result passes, and does not with one wrong element in its last row."""
    output = attention(*given, **options)
    assert_matches(output, *given, **options)
    wrong = output.detach().clone()
    wrong[(-1,) * wrong.dim()] += 0.5
    with pytest.raises(AssertionError, match="output is off by"):
        assert_matches(wrong, *given, **options)


def run_as_sdpa(function, case, dtype, seed=0):
    given, _ = inputs(CASES[case], dtype, torch.device("cpu"), seed)
    tensors = [given.pop(name) for name in ("query", "key", "value")]
    options = {"causal": "is_causal" in given, "query_offset": 0, "scale": given.get("scale")}
    if (mask := given.get("attn_mask")) is not None:
        options["mask" if mask.dtype is torch.bool else "bias"] = mask
    assert_matches(function(*tensors, **given), *tensors, **options)


@pytest.mark.parametrize(("function", "case"), WRONG_OUTPUTS)
def test_a_planted_fault(function, case):
    for dtype in (torch.float32, torch.bfloat16):
        with pytest.raises(AssertionError, match="output is off by"):
            run_as_sdpa(function, case, dtype)


@pytest.mark.parametrize("name", CORRECT)
def test_no_false_alarm(name):
    for seed in range(24):
        case = ("short", "causal, more keys", "hidden rows")[seed % 3]
        run_as_sdpa(CORRECT[name], case, DTYPES[seed % 4], seed)


def test_the_rounding_of_a_long_float64_reference_is_not_blamed_on_the_result():
    given = operands((1, 2, 16, 32), *[(1, 2, 8192, 32)] * 2, dtype=torch.float64)
    output = CORRECT["torch flash"](*given)
    assert_matches(output, *given)
    with pytest.raises(AssertionError, match="output is off by"):
        assert_matches(output * (1 + 1e-12), *given)


OPTIONS = {
    "window": lambda: {"window": (5, 2), "query_offset": 3, "scale": 0.5},
    "mask": lambda: {"mask": torch.randn(37, 1) > 0, "causal": True},
    "sparse mask": lambda: {"mask": SparseMask.longformer(37, 3, [0])},
    "bias": lambda: {"bias": torch.randn(4, 37, 37), "softcap": 3.0},
    "per head": lambda: {"alibi_slopes": torch.rand(2, 4), "sinks": torch.randn(4)},
    "top-k": lambda: {"top_k": 5, "causal": True, "backend": "cpu", "dropout_p": 0},
    "indices": lambda: {"indices": torch.rand(2, 37, 13).argsort()[..., :3], "index_block_size": 3},
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_options_in_blocks_of_rows(name, dtype, monkeypatch):
    monkeypatch.setattr(_matches, "_SCORES_AT_ONCE", 2 * 4 * 20 * 37)
    assert_is_judged(*operands(dtype=dtype), **OPTIONS[name]())


def test_long_inputs_never_have_all_their_scores_in_memory(monkeypatch):
    monkeypatch.setattr(_matches, "_SCORES_AT_ONCE", 10_000)
    sizes, scores = [], reference.scores
    monkeypatch.setattr(
        reference, "scores", lambda *given: sizes.append((x := scores(*given)).numel()) or x
    )
    assert_is_judged(*operands(*[(2, 200, 8)] * 3), causal=True)
    assert 0 < max(sizes) <= 10_000


@pytest.mark.parametrize(
    ("query", "key", "mask"),
    [
        ((9, 8), (7, 8), (7,)),
        ((9, 8), (3, 7, 8), (3, 1, 7)),
        ((1, 1, 9, 8), (2, 3, 7, 8), (9, 7)),
        ((2, 1, 4, 9, 8), (3, 2, 7, 8), (2, 1, 1, 9, 7)),
        ((2, 3, 1, 9, 8), (7, 8), (2, 3, 1, 1, 7)),
    ],
)
def test_ranks_and_broadcasts(query, key, mask):
    assert_is_judged(*operands(query, key, key), mask=torch.randn(mask) > -1, top_k=4)


@pytest.mark.parametrize("axis", ["batch", "heads", "queries", "keys", "features", "width"])
def test_empty_inputs(axis):
    sizes = {"batch": 2, "heads": 2, "queries": 3, "keys": 5, "features": 4, "width": 4} | {axis: 0}
    b, h, queries, keys, features, width = sizes.values()
    given = operands((b, h, queries, features), (b, h, keys, features), (b, h, keys, width))
    output, lse = attention(*given, top_k=2, return_lse=True)
    assert_matches((output, lse), *given, top_k=2, return_lse=True)
    with pytest.raises(AssertionError):
        assert_matches(output + 1 if output.numel() else output[None], *given, top_k=2)


@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_modes_and_inputs_that_need_gradients(mode):
    given = [x.requires_grad_() for x in operands()]
    with mode():
        assert_is_judged(*given, bias=torch.randn(37, 37, requires_grad=True), top_k=9)


def test_the_lse():
    given, options = operands(dtype=torch.float16), {"return_lse": True}
    options["mask"] = torch.arange(37)[:, None] > 0
    output, lse = attention(*given, **options)
    assert_matches((output, lse), *given, **options)
    for wrong in (lse / math.log(2), lse.nan_to_num(neginf=0)):
        with pytest.raises(AssertionError, match="lse is off by"):
            assert_matches((output, wrong), *given, **options)


def test_nan_is_required_where_the_definition_has_it():
    query, key, value = operands()
    query[0, 1, 2] = math.nan
    assert_is_judged(query, key, value, top_k=3)
    with pytest.raises(AssertionError, match=r"\[0, 1, 2, 0\], is 0 and should be nan"):
        assert_matches(attention(query, key, value).nan_to_num(), query, key, value)


def test_the_message_has_the_error_the_allowance_and_the_place():
    given = operands(*[(3, 9, 8)] * 3)
    output = attention(*given)
    output[2, 7, 5] += 0.25
    output[0, 0, 0] += 0.125
    message = r"off by 2.50e-01; \d\.\d\de-0\d is allowed.*\[2, 7, 5\].*2 of 216"
    with pytest.raises(AssertionError, match=message):
        assert_matches(output, *given)


@pytest.mark.parametrize(
    "spoil", [torch.Tensor.bfloat16, torch.Tensor.double, lambda x: x[None], lambda x: x[:1]]
)
def test_a_wrong_dtype_or_shape(spoil):
    given = operands()
    with pytest.raises(AssertionError, match="output .*, expected"):
        assert_matches(spoil(attention(*given)), *given)


def test_an_allowance_that_zeros_would_meet_warns():
    given, bias = operands(), torch.full((37, 37), -1e9)
    with pytest.warns(UserWarning, match="so would zeros"):
        assert_matches(attention(*given, bias=bias), *given, bias=bias)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout_p": 0.1}, ValueError, "dropout_p is 0.1"),
        ({"is_causal": True}, TypeError, "is_causal is not a keyword"),
        ({"rows": [0]}, TypeError, "rows is not a keyword"),
        ({"return_lse": True}, TypeError, "output must be the pair"),
        ({"output": None}, TypeError, "output must be a tensor"),
        ({"top_k": 0}, ValueError, "top_k must be at least 1"),
        ({"indices": torch.zeros(37, 2).long()}, ValueError, "twice in one row"),
        ({"value": torch.full((2, 2, 37, 8), math.nan), "causal": True}, ValueError, "value holds"),
    ],
)
def test_what_cannot_be_judged_is_refused(options, error, message):
    query, key, value = operands()
    given = {"output": attention(query, key, value), "query": query, "key": key, "value": value}
    with pytest.raises(error, match=message):
        assert_matches(**given | options)


@pytest.mark.parametrize(("precision", "tolerance"), [("high", 2e-3), ("low", 6e-2)])
def test_a_precision_holds_each_head_to_its_promise(precision, tolerance):
    query, key, value = torch.randn(3, 1, 3, 400, 16)
    value[0, 0] *= 1000
    value[0, 2] = 0
    output = attention(query, key, value, precision=precision)
    assert_matches(output, query, key, value, precision=precision)
    for factor in (1 + 1.2 * tolerance, torch.nan):
        wrong = output * torch.tensor([1, factor, 1])[:, None, None]
        with pytest.raises(AssertionError, match=f'precision="{precision}" allows'):
            assert_matches(wrong, query, key, value, precision=precision)


def test_narrow_keys_and_values():
    query, key, value = torch.randn(3, 2, 2, 20, 16)
    for narrow in ([*map(fasterattn.quantize, (key, value))], [key.half(), value.bfloat16()]):
        assert_matches(fasterattn.attention(query, *narrow), query, *narrow)
        with pytest.raises(AssertionError, match="is off by"):
            assert_matches(fasterattn.attention(query, key, value), query, *narrow)


def test_an_overflow_of_plain_pytorch_does_not_void_a_precision():
    query, key, value = torch.randn(3, 1, 2, 20, 16).half()
    given = 3000 * query, 3000 * key, value
    assert_matches(fasterattn.attention(*given), *given, precision="high")
    with pytest.raises(AssertionError, match="of its norm"):
        assert_matches(torch.zeros_like(value), *given, precision="high")
