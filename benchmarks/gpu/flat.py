"""The least host work that attention in Triton usually takes: no checks, and flat arguments.

The kernels have the parameters of a minimal implementation and no body, as only launches are timed.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _KEYS = 128, 64


@triton.jit
def _forward(
    query, key, value, output, lse, q_batch, q_head, q_row, k_batch, k_head, k_row, heads,
    queries, keys, scale, size: tl.constexpr, rows: tl.constexpr, columns: tl.constexpr,
):  # fmt: skip
    pass


@triton.jit
def _backward(
    query, key, value, output, output_grad, lse, delta, first_grad, second_grad, q_batch, q_head,
    q_row, k_batch, k_head, k_row, heads, queries, keys, scale, size: tl.constexpr,
    rows: tl.constexpr, columns: tl.constexpr,
):  # fmt: skip
    pass


def _numbers(query: Tensor, key: Tensor) -> tuple[Any, ...]:
    _, heads, queries, size = query.shape
    sizes = heads, queries, key.shape[2], size**-0.5, size, _ROWS, _KEYS
    return *query.stride()[:3], *key.stride()[:3], *sizes


def forward(query: Tensor, key: Tensor, value: Tensor, lse: Tensor | None = None) -> Tensor:
    output, (batch, heads, queries, _) = torch.empty_like(query), query.shape
    grid = -(-queries // _ROWS), batch * heads
    _forward[grid](query, key, value, output, lse, *_numbers(query, key), num_warps=4)
    return output


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        lse = query.new_empty(query.shape[:3], dtype=torch.float32)
        output = forward(query, key, value, lse)
        ctx.save_for_backward(query, key, value, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        grads = torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
        given = query, key, value, output, output_grad, lse, torch.empty_like(lse)
        numbers, (batch, heads, queries, _) = _numbers(query, key), query.shape
        grid = -(-queries // _ROWS), batch * heads
        _backward[grid](*given, grads[0], None, *numbers, num_warps=4)
        _backward[grid](*given, grads[1], grads[2], *numbers, num_warps=4)
        return grads
