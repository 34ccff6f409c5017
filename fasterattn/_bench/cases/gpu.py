"""The cases that are sized for a GPU. Floors are the project's targets on an H100.

Each suite has its most telling cases first, in case a run is cut short.
"""

from dataclasses import replace
from typing import Any

import torch

from fasterattn._bench.cases import patterns
from fasterattn._bench.cases.calls import AttentionCase, CallCase, PackedCase
from fasterattn._bench.cases.flash import PagedCase
from fasterattn._bench.harness.case import OWN_DENSE, Case
from fasterattn._bench.peers import SDPA_BACKENDS

_TOKENS, _WIDTH = 16384, 2048  # B x L, and H x E
_HEAD_SIZES = (128, 64)
_SDPA = tuple(SDPA_BACKENDS)
_ON_A_GPU: dict[str, Any] = {"for_gpu": True, "dtype": torch.bfloat16, "peers": _SDPA}
_OVER_FLASH, _OVER_EVERY_BACKEND = {"sdpa-flash": 1.1}, dict.fromkeys(_SDPA, 1.5)


def prefill(family: str, length: int = 4096, size: int = 128, **fields: Any) -> AttentionCase:
    shape = _TOKENS // length, _WIDTH // size, length, size
    return AttentionCase(family, shape, fixed_tokens=_TOKENS, **_ON_A_GPU | fields)


def decode(family: str, batch: int, keys: int, size: int = 128, **fields: Any) -> AttentionCase:
    return AttentionCase(family, (batch, 32, 1, size), keys=keys, key_heads=8, **_ON_A_GPU | fields)


def _passes(case: CallCase) -> list[Case]:
    return [
        replace(case, family=f"{case.family} forward"),
        replace(case, family=f"{case.family} forward+backward", backward=True),
    ]


def _sweep(
    families: dict[str, patterns.Pattern], lengths: tuple[int, ...], **fields: Any
) -> list[Case]:
    return [
        case
        for length in lengths
        for size in _HEAD_SIZES
        for family, options in families.items()
        for case in _passes(prefill(family, length, size, options=options, **fields))
    ]


_UNMASKED = {"dense": patterns.fixed(), "causal": patterns.causal}
DENSE: list[Case] = [
    *_sweep(_UNMASKED, (4096,), floors=_OVER_FLASH),
    *(
        prefill(f"{family} training forward", size=size, options=options, floors=_OVER_FLASH,
                training=True)
        for size in _HEAD_SIZES
        for family, options in _UNMASKED.items()
    ),
    *_sweep(_UNMASKED, (1024, 16384, 8192, 2048), floors=_OVER_FLASH),
]  # fmt: skip

# Bool tensors, so that their classification is timed too.
MASKS = _sweep(
    {
        "padding mask": patterns.key_padding,
        "window of 256 as a mask": patterns.window_tensor,
        "documents mask": patterns.documents,
    },
    (4096, 1024, 16384),
    floors=_OVER_EVERY_BACKEND,
)

_DECODERS = ("sdpa", *_SDPA)
_CLOCKS: dict[str, dict[str, Any]] = {
    "wall clock": {"floors": dict.fromkeys(_DECODERS, 1.0)},
    "graph replay": {"replayed": True},
}
DECODE: list[Case] = [
    decode(f"decode, {clock}", batch, keys, peers=(*_DECODERS, "sdpa-folded"), **fields)
    for batch, keys in ((1, 4096), (1, 32768), (16, 4096), (64, 1024))
    for clock, fields in _CLOCKS.items()
]

# No target is set for these: what a page lookup costs is not known until it is timed.
PAGED: list[Case] = [
    PagedCase(f"paged decode, {lengths}, {clock}", (batch, 32, 1, 128), keys=keys, for_gpu=True,
              dtype=torch.bfloat16, replayed=clock == "graph replay", is_uneven=lengths == "uneven")
    for batch, keys, lengths in ((16, 4096, "even"), (16, 4096, "uneven"), (1, 32768, "even"))
    for clock in _CLOCKS
]  # fmt: skip

TOP_K: list[Case] = [
    replace(case, floors={"textbook": 8.0})
    if (case.family, case.key_count) == ("top 64 forward", 8192)
    else case
    for case in _sweep(
        {"top 64": patterns.top_64, "top 10%": patterns.top_tenth},
        (8192, 4096, 1024),
        peers=("textbook", OWN_DENSE),
        floors={"textbook": 4.0},
    )
    # Past 4k the textbook's backward pass takes too long, and then too much memory.
    if case.shape[2] <= 4096 or not case.family.endswith("backward")
]

# No target is set for these: what a gather costs beside a product is not known until it is timed.
_BESIDE_DENSE: dict[str, Any] = {"peers": (OWN_DENSE,)}
INDICES: list[Case] = [
    *_sweep({"indices, 64 for each head": patterns.listed(64)}, (16384, 4096), **_BESIDE_DENSE),
    *_sweep(
        {
            "indices, 512 for all heads": patterns.listed(512, lists=1),
            "indices, 8 blocks of 64 for all heads": patterns.listed(8, lists=1, block_size=64),
        },
        (16384,), key_heads=1, **_BESIDE_DENSE,
    ),
    decode("indices, decode on 2,048", 16, 32768, options=patterns.listed(2048, lists=1),
           replayed=True, **_BESIDE_DENSE),
]  # fmt: skip

VARIANTS: list[Case] = [
    case
    for variant in (
        prefill("grouped causal", options=patterns.causal, key_heads=4),
        prefill("window of 256", options=patterns.window, floors=_OVER_EVERY_BACKEND),
        prefill("documents SparseMask", options=patterns.sparse_documents,
                floors=_OVER_EVERY_BACKEND),
        prefill("Longformer", options=patterns.longformer),
        PackedCase("packed batch", (8, 16, 4096, 128), **_ON_A_GPU),
        *(prefill("float32 causal", size=size, options=patterns.causal, dtype=torch.float32)
          for size in _HEAD_SIZES),
    )
    for case in _passes(variant)
]  # fmt: skip

# Each of these peers takes seconds to compile, so they get one shape.
_FLEX = ("flex",)
COMPILED: list[Case] = [
    prefill("causal forward, compiled peer", options=patterns.causal, peers=_FLEX),
    prefill("top 64 forward, compiled peer", options=patterns.top_64, peers=("textbook-compiled",)),
    prefill("documents mask forward, compiled peer", options=patterns.documents, peers=_FLEX),
    prefill("window of 256 forward, compiled peer", options=patterns.window, peers=_FLEX),
    prefill("causal forward+backward, compiled peer", options=patterns.causal, peers=_FLEX,
            backward=True),
]  # fmt: skip

CORE = [case for case in (*DENSE, *MASKS, *DECODE, *TOP_K) if case.key_count == 4096]
