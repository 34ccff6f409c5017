"""`fasterattn.testing.check_function` catches planted faults, and passes correct functions."""

import pytest
import torch
from support.sdpa_functions import CORRECT, WRONG_OUTPUTS, causal_off_by_one, sdpa, textbook

from fasterattn.testing import _function, check_function
from fasterattn.testing._cases import CASES
from fasterattn.testing._function import DTYPES, run_case

CPU = torch.device("cpu")


def outcomes(function, case="odd lengths", dtype=torch.float32):
    return [(x.status, " ".join(x.reasons)) for x in run_case(function, case, dtype, CPU)]


@pytest.fixture
def few_cases(monkeypatch):
    monkeypatch.setattr(_function, "CASES", {name: CASES[name] for name in ("short", "causal")})


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch says why its flash kernel refuses
@pytest.mark.parametrize("number", range(len(CORRECT)), ids=CORRECT.keys())
def test_a_correct_function_raises_no_alarm(number):
    name, function = [*CORRECT.items()][number]
    for seed, case in enumerate(CASES):  # the functions together take each case in each dtype
        found = run_case(function, case, DTYPES[(number + seed) % len(DTYPES)], CPU, seed)
        found = [x for x in found if "No available kernel" not in str(x) or name != "torch flash"]
        assert [x for x in found if x.status != "ok"] == []


@pytest.mark.parametrize(("function", "case"), WRONG_OUTPUTS)
def test_a_wrong_output(function, case):
    for dtype in DTYPES:
        for status, reason in outcomes(function, case, dtype):
            assert status == "mismatch" and reason.startswith("output is off by"), dtype


@pytest.mark.parametrize(("dtype", "gain"), [(torch.float32, 1.0001), (torch.bfloat16, 1.2)])
@pytest.mark.parametrize("name", ["query", "key", "value", "attn_mask"])
def test_a_wrong_gradient(name, dtype, gain):
    def function(query, key, value, attn_mask):
        given = {"query": query, "key": key, "value": value, "attn_mask": attn_mask}
        if given[name].requires_grad:
            given[name].register_hook(lambda grad: grad * gain)
        return textbook(**given)

    forward, (status, reason) = outcomes(function, "learned float mask", dtype)
    assert forward == ("ok", "") and status == "mismatch"
    assert reason.startswith(f"{name} gradient is off by") and reason.count("is off by") == 1


def test_a_nan_gradient_behind_a_right_output():
    def function(query, key, value, attn_mask):
        return (query @ key.mT / 8 + attn_mask).softmax(-1).nan_to_num(0) @ value

    forward, (_, reason) = outcomes(function, "float mask, hidden rows")
    assert forward == ("ok", "") and "query gradient is off by inf" in reason


def test_a_gradient_that_is_silently_missing():
    def function(*operands, attn_mask):
        return sdpa(*operands, attn_mask.detach())

    assert outcomes(function, "learned float mask")[1] == ("mismatch", "attn_mask gets no gradient")
    assert outcomes(function, "float mask") == [("ok", "")] * 2


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda x: x.bfloat16(), "output is torch.bfloat16, expected torch.float32"),
        (lambda x: x.mT, "output has shape [2, 2, 64, 67], expected [2, 2, 67, 64]"),
        (lambda x: (x, None), "output is tuple, expected a tensor"),
        (lambda x: x.to("meta"), "output is on meta, expected cpu"),
    ],
)
def test_a_result_of_the_wrong_kind(spoil, reason):
    assert outcomes(lambda *operands: spoil(sdpa(*operands))) == [("mismatch", reason)] * 2


def test_changed_inputs():
    def scales_in_place(query, key, value):
        return sdpa(query.mul_(1 / 8), key, value, scale=1)

    def spoils_the_output_gradient(*operands):
        output = sdpa(*operands)
        if output.requires_grad:
            output.register_hook(lambda grad: grad.neg_().neg())
        return output

    assert outcomes(scales_in_place)[0] == ("mismatch", "query was changed in place")
    assert outcomes(spoils_the_output_gradient)[1][1] == "output gradient was changed in place"


def test_with_no_backward_the_forward_is_still_judged():
    forward, (status, reason) = outcomes(lambda *operands: sdpa(*operands).detach())
    assert forward == ("ok", "") and status == "unsupported" and "no backward" in reason
    assert outcomes(lambda *operands: sdpa(*operands).detach() * 1.01)[0][0] == "mismatch"


def test_a_backward_that_raises_is_unsupported():
    class Forward(torch.autograd.Function):
        forward = staticmethod(lambda _, *operands: sdpa(*operands))

    forward, (status, reason) = outcomes(Forward.apply)
    assert forward == ("ok", "") and status == "unsupported" and "NotImplementedError" in reason


def test_refusals_are_returned_and_cost_no_other_case(few_cases):
    refusals = check_function(lambda q, k, v: sdpa(q, k, v), dtypes=[torch.float16])
    assert [*refusals] == ["causal, float16, forward", "causal, float16, gradients"]
    assert all("unexpected keyword argument 'is_causal'" in why for why in refusals.values())


def test_a_mismatch_or_no_case_at_all_fails(few_cases):
    with pytest.raises(AssertionError, match="causal, float64, forward: output is off by"):
        check_function(causal_off_by_one)
    with pytest.raises(AssertionError, match="refuses every case.*NotImplementedError"):
        check_function(raising(NotImplementedError))
    with pytest.raises(AssertionError, match="causal, float32, forward: ZeroDivisionError"):
        check_function(lambda *operands, is_causal=False: 1 / 0 if is_causal else sdpa(*operands))


def raising(kind):
    def function(*_, **__):
        raise kind(
            "this is on a line of its own, as long messages are once they have been formatted",
        )

    return function


def asserting(query, *_, **__):
    assert query.shape[-1] == 7


def unpacking(query, *_, **__):
    _, _, _ = query.shape


@pytest.mark.parametrize(
    ("function", "status"),
    [
        *((raising(kind), "unsupported") for kind in (NotImplementedError, ValueError, TypeError)),
        (lambda *operands, **options: raising(ValueError)(), "unsupported"),
        (lambda *operands, **options: (lambda: None)(**options), "unsupported"),
        *((raising(kind), "crash") for kind in (RuntimeError, IndexError, KeyError, MemoryError)),
        (torch.no_grad()(raising(ValueError)), "unsupported"),
        (asserting, "crash"),
        (unpacking, "crash"),
        (lambda query, *_, **__: query + None, "crash"),
        (lambda query, *_, **__: query @ query, "crash"),
        (lambda query, *_, **__: torch.nn.functional.dropout(query, 2), "crash"),
        (lambda *operands, **_: (lambda: None)(is_casual=True), "crash"),
    ],
)
def test_only_a_deliberate_refusal_is_unsupported(function, status):
    assert [found for found, _ in outcomes(function, "causal")] == [status] * 2


@torch.library.custom_op("tests::inference_alone", mutates_args=())
def inference_alone(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return sdpa(query, key, value)


@pytest.mark.parametrize(
    "function",
    [
        inference_alone,
        lambda *operands: torch.from_numpy(sdpa(*operands).numpy()),
        lambda *operands: torch.mul(sdpa(*operands), 1, out=torch.empty(0)),
    ],
)
def test_a_kernel_for_inference_alone_does_not_crash(function):
    assert [status for status, _ in outcomes(function)] == ["ok", "unsupported"]


def test_a_backward_that_crashes():
    def function(*operands):
        output = sdpa(*operands)
        if output.requires_grad:
            output.register_hook(lambda grad: grad[99])
        return output

    assert [status for status, _ in outcomes(function)] == ["ok", "crash"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.autocast])
def test_the_callers_modes_change_nothing(mode, few_cases):
    state = torch.get_rng_state()
    with mode("cpu") if mode is torch.autocast else mode():
        assert check_function(textbook, dtypes=[torch.float32]) == {}
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"function": "sdpa"}, TypeError, "function must be callable"),
        ({"dtypes": torch.float32}, TypeError, "dtypes must be a sequence"),
        ({"dtypes": [torch.int32]}, TypeError, "dtypes must be a sequence"),
        ({"dtypes": []}, ValueError, "dtypes is empty"),
        ({"device": "meta"}, ValueError, "device is meta"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        check_function(**{"function": sdpa} | arguments)
