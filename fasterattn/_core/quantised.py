"""Rows of 8-bit codes, each with its own step. Their layout is a stored format."""

import torch
from torch import Tensor

from fasterattn._core import checks
from fasterattn._core.eager import is_readable
from fasterattn._core.errors import ArgumentTypeError, ArgumentValueError
from fasterattn._core.extension import extension
from fasterattn._core.fx import leaf
from fasterattn._core.problem import STEP_BYTES, Problem

LARGEST_CODE = 127
LEAST_STEP = 2.0**-149  # added to each, so that a subnormal one is never rounded down
LARGEST_STEP = float.fromhex("0x1.020406p121")  # the greatest whose codes are all finite


@leaf
def quantize(x: Tensor) -> Tensor:
    """Rounds each row to 8 bits, for use as keys or values. No gradient passes.

    Args:
        x: `[..., E]`, of any floating dtype.

    Returns:
        uint8 `[..., E + 4]`: E signed bytes, then the little-endian float32 that they multiply. A
        row that holds NaN or infinity stands for NaN throughout.
    """
    checks.check_tensor("x", x)
    checks.check_floating("x", x)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ArgumentValueError("x", f"has shape {list(x.shape)}, expected [..., features]")
    return _in_one_pass(x) if is_readable(x) else _in_pytorch(x)


def _in_one_pass(x: Tensor) -> Tensor:
    """A step of decoding would spend longer on starting PyTorch's operators than on attention."""
    if x.dim() != 4:
        return _in_one_pass(x.reshape(1, 1, -1, x.shape[-1])).view(
            *x.shape[:-1], x.shape[-1] + STEP_BYTES
        )
    if x.dtype is not torch.float32 or x.stride(3) != 1:
        x = x.detach().float().contiguous()
    batch, heads, rows, features = x.shape
    codes = x.new_empty(batch, heads, rows, features + STEP_BYTES, dtype=torch.uint8)
    extension.quantise(x, codes)
    return codes


def _in_pytorch(x: Tensor) -> Tensor:
    x = x.detach().float()
    largest = x.abs().amax(-1, keepdim=True)
    step = (largest * (1 / LARGEST_CODE)).clamp_(max=LARGEST_STEP)
    step += largest.clamp(max=LEAST_STEP) + largest * 0  # a row of zeros keeps a step of 0
    codes = (x / step).nan_to_num_(0, 0, 0).round_().to(torch.int8)
    # Flat, since a view as another dtype asks for strides that axes of size 1 need not have.
    steps = step.flatten().view(torch.uint8).view(*x.shape[:-1], STEP_BYTES)
    return torch.cat([codes.view(torch.uint8), steps], -1)


@leaf
def dequantize(rows: Tensor) -> Tensor:
    """The numbers that rows from `quantize` stand for: float32 `[..., E]`."""
    checks.check_tensor("rows", rows)
    if rows.dtype is not torch.uint8:
        raise ArgumentTypeError("rows", f"must be uint8, as quantize gives them, got {rows.dtype}")
    check_length("rows", rows)
    steps = rows[..., -STEP_BYTES:].clone(memory_format=torch.contiguous_format)
    steps = steps.view(-1).view(torch.float32).view(*rows.shape[:-1], 1)
    return rows[..., :-STEP_BYTES].view(torch.int8) * steps


def check_length(name: str, rows: Tensor, features: int | None = None) -> None:
    """Of uint8 rows, which must stand for `features` numbers if that is given."""
    length = rows.shape[-1] if rows.dim() else 0
    if length <= STEP_BYTES or (features is not None and length != features + STEP_BYTES):
        expected = "E" if features is None else f"the query's {features} features"
        raise ArgumentValueError(
            name,
            f"has uint8 rows of {length} bytes, expected {expected} + {STEP_BYTES}, as "
            "fasterattn.quantize gives them",
        )


def widens_to(stored: torch.dtype, query: torch.dtype) -> bool:
    """Whether keys or values of the one dtype may meet a query of the other."""
    is_half = stored is torch.bfloat16 or stored is torch.float16
    return stored is query or stored is torch.uint8 or (is_half and query is torch.float32)


def check_form(
    name: str, stored: Tensor, query: torch.dtype, whose: str = "the query's dtype"
) -> None:
    if not widens_to(stored.dtype, query):
        narrower = "a 16-bit dtype, or " if query is torch.float32 else "or "
        raise TypeError(
            f"{name} is {stored.dtype}, expected {whose}, {query}, {narrower}the uint8 rows of "
            "fasterattn.quantize"
        )
    if stored.dtype is torch.uint8:
        check_length(name, stored)


def stored_as(new: Tensor, dtype: torch.dtype) -> Tensor:
    return quantize(new) if dtype is torch.uint8 else new.to(dtype)


def widened(stored: Tensor, dtype: torch.dtype) -> Tensor:
    return (dequantize(stored) if stored.dtype is torch.uint8 else stored).to(dtype)


def with_wide_operands(problem: Problem) -> Problem:
    dtype = problem.query.dtype
    return problem._replace(key=widened(problem.key, dtype), value=widened(problem.value, dtype))
