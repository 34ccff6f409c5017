"""A step of decoding on a cache of each form, beside our own step on a float32 one."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import fasterattn
from fasterattn._bench import peers
from fasterattn._bench.harness.case import OURS, OWN_FLOAT32, Case, Contest, errors_if_right
from fasterattn._bench.peers import Call
from fasterattn._bench.peers.optional import missing_package, onnxruntime_decoding
from fasterattn._core.quantised import stored_as
from fasterattn.testing import _verify


@dataclass(frozen=True)
class StoredCase(Case):
    """Every peer reads the float32 cache. Ours is judged on the numbers that it stores."""

    key_heads: int = 8
    stored: torch.dtype = torch.float32

    def prepare(self, device: torch.device, backend: str) -> Contest:
        batch, heads, _, size = self.shape
        query = torch.randn(self.shape, device=device)
        wide = torch.randn(2, batch, self.key_heads, self.key_count, size, device=device)
        key, value = stored_as(wide, self.stored)
        calls: dict[str, Call] = {OURS: partial(fasterattn.attention, query, key, value)}
        if self.stored is not torch.float32:
            calls[OWN_FLOAT32] = partial(fasterattn.attention, query, *wide)
        calls["sdpa-folded"] = peers.folded_sdpa(query, wide[0], wide[1], {})
        if query.is_cpu and not missing_package("onnxruntime"):
            calls["onnxruntime"] = onnxruntime_decoding(query, wide[0], wide[1])

        def check() -> dict[str, float]:
            outputs = {name: call() for name, call in calls.items()}
            given: dict[str, Any] = {"rows": self.checked_rows, "query": query}
            found = _verify.check_rows({OURS: outputs.pop(OURS)}, key=key, value=value, **given)
            found += _verify.check_rows(outputs, key=wide[0], value=wide[1], **given)
            return errors_if_right(found)

        flops = 4 * batch * heads * self.key_count * size
        return Contest({**calls}, check, query.normal_, flops, key.nbytes + value.nbytes)


_FORMS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "8-bit": torch.uint8}
_FLOORS = {
    (1, 32, 1, 128): (None, 1.6, 2.2),
    (1, 24, 1, 64): (None, 1.35, 1.85),
    (1, 56, 1, 128): (None, 1.2, 1.2),
}
CASES: list[Case] = [
    StoredCase(
        f"{name} cache", shape, {OWN_FLOAT32: floor} if floor else {}, keys=32_768, stored=stored
    )
    for shape, floors in _FLOORS.items()
    for (name, stored), floor in zip(_FORMS.items(), floors, strict=True)
]
