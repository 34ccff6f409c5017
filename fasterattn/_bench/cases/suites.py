"""Every case, by suite. Floors are reported, never asserted; those here are for 2 CPU threads."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fasterattn._bench.cases import (
    caches,
    derivatives,
    flash,
    gpu,
    models,
    precision,
    top_k,
)
from fasterattn._bench.cases.calls import AttentionCase, PackedCase
from fasterattn._bench.cases.mask_mods import MaskModCase
from fasterattn._bench.cases.modules import LayerCase, MultiheadCase, WeightsCase
from fasterattn._bench.cases.patterns import (
    additive,
    bias,
    causal,
    fixed,
    key_padding,
    longformer,
    padding,
    random_mask,
    t5_bias,
    top_tenth,
    window,
    window_tensor,
)
from fasterattn._bench.harness.case import OWN_DENSE, OWN_INFINITE, Case
from fasterattn._bench.peers.optional import OPTIONAL
from fasterattn._core.extension import extension

BERT, LONG, LONGER, T5 = (4, 12, 512, 64), (1, 8, 2048, 64), (1, 4, 4096, 64), (4, 8, 512, 64)
UNFUSED = ("sdpa", "textbook")
BESIDE_DENSE = (OWN_DENSE, *UNFUSED)
EVERY_PEER = (*UNFUSED, "flex", *OPTIONAL)
FUSED = ("sdpa", "openvino", "zentorch")  # those that take masks and 16-bit operands
_BF16_FLOORS = dict.fromkeys(FUSED, 1.2) if extension.instruction_set() == "avx512_bf16" else {}

_dense = partial(AttentionCase, "dense forward")
_causal_case = partial(AttentionCase, "causal forward", options=causal)
_top = partial(AttentionCase, "top 10% forward", options=top_tenth, peers=BESIDE_DENSE)
_training = partial(AttentionCase, backward=True, peers=UNFUSED)

# fmt: off
CORE: list[AttentionCase] = [
    _dense((32, 12, 128, 64), {"sdpa": 1.7}, peers=EVERY_PEER),
    _dense(BERT, {"sdpa": 1.35}, peers=EVERY_PEER),
    _dense(LONG, {"sdpa": 1.35}, peers=EVERY_PEER),
    _dense((1, 8, 2048, 128), {"sdpa": 1.1}, peers=EVERY_PEER),
    _causal_case(BERT, {"sdpa": 1.8}, peers=EVERY_PEER),
    _causal_case(LONG, {"sdpa": 1.8}, peers=EVERY_PEER),
    AttentionCase("padding mask", BERT, {"sdpa": 2.0}, options=padding,
                  peers=(*FUSED, "textbook")),
    AttentionCase("window of 256", LONGER, {"sdpa": 12, "flex": 3}, peers=("sdpa", "flex"),
                  options=window),
    AttentionCase("window of 256 as a mask", LONGER, {"sdpa": 8, "flex": 3},
                  peers=("sdpa", "flex"), options=window_tensor),
    AttentionCase("T5 bias", T5, {"sdpa": 1.3}, options=t5_bias, peers=(*FUSED, "textbook")),
    AttentionCase("bfloat16 forward", BERT, {"sdpa": 1.3}, dtype=torch.bfloat16, peers=FUSED),
    AttentionCase("bfloat16 forward", LONG, _BF16_FLOORS, dtype=torch.bfloat16, peers=FUSED),
    AttentionCase("float16 forward", BERT, {"sdpa": 1.3}, dtype=torch.float16),
    _training("dense forward+backward", BERT, {"sdpa": 1.25}),
    _training("dense forward+backward", LONG, {"sdpa": 1.0}),
    _training("causal forward+backward", BERT, {"sdpa": 1.8}, options=causal),
    _training("causal forward+backward", LONG, {"sdpa": 1.0}, options=causal),
    _training("dropout forward+backward", BERT, {"sdpa": 4}, options=fixed(dropout_p=0.1)),
    _training("learned bias forward+backward", T5, {"sdpa": 2}, options=bias),
    AttentionCase("bfloat16 forward+backward", BERT, dtype=torch.bfloat16, backward=True),
    AttentionCase("decode, 8 key heads", (1, 32, 1, 128), {"sdpa": 2.5, "sdpa-folded": 1.1},
                  keys=8192, key_heads=8, peers=("sdpa", "sdpa-folded")),
    AttentionCase("tiny call", (1, 8, 1, 64), {"sdpa": 1.0}, keys=32, peers=UNFUSED),
    _top(BERT, {"textbook": 8}),
    _top(LONG, {"sdpa": 1.4, "textbook": 15}),
    AttentionCase("top 32 forward", LONGER, {"sdpa": 1.7}, options=fixed(top_k=32),
                  peers=BESIDE_DENSE),
    _training("top 10% forward+backward", LONG, {"sdpa": 1.3, "textbook": 10}, options=top_tenth,
              peers=BESIDE_DENSE),
]

QUICK: list[AttentionCase] = [
    replace(case, peers=tuple(name for name in case.peers if name not in ("flex", *OPTIONAL)))
    for case in CORE
    if case.shape in (BERT, LONG) and (case.shape == BERT or not case.backward)
    and case.dtype is torch.float32
]

# For a run with both sides held to AVX2. The optional peers are not.
AVX2: list[AttentionCase] = [
    replace(case, family=f"AVX2 {case.family}", floors={"sdpa": 1.1},
            peers=tuple(name for name in case.peers if name in (OWN_DENSE, "sdpa")))
    for case in CORE
]

MKL = [replace(case, family=f"MKL {case.family}", best_mkl=True) for case in CORE]

_NO_CLIFF = {"sdpa": 0.9}
SWEEP: list[AttentionCase] = [
    *(AttentionCase("length", (1, 8, n, 64), _NO_CLIFF)
      for n in (1, 2, 3, 7, 17, 33, 65, 127, 257, 1001, 3001)),
    *(AttentionCase("short batch", (64, 8, n, 64), _NO_CLIFF) for n in (1, 5, 16, 49)),
    *(AttentionCase("few queries", (1, 8, n, 64), _NO_CLIFF, keys=8192)
      for n in (1, 2, 4, 5, 8, 16, 32)),
    *(AttentionCase("few keys", (1, 8, 4096, 64), _NO_CLIFF, keys=n) for n in (1, 8, 77)),
    *(AttentionCase("head size", (1, 8, 1024, e), _NO_CLIFF)
      for e in (16, 24, 32, 40, 80, 96, 160, 256)),
    *(AttentionCase("one head", (1, 1, n, 64), _NO_CLIFF) for n in (100, 512, 8192)),
    AttentionCase("one head", (1, 1, 8, 64), _NO_CLIFF, keys=8192),
    *(AttentionCase("transposed", shape, _NO_CLIFF, transposed=True)
      for shape in (BERT, (1, 16, 2048, 64))),
    AttentionCase("transposed", (1, 16, 1, 64), _NO_CLIFF, keys=4096, transposed=True),
    AttentionCase("random mask", BERT, _NO_CLIFF, options=random_mask),
    AttentionCase("float64", (1, 8, 1024, 64), _NO_CLIFF, dtype=torch.float64),
    *(AttentionCase("length forward+backward", shape, _NO_CLIFF, backward=True)
      for shape in ((1, 8, 17, 64), (64, 8, 16, 64), (1, 8, 127, 64), (1, 1, 4096, 64),
                    (1, 3, 1024, 256))),
]

SCALING: list[AttentionCase] = [
    make((1, 2, length, 64))
    for make in (partial(_dense, peers=UNFUSED), _top)
    for length in (256, 512, 1024, 2048, 4096, 8192)
]

LONG_INPUTS: list[Case] = [
    PackedCase("packed batch", (32, 8, 1024, 64), {"sdpa": 2}),
    AttentionCase("Longformer", (1, 4, 8192, 64), {"sdpa": 8, "flex": 2}, options=longformer,
                  peers=("sdpa", "flex")),
    MaskModCase("window from a mask_mod", (1, 1, 32_768, 64)),  # in under 300 MB
    *(AttentionCase("Longformer forward+backward", (1, 1, n, 64), options=longformer, peers=(),
                    backward=True) for n in (13_107, 131_072)),
    _training("dropout forward+backward", (1, 1, 32_768, 64), peers=(),
              options=fixed(dropout_p=0.1)),
    _training("top 10% forward+backward", (1, 1, 32_768, 64), peers=(OWN_DENSE,),
              options=top_tenth),  # in under 200 MB
]

_FILLS = {"finfo.min": torch.finfo(torch.float32).min, "-1e9": -1e9}
_additive_mask = partial(AttentionCase, floors={OWN_INFINITE: 0.85}, peers=(OWN_INFINITE, "sdpa"))
_TINY_CALLS: dict[str, dict[str, Any]] = {
    " with a mask": {"options": key_padding},
    " with a bias": {"options": bias},
    " forward+backward": {"backward": True},
}
_tiny = partial(AttentionCase, floors={"sdpa": 1.0})
AS_MODELS_CALL: list[Case] = [
    *(_additive_mask(f"{name} mask of {fill}{passes}", shape,
                     options=additive(pattern, _FILLS[fill]), backward=bool(passes))
      for name, shape, pattern, fill in (
          ("causal", LONG, causal, "finfo.min"), ("causal", BERT, causal, "-1e9"),
          ("padding", BERT, padding, "finfo.min"),
          ("key padding", (32, 12, 128, 64), key_padding, "-1e9"))
      for passes in ("", " forward+backward")),
    *(_tiny(f"tiny call{name}", (1, 8, queries, 64), keys=keys, **settings)
      for queries, keys in ((1, 32), (16, None))
      for name, settings in _TINY_CALLS.items()),
]

MODULES: list[Case] = [
    WeightsCase("masked_self_attention", T5, {"textbook": 1.0}),
    MultiheadCase("MultiheadAttention inference", T5, {"torch.nn": 1.0}),
    MultiheadCase("MultiheadAttention training", T5, {"torch.nn": 1.0}, training=True),
    *(LayerCase(f"{kind}Layer {mode}", T5, {"textbook": 1.0}, decoder=kind == "Decoder",
                training=mode == "training")
      for kind in ("Encoder", "Decoder") for mode in ("inference", "training")),
]
# fmt: on

SUITES: dict[str, list[Case]] = {
    "quick": [*QUICK],
    "core": [*CORE],
    "avx2": [*AVX2],
    "mkl": [*MKL],
    "sweep": [*SWEEP],
    "scaling": [*SCALING],
    "precision": precision.CASES,
    "precision-models": models.APPROXIMATE,
    "top-k": top_k.CASES,
    "calls": AS_MODELS_CALL,
    "long": LONG_INPUTS,
    "derivatives": derivatives.CASES,
    "flash": flash.CASES,
    "caches": caches.CASES,
    "cache-models": models.ON_CACHES,
    "modules": MODULES,
    "models": models.EXACT,
    "unpadded-models": models.UNPADDED,
    "gpu-core": gpu.CORE,
    "gpu-dense": gpu.DENSE,
    "gpu-masks": gpu.MASKS,
    "gpu-decode": [*gpu.DECODE, *gpu.PAGED],
    "gpu-top-k": gpu.TOP_K,
    "gpu-indices": gpu.INDICES,
    "gpu-variants": gpu.VARIANTS,
    "gpu-compiled": gpu.COMPILED,
}
