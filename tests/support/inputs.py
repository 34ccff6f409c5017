"""Operands for the tests."""

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def operands(
    queries=70, keys=None, *, batch=1, heads=2, key_heads=None, size=16, value_size=None,
    dtype=torch.float32, integers=False,
):  # fmt: skip
    """Query, key and value. With `integers`, scores are exact in any order, and full of ties."""
    keys = queries if keys is None else keys
    key_heads = heads if key_heads is None else key_heads
    draw = (lambda *shape: torch.randint(-2, 3, shape)) if integers else torch.randn
    return (
        draw(batch, heads, queries, size).to(dtype),
        draw(batch, key_heads, keys, size).to(dtype),
        torch.randn(batch, key_heads, keys, size if value_size is None else value_size).to(dtype),
    )


def offsets(*lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def with_gaps(tensor, axis=-1):
    """The same values at every second place along `axis`, with NaN between them."""
    spread = torch.stack([tensor, torch.full_like(tensor, torch.nan)], dim=axis % tensor.dim() + 1)
    return spread.select(axis % tensor.dim() + 1, 0)


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def some_indices(*shape, blocks, padding=0.2, dtype=torch.int32):
    """[*shape]: distinct entries below `blocks` in any order, with a share of -1 among them."""
    entries = torch.rand(*shape[:-1], max(blocks, shape[-1])).argsort()[..., : shape[-1]]
    return entries.masked_fill((entries >= blocks) | (torch.rand(shape) < padding), -1).to(dtype)
