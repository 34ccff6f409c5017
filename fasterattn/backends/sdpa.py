"""Attention through torch's own SDPA, for the devices, dtypes and sizes that our kernels lack.

torch's kernels differ among themselves on rows that see nothing, on scales that are not positive
and on huge biases. None of these reaches them.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fasterattn._core import hidden
from fasterattn._core.problem import Problem, Role, fields_with, score_dtype
from fasterattn._core.torch_internals import without_function_modes
from fasterattn.backends import reference

# Of head sizes, strides and addresses, in elements. torch's memory-efficient kernel needs it, and
# that is its only one for old GPUs and large heads.
_ALIGNMENT = 8
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_NO_OBSTACLE = fields_with(Role.TORCH_SDPA | Role.BOOKKEEPING)
_LACKED = tuple(name for name in Problem._fields if name not in _NO_OBSTACLE)


def lacks(problem: Problem) -> str | None:
    """The option of `problem` that SDPA cannot express, if there is one."""
    for name in _LACKED:
        if getattr(problem, name) is not None:
            return name
    # torch's MPS kernels ignore dropout or refuse it, and its fused ones divide by 1 - p.
    if problem.dropout_p == 1:
        return "dropout_p=1"
    if problem.seed is not None and not (problem.query.is_cuda or problem.query.is_cpu):
        return "dropout on this device"
    return None


def attention(problem: Problem) -> Tensor:
    """The output of a problem that SDPA `lacks` nothing for. Dropout is torch's, not our hash."""
    problem = reference.without_cache(problem)
    if any(operand.numel() == 0 for operand in problem[:3]):
        return reference.attention(problem)[0]
    problem, causal = _without_plain_limits(problem)
    bias = _bias(problem)
    # The fused kernels want the bias in the operands' dtype, and rounding it would change scores.
    query, key, value = (x if bias is None else x.to(bias.dtype) for x in problem[:3])
    scale = problem.score_scale
    if scale < _SMALLEST_SCALE:
        query, scale = (-query, -scale) if scale < -_SMALLEST_SCALE else (query * scale, 1.0)

    mask, sees_nothing, is_spoiled = reference.visible(problem), None, None
    if bias is not None:
        mask = bias if mask is None else torch.where(mask, bias, -math.inf)
    if (causal or mask is not None) and not hidden.are_known_finite(key, value):
        is_spoiled = _rows_that_see(
            hidden.spoiled_rows(key) | hidden.spoiled_rows(value), mask, query
        )
        key, value = hidden.finite_part(key), hidden.finite_part(value)
    if bias is not None and mask is not None:
        query, mask, sees_nothing = _without_extreme_rows(query, mask)
    elif mask is not None:
        sees_nothing = ~mask.any(-1, keepdim=True)
        mask = mask | sees_nothing
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())].expand(-1, -1, -1, key.shape[2]).contiguous()

    with reference.without_autocast(query):
        output = _grouped(query, key, value, mask, problem.dropout_p, causal, scale)
    if is_spoiled is not None:
        output = output * torch.where(is_spoiled, math.nan, 1).to(output)
    if sees_nothing is not None:
        output = output.masked_fill(sees_nothing, 0)
    elif output.requires_grad:
        output = output.clone()  # torch's fused kernels save theirs, and the caller may change this
    return reference.in_query_layout(output, problem)


def _rows_that_see(keys: Tensor, mask: Tensor | None, query: Tensor) -> Tensor:
    """[B, H, L or 1, 1]: which see any of `keys` [B, Hkv, S, 1]. No mask stands for `is_causal`."""
    keys = keys.repeat_interleave(query.shape[1] // keys.shape[1], 1).to(query)
    if mask is None:
        last = torch.arange(query.shape[2], device=query.device).clamp(max=keys.shape[2] - 1)
        return keys.cumsum(2)[:, :, last] > 0
    seen = (mask if mask.dtype is torch.bool else mask != -math.inf)[(None,) * (4 - mask.dim())]
    return torch.einsum("bhls,bhsn->bhln", seen.to(query), keys) > 0


def _without_plain_limits(problem: Problem) -> tuple[Problem, bool]:
    """Drops the limits that need no L x S mask. Says whether `is_causal` must stand for one."""
    if problem.query_starts is not None:
        return problem, False
    first, last = problem.query_offset, problem.query_offset + problem.query.shape[2] - 1
    if problem.left is not None and last - problem.left <= 0:
        problem = problem._replace(left=None)
    if problem.right is None or first + problem.right >= problem.key.shape[2] - 1:
        return problem._replace(right=None), False
    others = problem.left, problem.mask, problem.tile_offsets, problem.bias, problem.alibi_slopes
    if all(other is None for other in (*others, problem.indices)) and first + problem.right == 0:
        return problem._replace(right=None), True
    return problem, False


def _bias(problem: Problem) -> Tensor | None:
    """All that is added to the scores, in the operands' dtype if that holds it exactly."""
    bias, dtype = problem.bias, problem.query.dtype
    if problem.alibi_slopes is not None:
        penalty = reference.alibi_penalty(problem)
        return -penalty if bias is None else bias.to(penalty.dtype) - penalty
    return bias if bias is None or bias.dtype is dtype else bias.to(score_dtype(dtype))


def _without_extreme_rows(query: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The query and bias to use, and the rows whose output must then be set to zero.

    A row whose largest bias is, say, -1e9 loses its dot products to rounding. torch saves one
    log-sum-exp, which loses the sum too, and gives gradients up to S times too large. Such a row
    gets the same weights from no query and a bias that peaks at 0.
    """
    row_max = bias.detach().amax(-1, keepdim=True)
    sees_nothing = row_max == -math.inf
    epsilon = torch.finfo(score_dtype(bias.dtype)).eps
    swamped = row_max.to(score_dtype(bias.dtype)).abs() * epsilon >= 2
    shifted = bias - torch.where(swamped, row_max, 0)
    return query * ~swamped, shifted.masked_fill(sees_nothing, 0), sees_nothing


def _grouped(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float,
) -> Tensor:
    """SDPA with no `enable_gqa`, which would rule out the memory-efficient kernel."""
    shape, key_heads = (*query.shape[:3], value.shape[3]), key.shape[1]
    if key_heads != shape[1]:
        if not causal and (mask is None or mask.shape[1] == mask.shape[2] == 1):
            # All rows of a group see the same keys, so they stack, and no key is copied.
            query = query.reshape(shape[0], key_heads, -1, query.shape[3])
        else:
            key, value = (x.repeat_interleave(shape[1] // key_heads, 1) for x in (key, value))
    operands = _aligned(query), _aligned(key), _aligned(value)
    output = _torch_attention(*operands, mask, dropout_p, causal, scale=scale)
    return output[..., : shape[3]].reshape(shape)


def _aligned(operand: Tensor) -> Tensor:
    """Features of zero, added at the end, change no score and no other feature of the output."""
    if missing := -operand.shape[3] % _ALIGNMENT:
        operand = functional.pad(operand, (0, missing))
    # The compiler cannot trace an offset.
    offset = 0 if torch.compiler.is_dynamo_compiling() else operand.storage_offset()
    steps = offset, *operand.stride()[:3]
    if operand.stride(3) == 1 and all(step % _ALIGNMENT == 0 for step in steps):
        return operand
    return operand.clone(memory_format=torch.contiguous_format)


def _torch_attention(*arguments: object, scale: float) -> Tensor:
    """torch's own code for the operator, even while `activate` has replaced that by ours."""
    operator = torch.ops.aten.scaled_dot_product_attention.default
    if not torch.compiler.is_dynamo_compiling():
        return operator.decompose(*arguments, scale=scale)
    # Dynamo records the operator. If that is ours, it comes back here once, outside Dynamo.
    with without_function_modes():
        return operator(*arguments, scale=scale)
