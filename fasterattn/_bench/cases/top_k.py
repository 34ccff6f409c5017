"""Top-k and listed keys on the CPU. Their first peer is fasterattn's own dense kernel."""

from functools import partial

import torch
from torch import Tensor

from fasterattn._bench.cases.activations import SMOLLM2, fill_from
from fasterattn._bench.cases.calls import AttentionCase
from fasterattn._bench.cases.patterns import fixed, listed, top_tenth
from fasterattn._bench.harness.case import OWN_DENSE, Case
from fasterattn._core.extension import extension

_HAS_VNNI = extension.has_screen() and extension.instruction_set().startswith("avx512")
_WORST_CASE = {OWN_DENSE: 0.75}
_GAINS = {OWN_DENSE: 1.0}
_LONG, _LONGER, _LONGEST = (1, 8, 2048, 64), (1, 4, 4096, 64), (1, 1, 16_384, 64)

_case = partial(AttentionCase, peers=(OWN_DENSE, "sdpa"))
_WITH_TEXTBOOK = OWN_DENSE, "sdpa", "textbook"


def _all_tied(query: Tensor, *_: Tensor) -> None:
    query.zero_()


def _often_tied(query: Tensor, key: Tensor, _: Tensor) -> None:
    query.sign_()
    key.sign_()


def _sorted(query: Tensor, key: Tensor, _: Tensor) -> None:
    query.abs_()
    key.copy_(torch.linspace(-1, 1, key.shape[2])[:, None])


def _floor(with_vnni: float, without: float) -> dict[str, float]:
    return {OWN_DENSE: with_vnni if _HAS_VNNI else without}


# fmt: off
CASES: list[Case] = [
    _case("k=32", _LONGER, _floor(3, 1.6), options=fixed(top_k=32), peers=_WITH_TEXTBOOK),
    _case("k=32, bfloat16", _LONGER, _floor(2, 1.7), options=fixed(top_k=32), dtype=torch.bfloat16),
    _case("k=64", _LONGEST, _floor(2.5, 1.5), options=fixed(top_k=64)),
    _case("k=10%", _LONG, {OWN_DENSE: 1.4}, options=top_tenth, peers=_WITH_TEXTBOOK),
    _case("k=32 forward+backward", _LONGER, {OWN_DENSE: 5}, options=fixed(top_k=32), backward=True),
    _case("64 indices", _LONGEST, {OWN_DENSE: 15}, options=listed(64)),
    _case("64 indices forward+backward", _LONGEST, {OWN_DENSE: 10}, options=listed(64),
          backward=True),
    *(_case(f"k={k}", _LONG, _GAINS, options=fixed(top_k=k)) for k in (8, 128, 400)),
    *(_case(f"k={k}", _LONG, _WORST_CASE, options=fixed(top_k=k)) for k in (680, 1024, 2047)),
    _case("k=32, all tied", _LONG, _WORST_CASE, options=fixed(top_k=32), fill=_all_tied,
          exact_scores=True),
    _case("k=32, many ties", _LONG, _GAINS, options=fixed(top_k=32), fill=_often_tied,
          exact_scores=True),
    _case("k=32, sorted", _LONG, _GAINS, options=fixed(top_k=32), fill=_sorted),
    _case("k=32, transposed", _LONG, _GAINS, options=fixed(top_k=32), transposed=True),
    _case("k=2", (64, 8, 20, 64), _WORST_CASE, options=top_tenth),
    *(_case("k=32", (1, 2**24 // n**2, n, 64), _GAINS if n > 256 else _WORST_CASE,
            options=fixed(top_k=32)) for n in (128, 256, 512, 1024)),
    *(_case("k=32", (1, 2, 4096, e), _GAINS, options=fixed(top_k=32)) for e in (32, 80, 128)),
    _case("k=64, decode", (1, 32, 1, 128), _WORST_CASE, options=fixed(top_k=64), keys=8192,
          key_heads=8),
]

ON_ACTIVATIONS: list[Case] = [
    _case(f"k={k} on SmolLM2 activations, causal", (1, 9, 4096, 64), floor, key_heads=3,
          options=fixed(top_k=k, causal=True), fill=partial(fill_from, SMOLLM2))
    for k, floor in ((32, _floor(3, 1.6)), (128, _floor(2, 1.5)))
]
# fmt: on
