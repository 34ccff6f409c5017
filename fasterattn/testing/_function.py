"""Runs the regression cases on a function with the signature of torch's SDPA."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fasterattn._core import checks
from fasterattn._functional.normalise import describe
from fasterattn.testing._cases import CASES, inputs
from fasterattn.testing._expected import Expectation, Expected, expect
from fasterattn.testing._failures import Failure, attempting
from fasterattn.testing._faults import form_fault, value_fault

Function = Callable[..., Any]
Status = Literal["ok", "mismatch", "crash", "unsupported"]
_Inputs = tuple[dict[str, Any], Tensor]  # the arguments, and the output's gradient

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_OPERANDS = ("query", "key", "value")


class Outcome(NamedTuple):
    case: str
    dtype: str
    call: str  # "forward", under no_grad; or "gradients", with the output that they come from
    status: Status
    reasons: list[str]  # each fault, or the one error

    @property
    def label(self) -> str:
        return f"{self.case}, {self.dtype}, {self.call}"

    @property
    def has_failed(self) -> bool:
        return self.status in ("mismatch", "crash")


def check_function(
    function: Function,
    *,
    device: torch.device | str = "cpu",
    dtypes: Sequence[torch.dtype] | None = None,
) -> dict[str, str]:
    """Runs the cases of `fasterattn check --function`, gradients included.

    Args:
        function: Has the signature of torch's `scaled_dot_product_attention`, or a part of it.
            It refuses a case by raising `NotImplementedError`, or a `ValueError` or `TypeError` of
            its own.
        device: Where its inputs are.
        dtypes: float32, bfloat16, float16 and float64 by default.

    Returns:
        The reason for each refusal, under a label such as `"causal, float64, gradients"`.

    Raises:
        AssertionError: A result is wrong, the function crashes, or it refuses every case.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")
    dtypes = DTYPES if dtypes is None else dtypes
    if not isinstance(dtypes, Sequence) or any(x not in checks.FLOAT_DTYPES for x in dtypes):
        raise TypeError(f"dtypes must be a sequence of some of {DTYPES}, got {dtypes!r}")
    if not dtypes:
        raise ValueError("dtypes is empty, so nothing would be checked")
    if (device := torch.device(device)).type == "meta":
        raise ValueError("device is meta, where there are no values to judge")
    outcomes = [x for d in dtypes for name in CASES for x in run_case(function, name, d, device)]
    faults = [f"{x.label}: {why}" for x in outcomes if x.has_failed for why in x.reasons]
    if faults:
        raise AssertionError("\n".join(["The function does not match the reference:", *faults]))
    refusals = {x.label: x.reasons[0] for x in outcomes if x.status == "unsupported"}
    if len(refusals) == len(outcomes):
        first = outcomes[0]
        raise AssertionError(f"The function refuses every case. {first.label}: {first.reasons[0]}")
    return refusals


def run_case(
    function: Function, name: str, dtype: torch.dtype, device: torch.device, seed: int = 0
) -> list[Outcome]:
    """One outcome for inference, and one for training. Neither depends on the caller's modes."""
    case, outcomes = CASES[name], []
    learned = [*_OPERANDS, "attn_mask"] if case.learns_mask else [*_OPERANDS]
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        original = inputs(case, dtype, device, seed)
        expected = _expectation(*original, learned)
        for call, leaves in (("forward", []), ("gradients", learned)):
            found = _verdict(
                function, inputs(case, dtype, device, seed), leaves, original, expected
            )
            outcomes.append(Outcome(name, str(dtype).removeprefix("torch."), call, *found))
    return outcomes


def _verdict(
    function: Function, copies: _Inputs, leaves: list[str], original: _Inputs, expected: Expectation
) -> tuple[Status, list[str]]:
    """The function gets `copies`, which it is free to spoil."""
    (given, output_grad), query = copies, original[0]["query"]
    faults: list[str | None] = []
    failure = None
    try:
        with torch.set_grad_enabled(bool(leaves)):
            output = _call(function, given, leaves)
            faults.append(_judge("output", output, expected.results["output"], query))
            if leaves and not faults[0]:  # a wrong output explains its gradients
                grads = _backward(output, [given[x] for x in leaves], output_grad)
                faults += _judge_gradients(leaves, grads, expected, query)
    except Failure as error:
        failure = error
    faults += _changes(given, original[0])
    faults += _changes({"output gradient": output_grad}, {"output gradient": original[1]})
    if found := [fault for fault in faults if fault]:
        return "mismatch", found
    if failure is None:
        return "ok", []
    return "unsupported" if failure.is_refusal else "crash", [str(failure)]


@torch.enable_grad()
def _expectation(given: dict[str, Any], output_grad: Tensor, learned: list[str]) -> Expectation:
    arguments = {name: given[name].detach().requires_grad_() for name in _OPERANDS}
    if (mask := given.get("attn_mask")) is not None:
        field = "mask" if mask.dtype is torch.bool else "bias"
        arguments[field] = mask.detach().requires_grad_("attn_mask" in learned)
    arguments |= {"causal": "is_causal" in given, "query_offset": 0, "scale": given.get("scale")}
    return expect(describe, arguments, {"output": output_grad})


def _call(function: Function, given: dict[str, Any], leaves: list[str]) -> Any:
    for name in leaves:
        given[name].requires_grad_()
    keywords = {name: x for name, x in given.items() if name not in _OPERANDS}
    with attempting(given["query"].device, keywords):
        return function(*(given[name] for name in _OPERANDS), **keywords)


def _backward(output: Tensor, leaves: list[Tensor], output_grad: Tensor) -> Sequence[Tensor | None]:
    if not output.requires_grad:
        raise Failure("no backward pass: the output does not require a gradient", is_refusal=True)
    with attempting(output.device):
        return torch.autograd.grad(output, leaves, output_grad, allow_unused=True)


def _judge_gradients(
    names: list[str], grads: Sequence[Tensor | None], expected: Expectation, query: Tensor
) -> Iterator[str | None]:
    for name, grad in zip(names, grads, strict=True):
        wanted = expected.results[f"{name if name in _OPERANDS else 'bias'} gradient"]
        if grad is None:
            yield f"{name} gets no gradient"
        else:
            yield _judge(f"{name} gradient", grad, wanted, query)


def _judge(name: str, result: Any, expected: Expected, query: Tensor) -> str | None:
    if fault := form_fault(name, result, expected.exact.shape, query.dtype, query.device):
        return fault
    return value_fault(name, result, expected)


def _changes(given: dict[str, Any], original: dict[str, Any]) -> list[str]:
    return [
        f"{name} was changed in place"
        for name, x in given.items()
        if isinstance(x, Tensor) and not torch.equal(x, original[name])
    ]
