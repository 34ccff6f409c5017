"""Cases that time one attention call."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import fasterattn
from fasterattn import _verify
from fasterattn._bench import peers
from fasterattn._bench.case import OURS, Case, Contest, errors_if_right, require_right
from fasterattn._bench.peers import Call, Options

_CHECKED_ROWS = 16
_CHECKED_GRADIENT_LENGTH = 1024  # the float64 oracle holds several L x S matrices
_MOST_COUNTED_PAIRS = 2**26


@dataclass(frozen=True)
class AttentionCase(Case):
    # The keywords of `attention`, given B, H, L and S. "rule" restates the mask for FlexAttention.
    options: Callable[[int, int, int, int], Options] = lambda *_: {}
    peers: tuple[str, ...] = ("sdpa",)
    backward: bool = False
    key_heads: int | None = None
    transposed: bool = False  # stored as [B, L, H, E], as a projection leaves them
    fill: Callable[[Tensor, Tensor, Tensor], object] | None = None  # in place of random values
    exact_scores: bool = False  # whether `fill` leaves no rounding, so that ties can be judged

    def prepare(self) -> Contest:
        operands, options = self._arguments()
        ours = {name: option for name, option in options.items() if name != "rule"}
        query, key, value = operands
        attention: Callable[..., Tensor] = fasterattn.attention
        calls: dict[str, Call] = {OURS: functools.partial(attention, *operands, **ours)}
        for name in self.peers:
            if (call := peers.PEERS[name](query, key, value, options)) is not None:
                calls[name] = call
        contenders: dict[str, Callable[[], object]] = dict(calls)
        if self.backward:
            leaves = [x for x in (*operands, options.get("bias")) if x is not None]
            seed = torch.randn_like(query)
            for leaf in leaves:
                leaf.requires_grad_()
            contenders = {n: functools.partial(_step, c, leaves, seed) for n, c in calls.items()}
        return Contest(
            contenders,
            check=lambda: self._check(calls, operands, ours),
            refresh=lambda: self._draw(operands),
            flops=self._flops(query, key, options),
            bytes=(2 * query.nbytes + key.nbytes + value.nbytes) * (3 if self.backward else 1),
        )

    def _arguments(self) -> tuple[list[Tensor], Options]:
        batch, heads, queries, size = self.shape
        key_shape = (batch, self.key_heads or heads, self.key_count, size)
        order = (0, 2, 1, 3) if self.transposed else (0, 1, 2, 3)
        operands = [
            torch.empty_permuted(shape, order, dtype=self.dtype)
            for shape in (self.shape, key_shape, key_shape)
        ]
        self._draw(operands)
        return operands, self.options(batch, heads, queries, self.key_count)

    @torch.no_grad()
    def _draw(self, operands: list[Tensor]) -> None:
        for operand in operands:
            operand.as_strided([operand.numel()], [1]).normal_()
        if self.fill is not None:
            self.fill(*operands)

    def _check(
        self, calls: dict[str, Call], operands: list[Tensor], options: Options
    ) -> dict[str, float]:
        if self.backward:
            self._check_gradients()
        if "dropout_p" in options:
            return {}  # each contender drops other weights; ours were checked with the gradients
        with torch.no_grad():
            outputs = {
                name: call()
                for name, call in calls.items()
                if "top_k" not in options or name in (OURS, "textbook")
            }
            rows = torch.linspace(0, self.shape[2] - 1, _CHECKED_ROWS).long().unique()
            given: dict[str, Any] = dict(zip(("query", "key", "value"), operands, strict=True))
            found = _verify.check_rows(outputs, rows, self.exact_scores, **given, **options)
            return errors_if_right(found)

    def _check_gradients(self) -> None:
        """On the same case with fewer heads and tokens."""
        batch, heads, queries, size = self.shape
        shape = min(batch, 2), min(heads, 2), min(queries, _CHECKED_GRADIENT_LENGTH), size
        operands, options = dataclasses.replace(self, shape=shape)._arguments()
        options.pop("rule", None)
        require_right(_verify.compare(*operands, backend="cpu", **options))

    def _flops(self, query: Tensor, key: Tensor, options: Options) -> float | None:
        batch, heads, queries, size = self.shape
        if queries * self.key_count > _MOST_COUNTED_PAIRS:
            return None
        mask = peers.visible(query, key, options)
        share = 1 if mask is None else int(mask.count_nonzero()) / mask.numel()
        scored = share * self.key_count
        kept = min(options.get("top_k", scored), scored)
        # Forward scores and sums; backward scores again, and has four products over the kept keys.
        pairs = 2 * scored + 5 * kept if self.backward else scored + kept
        return 2 * size * batch * heads * queries * pairs


def _step(call: Call, leaves: list[Tensor], output_grad: Tensor) -> object:
    return torch.autograd.grad(call(), leaves, output_grad)


@dataclass(frozen=True)
class PackedCase(Case):
    """B sequences of L / 32 to L tokens: packed for us, and padded for SDPA."""

    def prepare(self) -> Contest:
        batch, heads, longest, size = self.shape
        lengths = torch.linspace(longest // 32, longest, batch).long()[torch.randperm(batch)]
        starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        query, key, value = packed = [torch.randn(int(starts[-1]), heads, size) for _ in "qkv"]

        def padded(tokens: Tensor) -> Tensor:
            return pad_sequence(list(tokens.split(lengths.tolist())), True).transpose(1, 2)

        names = ("query", "key", "value")
        given: Any = {name: padded(x).contiguous() for name, x in zip(names, packed, strict=True)}
        mask = torch.arange(longest) < lengths[:, None, None, None]
        ours = functools.partial(fasterattn.varlen_attention, query, key, value, starts, starts)
        sdpa = peers.sdpa(**given, options={"mask": mask})

        def check() -> dict[str, float]:
            outputs, rows = {OURS: padded(ours()), "sdpa": sdpa()}, torch.arange(longest // 32)
            return errors_if_right(_verify.check_rows(outputs, rows, **given, mask=mask))

        flops = 4.0 * size * heads * int(lengths.square().sum())
        return Contest({OURS: ours, "sdpa": sdpa}, check, flops=flops, bytes=4 * query.nbytes)
