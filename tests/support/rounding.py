"""The promise of `precision`, and how to tell whether a target keeps it."""

import contextlib
import math

import torch

import fasterattn
from fasterattn._core.extension import extension

TOLERANCES = {"high": 2e-3, "low": 6e-2}


def rounds(name, precision, dtype=torch.float32):
    """Whether the target of this name has products that are cheaper than its exact ones."""
    if name == "neon":
        return precision == "low" and extension.has_screen()
    is_paired = name == "avx512_bf16" and dtype is torch.bfloat16
    return name.startswith("avx") and (precision == "low" or not is_paired)


@contextlib.contextmanager
def no_guard():
    extension.scale_guard(math.inf)
    try:
        yield
    finally:
        extension.scale_guard(1)


def head_errors(output, expected):
    """[..., H]: the norm of each head's error over that of `expected`; 0 where both are zero."""
    error = (output.double() - expected).norm(dim=(-2, -1))
    return torch.where(error == 0, 0, error / expected.norm(dim=(-2, -1)))


def excess_error(operands, precision, **options):
    """The worst head's error, beyond the exact kernel's; and whether anything was rounded."""
    expected = fasterattn.attention(*(x.double() for x in operands), **options)
    exact = fasterattn.attention(*operands, **options)
    output = fasterattn.attention(*operands, precision=precision, **options)
    excess = head_errors(output, expected) - head_errors(exact, expected)
    return float(excess.max()), not torch.equal(output, exact)
