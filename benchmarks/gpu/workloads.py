"""The GPU benchmark's cases and targets, and how one is set up and timed."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

TOKENS, WIDTH = 16384, 2048  # B x N, and H x E
LENGTHS = (4096, 1024, 16384, 8192, 2048)  # most telling first, in case time runs out
HEAD_SIZES = (128, 64)
WINDOW, DOCUMENTS = 256, 8
SDPA = ("sdpa-flash", "sdpa-cudnn", "sdpa-efficient")

Rule = Callable[[Tensor, Tensor, Tensor], Tensor]  # whether batch b's query i sees key j


@dataclass(frozen=True)
class Workload:
    family: str
    shape: tuple[int, int, int, int]  # B, H, L, E
    peers: tuple[str, ...] = SDPA
    targets: Mapping[str, float] = field(default_factory=dict)  # least speed-up over each peer
    backward: bool = True
    cache: tuple[int, int] | None = None  # key heads and keys, if they are not H and L
    dtype: torch.dtype = torch.bfloat16

    def tiny(self) -> "Workload":
        """The same path through the kernels, at a size that the interpreter can do."""
        queries = 24 if self.cache is None else 1
        return replace(self, shape=(1, 2, queries, self.shape[3]), cache=self.cache and (1, 40))

    def operands(self, device: str) -> list[Tensor]:
        batch, heads, length, size = self.shape
        key_shape = (batch, *(self.cache or (heads, length)), size)
        return [
            torch.randn(shape, device=device, dtype=self.dtype)
            for shape in (self.shape, key_shape, key_shape)
        ]

    def rule(self, device: str) -> Rule | None:
        batch, _, length, _ = self.shape
        # The middles of equal steps from 25% to 100%, so that the mean is the same for any batch.
        ends = (length * (0.25 + 0.75 * (torch.arange(batch, device=device) + 0.5) / batch)).long()
        document = length // DOCUMENTS
        rules: dict[str, Rule] = {
            "causal": lambda b, i, j: j <= i,
            "padding": lambda b, i, j: j < ends[b],
            "window": lambda b, i, j: (j <= i) & (j > i - WINDOW),
            "documents": lambda b, i, j: i // document == j // document,
        }
        return rules.get(self.family)

    def mask(self, device: str) -> Tensor | None:
        """bool, at rank 4, with size 1 along each axis that the rule ignores."""
        rule = self.rule(device)
        if rule is None:
            return None
        batches, tokens = (torch.arange(self.shape[axis], device=device) for axis in (0, 2))
        return rule(batches.view(-1, 1, 1, 1), tokens.view(1, 1, -1, 1), tokens.view(1, 1, 1, -1))

    def options(self, device: str) -> dict[str, Any]:
        """The keywords of `fasterattn.attention`."""
        if self.family == "causal":
            return {"causal": True}
        if self.family.startswith("top"):
            length = self.shape[2]
            return {"top_k": length // 10 if self.family == "top 10%" else min(64, length // 2)}
        mask = self.mask(device)
        return {} if mask is None else {"mask": mask}

    def flops(self, device: str) -> float:
        """Of a forward pass, over the visible pairs. A backward pass counts 2.5 times as many."""
        batch, heads, length, size = self.shape
        mask = self.mask(device)
        share = 1.0 if mask is None else int(mask.count_nonzero()) / mask.numel()
        return 4 * batch * heads * length * (self.cache or (0, length))[1] * size * share


def shape(length: int, size: int) -> tuple[int, int, int, int]:
    return TOKENS // length, WIDTH // size, length, size


def _sweep(families: tuple[str, ...], **fields: Any) -> list[Workload]:
    return [
        Workload(family, shape(length, size), **fields)
        for length in LENGTHS
        for size in HEAD_SIZES
        for family in families
    ]


SECTIONS = {
    "dense": _sweep(("plain", "causal"), targets={"sdpa-flash": 1.0}),
    "masks": _sweep(("padding", "window", "documents"), targets=dict.fromkeys(SDPA, 1.5)),
    "top_k": [
        # Past 4k the textbook's backward pass takes too long, and then too much memory.
        replace(case, backward=case.shape[2] <= 4096)
        for case in _sweep(("top 64", "top 10%"), peers=("textbook",), targets={"textbook": 4.0})
    ],
    "decode": [
        Workload("decode", (batch, 32, 1, 128), backward=False, cache=(8, keys))
        for batch, keys in ((1, 32768), (1, 4096), (16, 4096), (64, 1024))
    ],
    # Each of these peers takes seconds to compile, so they get one shape.
    "compiled": [
        Workload("causal", shape(4096, 128), ("flex",)),
        Workload("top 64", shape(4096, 128), ("textbook-compiled",), backward=False),
        *(Workload(name, shape(4096, 128), ("flex",)) for name in ("documents", "window", "plain")),
    ],
}


def timed_pass(call: Callable[[], Tensor], operands: list[Tensor], backward: bool) -> float:
    """The median seconds of `call`, or of its backward pass alone."""
    for operand in operands:
        operand.requires_grad_(backward)
    if not backward:
        return _seconds(call, operands[0])
    output = call()
    seed = torch.randn_like(output)
    return _seconds(lambda: torch.autograd.grad(output, operands, seed, retain_graph=True), seed)


def _seconds(call: Callable[[], object], like: Tensor) -> float:
    if like.is_cuda:
        from triton.testing import do_bench

        return do_bench(call, warmup=10, rep=50, return_mode="median") / 1e3
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
