"""`precision` on the CPU. Its first peer is fasterattn's own exact kernel."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fasterattn._bench import peers
from fasterattn._bench.cases import patterns
from fasterattn._bench.cases.calls import AttentionCase
from fasterattn._bench.harness.case import OURS, OWN_EXACT, Case, require_right
from fasterattn._bench.peers import Call, Options
from fasterattn._core.settings import TOLERANCES, Precision
from fasterattn.testing._rule import rounded_deviation, worst_head_error

_LONG, _BERT = (1, 8, 2048, 64), (4, 12, 512, 64)
_NO_LOSS, _GAIN = (0.95, 0.95), (1.05, 1.1)


@dataclass(frozen=True)
class PrecisionCase(AttentionCase):
    """A contender's error is that of its worst head, as a share of that head's norm."""

    precision: Precision = "highest"

    def _arguments(self, device: torch.device) -> tuple[list[Tensor], Options]:
        operands, options = super()._arguments(device)
        return operands, options | (
            {"precision": self.precision} if self.precision != "highest" else {}
        )

    @torch.no_grad()
    def _check_outputs(
        self, calls: dict[str, Call], operands: list[Tensor], options: Options
    ) -> dict[str, float]:
        if self.precision == "highest":
            return super()._check_outputs(calls, operands, options)
        outputs = {name: call() for name, call in calls.items()}
        oracle = self.require_promise({OURS: outputs[OURS]}, operands, options)
        return {name: worst_head_error(output, oracle) for name, output in outputs.items()}

    def require_promise(
        self, outputs: dict[str, Tensor], operands: list[Tensor], options: Options
    ) -> Tensor:
        """Returns the output in float64."""
        query, key, value = operands
        exact = peers.own_exact(query, key, value, options)()
        query, key, value = (x.double().cpu() for x in operands)  # a GPU has no float64 kernel
        on_cpu = {n: x.cpu() if isinstance(x, Tensor) else x for n, x in options.items()}
        oracle = peers.own_exact(query, key, value, on_cpu | {"backend": None})().to(exact.device)
        require_right(
            rounded_deviation(self.precision, output, exact, oracle)._replace(name=name)
            for name, output in outputs.items()
        )
        return oracle


def _too_sharp(query: Tensor, *_: Tensor) -> None:
    query *= 1000


def _cancelling(_: Tensor, key: Tensor, value: Tensor) -> None:
    """No norm gives this away, so the guard finds it only in the output."""
    half = key.shape[2] // 2
    key[:, :, half:] = key[:, :, :half]
    value[:, :, half:] = -0.999 * value[:, :, :half]


def _both(
    family: str, shape: tuple[int, int, int, int], floors: tuple[float, float], **fields: Any
) -> list[Case]:
    """`floors` are those of AVX2."""
    fields.setdefault("peers", (OWN_EXACT, "sdpa"))
    return [
        PrecisionCase(f"{name}, {family}", shape, {OWN_EXACT: floor}, precision=name, **fields)
        for name, floor in zip(TOLERANCES, floors, strict=True)
    ]


_EVERY_PEER = OWN_EXACT, "sdpa", "sdpa-bfloat16", "openvino"
CASES: list[Case] = [
    *_both("dense", _LONG, (1.3, 1.55), peers=_EVERY_PEER),
    *_both("causal", _LONG, (1.25, 1.45), peers=_EVERY_PEER, options=patterns.causal),
    *_both("dense", _BERT, (1.2, 1.35), peers=_EVERY_PEER),
    *_both("dense", (1, 8, 2048, 128), (1.3, 1.55), peers=_EVERY_PEER),
    *_both("dense", (8, 12, 197, 64), _GAIN),
    *_both("dense", (1, 2, 8192, 64), _GAIN),
    *_both("dense", (4, 12, 512, 32), _GAIN),
    *_both("dense", (1, 8, 1000, 80), _GAIN),
    *_both("bfloat16", _LONG, _GAIN, dtype=torch.bfloat16),
    *_both("padding mask", _BERT, _GAIN, options=patterns.padding),
    *_both("T5 bias", (4, 8, 512, 64), _GAIN, options=patterns.t5_bias),
    *_both("short", (32, 12, 128, 64), _NO_LOSS),
    *_both("short and causal", (8, 12, 256, 64), _NO_LOSS, options=patterns.causal),
    *_both("tiny call", (1, 8, 1, 64), _NO_LOSS, keys=32),
    *_both("too sharp to round", _LONG, _NO_LOSS, fill=_too_sharp, peers=(OWN_EXACT,)),
    *_both("values that cancel", _LONG, _NO_LOSS, fill=_cancelling, peers=(OWN_EXACT,)),
]
