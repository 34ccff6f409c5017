"""Attention over a sequence that is spread across processes."""

import json
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from fasterattn import backends
from fasterattn._core import checks
from fasterattn._core.settings import Precision, Settings
from fasterattn._functional.attention import Window, attention
from fasterattn._functional.normalise import autocast, describe

__all__ = ["sequence_parallel_attention"]

_NOTE_BYTES = 2048  # room for what one rank tells the others about its call
_LONGEST_ERROR = 300  # characters; JSON may spend six bytes on each


def sequence_parallel_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    causal: bool = False,
    window: Window | None = None,
    top_k: int | None = None,
    precision: Precision = "highest",
    scale: float | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    backend: str | None = None,
) -> Tensor:
    """`attention` over a sequence of which each rank holds one contiguous slice, in rank order.

    The ranks trade slices of the sequence for slices of the heads, attend over the whole sequence
    and trade back, so every option is exact. All ranks of the group must make the call, and the
    backward pass. A bad argument on any of them raises the same error on all.

    Args:
        query: `[..., H, local L, E]`. The number of ranks divides `H`. Slices may differ in length.
        key: `[..., Hkv, local S, E]`. `Hkv` divides `H`.
        value: `[..., Hkv, local S, Ev]`.
        group: The process group; the default one if None.

    Returns:
        This rank's slice of the output, `[..., H, local L, Ev]`.
    """
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(
            "sequence_parallel_attention needs a process group: call "
            "torch.distributed.init_process_group first"
        )
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("group does not include this process")
    options: dict[str, Any] = {
        "causal": causal, "window": window, **Settings(top_k, precision)._asdict(),
        "scale": scale, "softcap": softcap, "dropout_p": dropout_p,
    }  # fmt: skip
    notes = _share(_note(query, key, value, options, backend), group)
    query_lengths, key_lengths = _agree(notes)

    query = _gather_sequence(autocast(query), query_lengths, group)
    key = _gather_sequence(autocast(key), key_lengths, group)
    value = _gather_sequence(autocast(value), key_lengths, group)
    # Ranks are often seeded alike. Each takes a different draw, or their heads would drop alike.
    _skip_seeds(rank if dropout_p else 0, query.device)
    output = attention(query, key, value, **options, backend=backend)
    _skip_seeds(ranks - 1 - rank if dropout_p else 0, query.device)
    return _gather_heads(output, query_lengths, group)


def _note(
    query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], backend: str | None
) -> dict[str, Any]:
    """This rank's lengths and what must be equal on all ranks; or its error."""
    operands = {"query": query, "key": key, "value": value}
    without_dropout: dict[str, Any] = options | {"dropout_p": 0.0}  # so that no seed is drawn
    try:
        problem = describe(query, key, value, query_offset=0, **without_dropout)
        dropout_p = checks.probability("dropout_p", options["dropout_p"])
        if backend is not None:  # the default refuses nothing
            backends.choose(backend, problem)
        for name, x in operands.items():
            if x.dim() < 3:
                raise ValueError(
                    f"{name} has shape {list(x.shape)}, expected [..., heads, length, features]"
                )
    except (TypeError, ValueError) as error:
        return {"error": str(error)[:_LONGEST_ERROR], "is_type_error": isinstance(error, TypeError)}
    shared = {
        "the number of query heads": query.shape[-3],
        "the dtype": str(problem.query.dtype),
        "the visible range (causal and window)": [problem.left, problem.right],
        **Settings(problem.top_k, options["precision"])._asdict(),
        "scale": problem.scale,
        "softcap": problem.softcap,
        "dropout_p": dropout_p,
    }
    for name, x in operands.items():
        shared[f"{name}'s shape without its length"] = [*x.shape[:-2], x.shape[-1]]
        # Or else some ranks would wait in the backward pass for others that never enter it.
        shared[f"whether {name} needs a gradient"] = x.requires_grad and torch.is_grad_enabled()
        shared[f"whether {name} has a tangent"] = unpack_dual(x).tangent is not None
    return {"queries": query.shape[-2], "keys": key.shape[-2], "shared": shared}


def _share(note: dict[str, Any], group: Any) -> list[dict[str, Any]]:
    """Every rank's note. As padded JSON, it takes one collective and no unpickling."""
    device = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
    encoded = bytearray(json.dumps(note).encode().ljust(_NOTE_BYTES))
    mine = torch.frombuffer(encoded, dtype=torch.uint8).to(device)
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, mine, group)
    return [json.loads(bytes(row)) for row in torch.stack(everyone).tolist()]


def _agree(notes: list[dict[str, Any]]) -> tuple[list[int], list[int]]:
    """The ranks' query and key lengths. Reads only the notes, so all ranks raise or none does."""
    for rank, note in enumerate(notes):
        if "error" in note:
            kind = TypeError if note["is_type_error"] else ValueError
            raise kind(f"on rank {rank}: {note['error']}")
    first = notes[0]["shared"]
    for rank, note in enumerate(notes):
        for what, found in note["shared"].items():
            if found != first[what]:
                raise ValueError(
                    f"{what} must be the same on every rank, but is {first[what]} on rank 0 and "
                    f"{found} on rank {rank}"
                )
    heads = first["the number of query heads"]
    if heads % len(notes) != 0:
        raise ValueError(
            f"query has {heads} heads, which cannot be split among {len(notes)} ranks: use a "
            "group whose size divides the number of heads"
        )
    queries, keys = [note["queries"] for note in notes], [note["keys"] for note in notes]
    if first["the visible range (causal and window)"] != [None, None] and sum(queries) != sum(keys):
        raise ValueError(
            f"causal and window need as many queries as keys over all ranks, got {sum(queries)} "
            f"and {sum(keys)}"
        )
    return queries, keys


def _gather_sequence(x: Tensor, lengths: list[int], group: Any) -> Tensor:
    """`[..., H, local length, E]` to `[..., H / ranks, whole length, E]`."""
    ranks, heads = len(lengths), x.shape[-3]
    if heads % ranks != 0:  # a key or value head whose group spans ranks goes to each of them
        x = x.repeat_interleave(math.lcm(heads, ranks) // heads, -3)
    by_rank = x.unflatten(-3, (ranks, x.shape[-3] // ranks))
    rows = by_rank.movedim((-4, -2), (0, 1)).flatten(0, 1)  # [ranks * local length, ..., h, E]
    return _AllToAll.apply(rows, [x.shape[-2]] * ranks, lengths, group).movedim(0, -2)


def _gather_heads(x: Tensor, lengths: list[int], group: Any) -> Tensor:
    """The inverse of `_gather_sequence`."""
    ranks, length = len(lengths), lengths[dist.get_rank(group)]
    rows = _AllToAll.apply(x.movedim(-2, 0), lengths, [length] * ranks, group)
    tokens = rows.unflatten(0, (ranks, length)).movedim((0, 1), (-3, -4))  # [..., L, ranks, h, E]
    return tokens.flatten(-3, -2).transpose(-3, -2)


class _AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to rank `r` and gets `received[r]` from it. Gradients go back."""

    @staticmethod
    def forward(rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.sent, ctx.received, ctx.group = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, ctx.received, ctx.sent, ctx.group), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return _AllToAll.apply(tangent, ctx.sent, ctx.received, ctx.group)


def _skip_seeds(count: int, device: torch.device) -> None:
    for _ in range(count):
        torch.randint(2**62, (), device=device)
