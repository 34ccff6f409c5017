"""Cases that time one attention call."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import fasterattn
from fasterattn._bench import peers
from fasterattn._bench.cases import patterns
from fasterattn._bench.harness.case import (
    CHECKED_ROWS,
    OURS,
    Case,
    Contest,
    errors_if_right,
    require_right,
)
from fasterattn._bench.peers import Call, Options
from fasterattn._bench.peers.optional import OPTIONAL, missing_package
from fasterattn._core.messages import first_line
from fasterattn.testing import _verify

_CHECKED_GRADIENT_LENGTH = 1024  # the float64 oracle holds several L x S matrices
_CHECKED_GRADIENT_KEYS, _CHECKED_GRADIENT_GROUP = 4096, 4
_MOST_COUNTED_PAIRS = 2**28
OPERANDS = ("query", "key", "value")


@dataclass(frozen=True)
class CallCase(Case):
    peers: tuple[str, ...] = ("sdpa",)
    backward: bool = False  # time forward and backward together
    training: bool = False  # time a forward pass alone, which saves what backward would need

    @property
    def with_gradients(self) -> bool:
        return self.backward or self.training

    def _passes(self, operands: list[Tensor], options: Options) -> Callable[[Call], Callable]:
        """A function that turns an attention call on `operands` into the work to time."""
        learns_bias = "bias" in options and "fixed_bias" not in options
        leaves = [*operands, options["bias"]] if learns_bias else operands
        for leaf in leaves:
            leaf.requires_grad_(self.with_gradients)
        if not self.backward:
            return lambda call: call
        seed = torch.randn_like(operands[0])
        return lambda call: lambda: torch.autograd.grad(call(), leaves, seed)

    def _peer_calls(
        self, operands: list[Tensor], options: Options, passes: Callable[[Call], Callable]
    ) -> tuple[dict[str, Call], dict[str, str]]:
        """The peers that can run this case, and why each other one cannot."""
        calls, unavailable = {}, {}
        query, key, value = operands
        for name in self.peers:
            if name in OPTIONAL and (not query.is_cpu or missing_package(name)):
                continue
            try:
                with peers.forced_backend(name), warnings.catch_warnings():
                    warnings.simplefilter("ignore", UserWarning)  # SDPA refuses at great length
                    call = (peers.PEERS | OPTIONAL)[name](query, key, value, options)
                    passes(call)()
                calls[name] = call
            # It has no kernel for this, runs out of memory, or was built for another torch.
            except (RuntimeError, ImportError, AttributeError, OSError) as error:
                if name not in OPTIONAL and not isinstance(error, RuntimeError):
                    raise
                unavailable[name] = first_line(error)
        return calls, unavailable

    def _flops(self, scored: float, kept: float) -> float:
        """From the numbers of query and key pairs, over all heads."""
        # Forward scores and sums; backward scores again, and has four products over the kept keys.
        return 2 * self.shape[3] * (2 * scored + 5 * kept if self.backward else scored + kept)


@torch.no_grad()
def _outputs(calls: dict[str, Call]) -> dict[str, Tensor]:
    outputs = {}
    for name, call in calls.items():
        with peers.forced_backend(name):
            outputs[name] = call()
    return outputs


@dataclass(frozen=True)
class AttentionCase(CallCase):
    options: patterns.Pattern = lambda *_: {}
    key_heads: int | None = None
    transposed: bool = False  # stored as [B, L, H, E], as a projection leaves them
    fill: Callable[[Tensor, Tensor, Tensor], object] | None = None  # in place of random values
    exact_scores: bool = False  # whether `fill` leaves no rounding, so that ties can be judged

    def prepare(self, device: torch.device, backend: str) -> Contest:
        operands, options = self._arguments(device)
        if backend != "cpu":  # which is certain anyway, and a keyword shows in the shortest calls
            options["backend"] = backend
        query, key, value = operands
        passes = self._passes(operands, options)
        others, unavailable = self._peer_calls(operands, options, passes)
        calls = {OURS: peers.own(query, key, value, options), **others}

        def check() -> dict[str, float]:
            if self.with_gradients:
                self.check_gradients(device, backend)
            return self._check_outputs(calls, operands, options)

        return Contest(
            {name: passes(call) for name, call in calls.items()},
            check,
            refresh=lambda: self._draw(operands),
            flops=self._visible_flops(query, key, options),
            bytes=(2 * query.nbytes + key.nbytes + value.nbytes) * (3 if self.backward else 1),
            has_limit=not options.keys() & {"top_k", "indices", "precision"},
            unavailable=unavailable,
            around=peers.forced_backend,
        )

    def check_gradients(self, device: torch.device, backend: str) -> None:
        """And the whole output."""
        operands, options = self._smaller()._arguments(device)
        options = peers.keywords(options) | {"return_lse": False}  # the kernels that are timed
        require_right(_verify.compare(*operands, backend=backend, **options))

    def _smaller(self) -> "AttentionCase":
        """The same case with fewer heads and tokens."""
        batch, heads, queries, size = self.shape
        group = min(heads // (self.key_heads or heads), _CHECKED_GRADIENT_GROUP)
        heads = min(self.key_heads or heads, 2) * group
        shape = min(batch, 2), heads, min(queries, _CHECKED_GRADIENT_LENGTH), size
        keys = self.keys and min(self.keys, _CHECKED_GRADIENT_KEYS)
        return dataclasses.replace(self, shape=shape, keys=keys, key_heads=heads // group)

    def _arguments(self, device: torch.device) -> tuple[list[Tensor], Options]:
        batch, heads, queries, size = self.shape
        key_shape = (batch, self.key_heads or heads, self.key_count, size)
        order = (0, 2, 1, 3) if self.transposed else (0, 1, 2, 3)
        operands = [
            torch.empty_permuted(shape, order, dtype=self.dtype, device=device)
            for shape in (self.shape, key_shape, key_shape)
        ]
        self._draw(operands)
        with device:
            options = self.options(batch, heads, queries, self.key_count)
        if "mask" in options:
            options["mask"] = options["mask"].to(device)  # a SparseMask is built on the CPU
        return operands, options

    @torch.no_grad()
    def _draw(self, operands: list[Tensor]) -> None:
        for operand in operands:
            operand.as_strided([operand.numel()], [1]).normal_()
        if self.fill is not None:
            self.fill(*operands)

    @torch.no_grad()
    def _check_outputs(
        self, calls: dict[str, Call], operands: list[Tensor], options: Options
    ) -> dict[str, float]:
        if "dropout_p" in options:
            return {}  # each contender drops other weights; ours were checked with the gradients
        if "top_k" in options or "indices" in options:
            calls = {n: c for n, c in calls.items() if n == OURS or n.startswith("textbook")}
        rows = self.checked_rows
        given: dict[str, Any] = dict(zip(OPERANDS, operands, strict=True))
        given |= peers.keywords(options)
        return errors_if_right(
            _verify.check_rows(_outputs(calls), rows, self.exact_scores, **given)
        )

    def _visible_flops(self, query: Tensor, key: Tensor, options: Options) -> float | None:
        batch, heads, queries, _ = self.shape
        if "indices" in options:
            listed = int((options["indices"] >= 0).sum()) * options.get("index_block_size", 1)
            pairs = listed * batch * heads * queries / options["indices"].shape[:-1].numel()
            return self._flops(pairs, pairs)
        is_combined = "mask" in options and ("causal" in options or "window" in options)
        if queries * self.key_count * (batch if is_combined else 1) > _MOST_COUNTED_PAIRS:
            return None
        mask = peers.visible(query, key, options)
        scored = self.key_count * (1 if mask is None else int(mask.count_nonzero()) / mask.numel())
        return (
            batch * heads * queries * self._flops(scored, min(options.get("top_k", scored), scored))
        )


@dataclass(frozen=True)
class PackedCase(CallCase):
    """B sequences of L / 32 to L tokens: packed for us, and padded for the peers."""

    def prepare(self, device: torch.device, backend: str) -> Contest:
        _, heads, longest, _ = self.shape
        lengths, starts, packed = self._batch(device)

        def padded(tokens: Tensor) -> Tensor:
            return pad_sequence(list(tokens.split(lengths)), True).transpose(1, 2)

        operands = [padded(x).contiguous() for x in packed]
        options = {"mask": torch.arange(longest, device=device) < starts.diff().view(-1, 1, 1, 1)}
        passes = self._passes(operands, options)
        others, unavailable = self._peer_calls(operands, options, passes)
        query, key, value = packed
        ours = functools.partial(
            fasterattn.varlen_attention, query, key, value, starts, starts,
            max_seqlen_q=longest, max_seqlen_k=longest, backend=backend,
        )  # fmt: skip

        def check() -> dict[str, float]:
            if self.with_gradients:
                self._check_gradients(device, backend)
            outputs = _outputs({OURS: lambda: padded(ours()), **others})
            given: dict[str, Any] = dict(zip(OPERANDS, operands, strict=True)) | options
            rows = torch.arange(min(*lengths, 2 * CHECKED_ROWS))
            with torch.no_grad():
                return errors_if_right(_verify.check_rows(outputs, rows, **given))

        pairs = heads * sum(length**2 for length in lengths)
        return Contest(
            {OURS: self._passes(packed, {})(ours), **{n: passes(c) for n, c in others.items()}},
            check,
            flops=self._flops(pairs, pairs),
            bytes=4 * packed[0].nbytes * (3 if self.backward else 1),
            unavailable=unavailable,
            around=peers.forced_backend,
        )

    def _batch(self, device: torch.device) -> tuple[list[int], Tensor, list[Tensor]]:
        """The lengths, their offsets, and the operands [tokens, H, E]."""
        batch, heads, longest, size = self.shape
        lengths = torch.linspace(longest // 32, longest, batch).long()[torch.randperm(batch)]
        starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        shape = int(starts[-1]), heads, size
        packed = [torch.randn(shape, dtype=self.dtype, device=device) for _ in OPERANDS]
        return lengths.tolist(), starts.to(device), packed

    def _check_gradients(self, device: torch.device, backend: str) -> None:
        batch, heads, longest, size = self.shape
        shape = min(batch, 3), min(heads, 2), min(longest, _CHECKED_GRADIENT_LENGTH), size
        _, starts, packed = dataclasses.replace(self, shape=shape)._batch(device)
        operands = (x.transpose(0, 1)[None] for x in packed)
        options: Options = {"cu_seqlens": (starts, starts), "return_lse": False}
        require_right(_verify.compare(*operands, backend=backend, **options))
