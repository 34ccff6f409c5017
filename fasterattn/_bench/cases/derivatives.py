"""Cases that time a gradient penalty or a tangent, which torch has only in its math backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fasterattn
from fasterattn._bench.harness.case import OURS, Case, Contest, errors_if_right
from fasterattn.testing._rule import deviation

_CHECKED_LENGTH = 1024  # the float64 oracle holds many L x S matrices
_MATH = "sdpa-math"

Derivative = Callable[[Callable[..., Tensor], Sequence[Tensor], Tensor], Sequence[Tensor]]


def _penalty(attend: Callable[..., Tensor], operands: Sequence[Tensor], direction: Tensor) -> Any:
    leaves = [x.detach().requires_grad_() for x in operands]
    slopes = torch.autograd.grad(attend(*leaves), leaves, direction, create_graph=True)
    return torch.autograd.grad(torch.stack([x.square().sum() for x in slopes]).sum(), leaves)


def _tangent(attend: Callable[..., Tensor], operands: Sequence[Tensor], direction: Tensor) -> Any:
    return torch.func.jvp(attend, tuple(operands), (direction,) * 3)[1:]


def _on_math_backend(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=causal)


@dataclass(frozen=True)
class DerivativeCase(Case):
    """Without a floor there is no peer: the case is there for its memory."""

    derivative: Derivative = _penalty
    causal: bool = False

    def prepare(self, device: torch.device, backend: str) -> Contest:
        tensors = torch.randn(4, *self.shape, dtype=self.dtype, device=device)
        ours = partial(fasterattn.attention, causal=self.causal, backend=backend)
        theirs = partial(_on_math_backend, causal=self.causal)

        def run(attend: Callable[..., Tensor], given: Tensor) -> Sequence[Tensor]:
            return self.derivative(attend, given[:3].unbind(), given[3])

        def check() -> dict[str, float]:
            some = tensors[:, :1, :2, :_CHECKED_LENGTH]
            found, plain, exact = (
                torch.stack(list(run(*call)))
                for call in ((ours, some), (theirs, some), (theirs, some.double()))
            )
            return errors_if_right(
                [deviation(name, x, plain, exact) for name, x in ((OURS, found), (_MATH, plain))]
            )

        contenders = {OURS: ours, _MATH: theirs} if self.floors else {OURS: ours}
        calls = {name: partial(run, attend, tensors) for name, attend in contenders.items()}
        return Contest(dict(calls), check, refresh=tensors.normal_)


_KINDS = {"gradient penalty": _penalty, "forward mode": _tangent}
_SHAPES = (32, 12, 128, 64), (4, 12, 512, 64), (1, 1, 4096, 64)

CASES: list[Case] = [
    case
    for family, kind in _KINDS.items()
    for case in (
        *(DerivativeCase(family, shape, {_MATH: 0.8}, derivative=kind) for shape in _SHAPES),
        DerivativeCase(f"causal {family}", _SHAPES[1], {_MATH: 0.8}, derivative=kind, causal=True),
        DerivativeCase(family, (1, 1, 8192, 64), derivative=kind),  # in under 300 MB
    )
]
