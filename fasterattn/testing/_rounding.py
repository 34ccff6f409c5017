"""The promise of `precision`, which takes the place of the tolerance rule."""

from torch import Tensor

from fasterattn._core.settings import TOLERANCES, Precision
from fasterattn.testing._verify import Deviation


def worst_head_error(output: Tensor, oracle: Tensor) -> float:
    """The norm of a head's error, over that of the head in `oracle`."""
    return float(((output - oracle).norm(dim=(-2, -1)) / oracle.norm(dim=(-2, -1))).max())


def deviation(precision: Precision, output: Tensor, exact: Tensor, oracle: Tensor) -> Deviation:
    """`exact` is the output at the highest precision; `oracle`, in float64."""
    allowed = TOLERANCES[precision] + worst_head_error(exact, oracle)
    return Deviation("output", worst_head_error(output, oracle), allowed)
