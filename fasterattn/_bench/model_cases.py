"""Whole models, and attention on their activations."""

from functools import partial

import torch

from fasterattn._bench import top_k_cases
from fasterattn._bench.calls import AttentionCase
from fasterattn._bench.case import Case
from fasterattn._bench.decoders import DecoderCase, OwnCacheCase, RoundedPrefillCase
from fasterattn._bench.models import ImageCase, ModelCase, WhisperEncoderCase, fill_from_distilgpt2
from fasterattn._bench.patterns import top_tenth
from fasterattn._bench.peers import OWN_DENSE, OWN_EXACT

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_NO_LOSS = {"sdpa": 1.0}
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_smollm2 = partial(DecoderCase, floors=_NO_LOSS, model=_SMOLLM2)
_prefill = partial(_smollm2, shape=(1, 9, 4096, 64))
_generation = partial(_smollm2, shape=(1, 9, 1, 64), keys=4096, new_tokens=8)

# fmt: off
CASES: list[Case] = [
    # Its config drops 10% of the attention weights.
    ModelCase("MiniLM training step", (4, 12, 512, 32), {"sdpa": 2}, training=True, model=_MINILM),
    ModelCase("MiniLM short-text embedding", (32, 12, 32, 32), _NO_LOSS, padded=True,
              model=_MINILM),
    ModelCase("T5 generation", (1, 8, 512, 64), _NO_LOSS, model="google-t5/t5-small",
              kind="AutoModelForSeq2SeqLM", new_tokens=32),
    ModelCase("BERT NER", (1, 12, 512, 64), _NO_LOSS, model="dslim/bert-base-NER",
              kind="AutoModelForTokenClassification"),
    ModelCase("distilgpt2", (1, 12, 1024, 64), _NO_LOSS, model="distilbert/distilgpt2",
              kind="AutoModelForCausalLM"),
    _prefill("SmolLM2 prefill"),
    _prefill("SmolLM2 prefill, bfloat16", dtype=torch.bfloat16),
    _prefill("SmolLM2 prefill, k=32", top_k=32),
    _generation("SmolLM2 generation"),
    _generation("SmolLM2 generation, bfloat16", dtype=torch.bfloat16),
    _generation("SmolLM2 generation, k=32", top_k=32),
    ImageCase("DINOv2 at 518 pixels", (1, 6, 1370, 64), _NO_LOSS, model="facebook/dinov2-small"),
    WhisperEncoderCase("Whisper encoder", (1, 6, 1500, 64), _NO_LOSS, model="openai/whisper-tiny"),
    AttentionCase("top 10% on distilgpt2 activations", (1, 12, 1024, 64), {"textbook": 1.0},
                  options=top_tenth, peers=(OWN_DENSE, "sdpa", "textbook"),
                  fill=fill_from_distilgpt2),
    *top_k_cases.ON_ACTIVATIONS,
]

_rounded = partial(RoundedPrefillCase, shape=(1, 9, 4096, 64), model=_SMOLLM2)
ROUNDED: list[Case] = [
    _rounded("high, SmolLM2 prefill", floors={OWN_EXACT: 1.08}, precision="high",
             most_divergence=1e-4),
    _rounded("low, SmolLM2 prefill", floors={OWN_EXACT: 1.14}, precision="low",
             most_divergence=5e-3),
]

_on_cache = partial(OwnCacheCase, shape=(2, 9, 1, 64), keys=4096, new_tokens=8, model=_SMOLLM2)
ON_CACHES: list[Case] = [
    _on_cache("SmolLM2 steps, float32 cache", floors={"sdpa": 1.6}),
    _on_cache("SmolLM2 steps, bfloat16 cache", stored=torch.bfloat16),
    _on_cache("SmolLM2 steps, 8-bit cache", floors={"sdpa": 1.9}, stored=torch.int8),
]
# fmt: on
