"""The tolerance rule, and the promise of `precision` that takes its place.

A kernel's largest error may be at most twice (gradients: three times) that of plain PyTorch in the
same dtype, plus 4 epsilons at the result's scale.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fasterattn._core.settings import TOLERANCES, Precision

_NEAR_THE_SCALE = 1 / 8


class Deviation(NamedTuple):
    name: str
    error: float
    allowed: float
    large_elements: int = 0  # those near the result's scale, among which the largest error falls

    @property
    def passes(self) -> bool:
        return self.error <= self.allowed


def deviation(name: str, ours: Tensor, plain: Tensor, exact: Tensor, factor: int = 2) -> Deviation:
    """`plain` is what unfused PyTorch gives in the dtype of `ours`; `exact`, in float64."""
    if ours.shape != exact.shape:
        raise AssertionError(f"{name} has shape {list(ours.shape)}, not {list(exact.shape)}")
    epsilon = torch.finfo(ours.dtype).eps
    ours, plain, exact = (tensor.detach().double() for tensor in (ours, plain, exact))
    if not (finite := exact.isfinite()).all():
        if not torch.allclose(ours[~finite], exact[~finite], equal_nan=True):
            return Deviation(name, math.inf, 0.0)
        ours, plain, exact = ours[finite], plain[finite], exact[finite]
    if not exact.numel():
        return Deviation(name, 0.0, 0.0)
    # Where plain PyTorch overflows, it excuses nothing.
    plain_error = (plain - exact).nan_to_num(0, 0, 0).abs().max()
    sizes = exact.abs()
    allowed = factor * plain_error + 4 * epsilon * sizes.max()
    error = (ours - exact).abs().nan_to_num(math.inf, math.inf).max()
    large = (sizes >= _NEAR_THE_SCALE * sizes.max()).sum()
    return Deviation(name, float(error), float(allowed), int(large))


def plain_float64(exact: Tensor, in_float32: Tensor, in_float64: Tensor) -> Tensor:
    """Nothing wider shows float64's own error, so float32's is scaled down to stand for it."""
    ratio = torch.finfo(torch.float64).eps / torch.finfo(torch.float32).eps
    noise = torch.maximum(ratio * (in_float32 - exact).abs(), (in_float64 - exact).abs())
    return exact + 2 * noise  # the oracle is as far from the truth as the kernel


def worst_head_error(output: Tensor, oracle: Tensor) -> float:
    """The norm of a head's error, over that of its finite elements in `oracle`."""
    if not torch.equal(is_finite := oracle.isfinite(), output.isfinite()):
        return math.inf
    errors = torch.where(is_finite, output - oracle, 0).norm(dim=(-2, -1))
    shares = errors / oracle.nan_to_num(0, 0, 0).norm(dim=(-2, -1))
    return max(shares[errors > 0].tolist(), default=0.0)


def rounded_deviation(
    precision: Precision, output: Tensor, unrounded: Tensor, oracle: Tensor
) -> Deviation:
    """`unrounded` is the output with no rounding but its dtype's; `oracle`, in float64."""
    # Where that overflows, it excuses nothing.
    unrounded = torch.where(unrounded.isfinite(), unrounded, oracle.to(output.dtype))
    allowed = TOLERANCES[precision] + worst_head_error(unrounded, oracle)
    return Deviation("output", worst_head_error(output, oracle), allowed)
