"""A case in which the user's own function takes part, once its results are found right."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fasterattn._bench import peers
from fasterattn._bench.cases.calls import OPERANDS
from fasterattn._bench.cases.precision import PrecisionCase
from fasterattn._bench.harness.case import CHECKED_ROWS, OURS, WrongResult, require_right
from fasterattn._bench.peers import Call, Options
from fasterattn._functional.normalise import describe
from fasterattn.testing import _verify
from fasterattn.testing._expected import expect, results_of
from fasterattn.testing._failures import Failure, attempting
from fasterattn.testing._faults import form_fault


@dataclass(frozen=True)
class FunctionCase(PrecisionCase):
    target: str = ""  # MODULE:NAME
    function: Callable[..., Any] = torch.nn.functional.scaled_dot_product_attention

    def _peer_calls(
        self, operands: list[Tensor], options: Options, passes: Callable[[Call], Callable]
    ) -> tuple[dict[str, Call], dict[str, str]]:
        calls, unavailable = super()._peer_calls(operands, options, passes)
        return {self.target: self._call(operands, options)} | calls, unavailable

    def _call(self, operands: list[Tensor], options: Options) -> Call:
        query, key, value = operands
        return peers.with_sdpas_signature(self.function)(query, key, value, options)

    @torch.no_grad()
    def _check_outputs(
        self, calls: dict[str, Call], operands: list[Tensor], options: Options
    ) -> dict[str, float]:
        copies = [x.clone() for x in operands]
        output = self._output(copies, options)
        if not all(map(torch.equal, copies, operands)):
            raise WrongResult(f"{self.target} changes its operands in place")
        if self.precision != "highest":
            self.require_promise({self.target: output}, operands, options)
        else:
            # If any rows are wrong, those that differ most from ours are.
            apart = (output - calls[OURS]()).abs().nan_to_num(torch.inf).amax((0, 1, 3)).cpu()
            worst = apart.topk(min(CHECKED_ROWS, len(apart))).indices
            rows = torch.cat([self.checked_rows, worst]).unique()
            given: Options = dict(zip(OPERANDS, operands, strict=True)) | peers.keywords(options)
            require_right(_verify.check_rows({self.target: output}, rows, **given))
        return super()._check_outputs(calls, operands, options)

    def check_gradients(self, device: torch.device, backend: str) -> None:
        super().check_gradients(device, backend)
        operands, options = self._smaller()._arguments(device)
        leaves = {name: x.requires_grad_() for name, x in zip(OPERANDS, operands, strict=True)}
        seeds = {"output": torch.randn_like(operands[0])}
        options.pop("backend", None)
        expected = expect(describe, leaves | peers.keywords(options), seeds)
        output = self._output(operands, options)
        found = self._attempt(lambda: results_of([output], leaves, seeds), device)
        require_right(
            expected.results[name].judge(f"{self.target}'s {name}", x) for name, x in found.items()
        )

    def _output(self, operands: list[Tensor], options: Options) -> Tensor:
        query = operands[0]
        output = self._attempt(self._call(operands, options), query.device)
        if fault := form_fault("its output", output, query.shape, query.dtype, query.device):
            raise WrongResult(f"{self.target}: {fault}")
        return output

    def _attempt(self, work: Callable[[], Any], device: torch.device) -> Any:
        try:
            with attempting(device):
                return work()
        except Failure as failure:
            raise WrongResult(f"{self.target} raised {failure}") from None
