"""The case that builds its mask from a FlexAttention `mask_mod` in each call."""

from dataclasses import dataclass

import torch
from torch import Tensor

import fasterattn
from fasterattn._bench.cases import patterns
from fasterattn._bench.harness.case import OURS, Case, Contest, errors_if_right
from fasterattn.testing import _verify


@dataclass(frozen=True)
class MaskModCase(Case):
    """A window, built and then used once. It has no peer: the case is there for its memory."""

    def prepare(self, device: torch.device, backend: str) -> Contest:
        length = self.shape[2]
        operands = torch.randn(3, *self.shape, dtype=self.dtype, device=device)
        query, key, value = operands
        options = patterns.window(*self.shape[:3], length)

        def build_and_attend() -> Tensor:
            mask = fasterattn.SparseMask.from_mask_mod(
                lambda b, h, i, j: options["rule"](i, j), None, None, length, length
            )
            return fasterattn.attention(query, key, value, mask=mask.to(device), backend=backend)

        def check() -> dict[str, float]:
            rows = self.checked_rows
            given = {"query": query, "key": key, "value": value, "window": options["window"]}
            return errors_if_right(_verify.check_rows({OURS: build_and_attend()}, rows, **given))

        return Contest({OURS: build_and_attend}, check, refresh=operands.normal_)
