"""The promise of `precision`, which takes the place of the tolerance rule."""

import math

import torch
from torch import Tensor

from fasterattn._core.settings import TOLERANCES, Precision
from fasterattn.testing._verify import Deviation


def worst_head_error(output: Tensor, oracle: Tensor) -> float:
    """The norm of a head's error, over that of its finite elements in `oracle`."""
    if not torch.equal(is_finite := oracle.isfinite(), output.isfinite()):
        return math.inf
    errors = torch.where(is_finite, output - oracle, 0).norm(dim=(-2, -1))
    shares = errors / oracle.nan_to_num(0, 0, 0).norm(dim=(-2, -1))
    return max(shares[errors > 0].tolist(), default=0.0)


def deviation(precision: Precision, output: Tensor, exact: Tensor, oracle: Tensor) -> Deviation:
    """`exact` is the output with no rounding but its dtype's; `oracle`, in float64."""
    allowed = TOLERANCES[precision] + worst_head_error(exact, oracle)
    return Deviation("output", worst_head_error(output, oracle), allowed)
