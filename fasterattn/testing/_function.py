"""Runs the regression cases on a function with the signature of torch's SDPA."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fasterattn._core import checks
from fasterattn._core.messages import first_line
from fasterattn._core.problem import Problem
from fasterattn._functional.normalise import describe
from fasterattn.testing import _expected
from fasterattn.testing._cases import CASES, inputs
from fasterattn.testing._faults import form_fault, value_fault
from fasterattn.testing._verify import deviation

Function = Callable[..., Any]
Status = Literal["ok", "mismatch", "unsupported"]

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_OPERANDS = ("query", "key", "value")


class Outcome(NamedTuple):
    case: str
    dtype: str
    call: str  # "forward", under no_grad; or "gradients", with the output that they come from
    status: Status
    reasons: list[str]  # each fault, or the one refusal

    @property
    def label(self) -> str:
        return f"{self.case}, {self.dtype}, {self.call}"


class _Refusal(Exception):
    """The function under test raised, or has no backward pass."""


def check_function(
    function: Function,
    *,
    device: torch.device | str = "cpu",
    dtypes: Sequence[torch.dtype] | None = None,
) -> dict[str, str]:
    """Runs the cases of `fasterattn check --function`, gradients included.

    Args:
        function: Has the signature of torch's `scaled_dot_product_attention`, or a part of it.
            It refuses a case by raising.
        device: Where its inputs are.
        dtypes: float32, bfloat16, float16 and float64 by default.

    Returns:
        The reason for each refusal, under a label such as `"causal, float64, gradients"`.

    Raises:
        AssertionError: A result is wrong, or the function refuses every case.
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
    faults = [f"{x.label}: {why}" for x in outcomes if x.status == "mismatch" for why in x.reasons]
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
        original, original_grad = inputs(case, dtype, device, seed)
        problem = _describe(**original)
        expected = _expected.forward(problem).output
        for call, leaves in (("forward", []), ("gradients", learned)):
            given, output_grad = inputs(case, dtype, device, seed)  # which it is free to spoil
            faults: list[str | None] = []
            refusal: list[str] = []
            try:
                with torch.set_grad_enabled(bool(leaves)):
                    output = _call(function, given, leaves, device)
                    faults.append(_judge("output", output, expected, problem.query))
                    if leaves and not faults[0]:  # a wrong output explains its gradients
                        grads = _backward(output, [given[x] for x in leaves], output_grad)
                        faults += _judge_gradients(leaves, grads, problem, original_grad)
            except _Refusal as error:
                refusal = [str(error)]
            faults += _changes(given, original)
            faults += _changes({"output gradient": output_grad}, {"output gradient": original_grad})
            found = [fault for fault in faults if fault]
            status: Status = "mismatch" if found else "unsupported" if refusal else "ok"
            dtype_name = str(dtype).removeprefix("torch.")
            outcomes.append(Outcome(name, dtype_name, call, status, found or refusal))
    return outcomes


def _describe(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Problem:
    is_bool = attn_mask is not None and attn_mask.dtype is torch.bool
    mask, bias = (attn_mask, None) if is_bool else (None, attn_mask)
    return describe(
        query, key, value, mask=mask, bias=bias, causal=is_causal, query_offset=0, scale=scale
    )


@contextlib.contextmanager
def _refusing(device: torch.device) -> Iterator[None]:
    """Around the user's code alone: an error in ours must not pass for a refusal."""
    try:
        yield
        if device.type == "cuda":  # or a failed launch would raise later, in our code
            torch.cuda.synchronize(device)
    except (Exception, SystemExit) as error:
        kind = type(error).__name__
        line = first_line(error) if isinstance(error, Exception) else str(error)
        raise _Refusal(kind if line == kind else f"{kind}: {line}") from error


def _call(
    function: Function, given: dict[str, Any], leaves: list[str], device: torch.device
) -> Any:
    for name in leaves:
        given[name].requires_grad_()
    keywords = {name: x for name, x in given.items() if name not in _OPERANDS}
    with _refusing(device):
        return function(*(given[name] for name in _OPERANDS), **keywords)


def _backward(output: Tensor, leaves: list[Tensor], output_grad: Tensor) -> Sequence[Tensor | None]:
    if not output.requires_grad:
        raise _Refusal("no backward pass: the output does not require a gradient")
    with _refusing(output.device):
        return torch.autograd.grad(output, leaves, output_grad, allow_unused=True)


def _judge_gradients(
    names: list[str], grads: Sequence[Tensor | None], problem: Problem, output_grad: Tensor
) -> Iterator[str | None]:
    fields = [name if name in _OPERANDS else "bias" for name in names]
    expected = _expected.gradients(problem, output_grad, fields)
    for name, grad, wanted in zip(names, grads, expected, strict=True):
        if grad is None:
            yield f"{name} gets no gradient"
        else:
            yield _judge(f"{name} gradient", grad, wanted, problem.query, factor=3)


def _judge(
    name: str, result: Any, expected: _expected.Expected, query: Tensor, factor: int = 2
) -> str | None:
    if fault := form_fault(name, result, expected.exact.shape, query.dtype, query.device):
        return fault
    return value_fault(deviation(name, result, *expected, factor), result, expected.exact)


def _changes(given: dict[str, Any], original: dict[str, Any]) -> list[str]:
    return [
        f"{name} was changed in place"
        for name, x in given.items()
        if isinstance(x, Tensor) and not torch.equal(x, original[name])
    ]
