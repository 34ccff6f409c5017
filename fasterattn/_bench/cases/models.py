"""Whole Hugging Face models, and attention on their activations."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fasterattn._bench.cases import top_k
from fasterattn._bench.cases.activations import DISTILGPT2, SMOLLM2, fill_from
from fasterattn._bench.cases.calls import AttentionCase
from fasterattn._bench.cases.patterns import top_tenth
from fasterattn._bench.cases.unpadded import MINILM, EncodeCase, TorchEncoderCase
from fasterattn._bench.cases.whole_model import ModelCase
from fasterattn._bench.harness.case import OWN_DENSE, OWN_EXACT, Case
from fasterattn._bench.models.variants import Variant
from fasterattn._core.settings import Settings

_NO_LOSS = {"sdpa": 1.0}


def _with(case: ModelCase, settings: Settings, **fields: Any) -> ModelCase:
    name = f"k={settings.top_k}" if settings.top_k else settings.precision
    changes: dict[str, Any] = {"floors": {}} | fields
    return replace(case, family=f"{case.family}, {name}", variant=Variant(settings), **changes)


# fmt: off
_PREFILL = ModelCase("SmolLM2 prefill", (1, 9, 4096, 64), _NO_LOSS, model=SMOLLM2, mode="generate",
                     new_tokens=1)
_BERT = ModelCase("BERT", (1, 12, 512, 64), _NO_LOSS, model="google-bert/bert-base-uncased")
_DINO = ModelCase("DINOv2 at 518 pixels", (1, 6, 1370, 64), _NO_LOSS, is_text=False,
                  model="facebook/dinov2-small", image_size=518)
_WHISPER = ModelCase("Whisper", (1, 6, 1500, 64), _NO_LOSS, model="openai/whisper-tiny",
                     is_text=False)
_steps = partial(ModelCase, shape=(2, 9, 1, 64), keys=4096, model=SMOLLM2, mode="decode",
                 new_tokens=8)

EXACT: list[Case] = [
    # Its config drops 10% of the attention weights.
    ModelCase("MiniLM training step", (4, 12, 512, 32), {"sdpa": 2}, model=MINILM, mode="train"),
    ModelCase("MiniLM on short texts", (32, 12, 32, 32), _NO_LOSS, model=MINILM, real_share=0.75),
    ModelCase("T5 greedy generation", (1, 8, 512, 64), _NO_LOSS, model="google-t5/t5-small",
              mode="generate", new_tokens=32),
    ModelCase("distilgpt2", (1, 12, 1024, 64), _NO_LOSS, model=DISTILGPT2),
    _PREFILL, _BERT, _DINO, _WHISPER,
    replace(_PREFILL, family="SmolLM2 prefill, bfloat16", dtype=torch.bfloat16),
    _steps("SmolLM2 steps", floors=_NO_LOSS),
    _steps("SmolLM2 steps, bfloat16", floors=_NO_LOSS, dtype=torch.bfloat16),
    AttentionCase("top 10% on distilgpt2 activations", (1, 12, 1024, 64), {"textbook": 1.0},
                  options=top_tenth, peers=(OWN_DENSE, "sdpa", "textbook"),
                  fill=partial(fill_from, DISTILGPT2)),
    *top_k.ON_ACTIVATIONS,
]

_HIGH, _LOW, _TOP = Settings(None, "high"), Settings(None, "low"), Settings(32, "highest")
APPROXIMATE: list[Case] = [
    _with(_PREFILL, _HIGH, floors={OWN_EXACT: 1.08}, most_divergence=1e-4),
    _with(_PREFILL, _LOW, floors={OWN_EXACT: 1.14}, most_divergence=5e-3),
    _with(_PREFILL, _TOP._replace(top_k=256)),
    _with(_PREFILL, _TOP),
    *(_with(case, each) for case in (_BERT, _DINO, _WHISPER) for each in (_HIGH, _LOW, _TOP)),
]

_on_cache = partial(_steps, most_divergence=2e-3)
ON_CACHES: list[Case] = [
    _on_cache("SmolLM2 steps, float32 cache", floors={"sdpa": 1.6},
              variant=Variant(cache="float32")),
    _on_cache("SmolLM2 steps, bfloat16 cache", variant=Variant(cache="bfloat16")),
    _on_cache("SmolLM2 steps, 8-bit cache", floors={"sdpa": 1.9}, variant=Variant(cache="int8")),
]

_TEXTS = 32, 12, 256, 32
_unpadded = partial(ModelCase, model=MINILM, real_share=0.3, variant=Variant(unpad=True))
UNPADDED: list[Case] = [
    _unpadded("MiniLM, 30% real", _TEXTS, {"sdpa": 3}),
    _unpadded("MiniLM training step, 30% real", _TEXTS, {"sdpa": 2.5}, mode="train"),
    _unpadded("MiniLM, 80% real", _TEXTS, _NO_LOSS, real_share=0.8),
    _unpadded("MiniLM, no padding", _TEXTS, {"sdpa": 0.95}, real_share=1),
    _unpadded("MPNet, 30% real", (16, 12, 256, 64),
              model="sentence-transformers/all-mpnet-base-v2"),
    _unpadded("SmolLM2 prefill, 30% real", (8, 9, 512, 64), model=SMOLLM2, mode="generate",
              new_tokens=1),
    TorchEncoderCase("TransformerEncoder, 30% real", _TEXTS, {"torch.nn": 1.3}),
    EncodeCase("MiniLM encode, sorted sentences", (32, 12, 48, 32)),
]
# fmt: on
