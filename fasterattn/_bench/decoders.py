"""Cases that time a language model at a long context: reading a prompt, or generating after it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fasterattn._bench.attention_share import intercepting
from fasterattn._bench.case import OURS, Contest, WrongResult, require_right
from fasterattn._bench.divergence import kl_by_row
from fasterattn._bench.models import ModelCase, converted_copy, load, story_tokens
from fasterattn._bench.peers import OWN_DENSE, OWN_EXACT
from fasterattn._core.settings import Precision
from fasterattn._functional.attention import attention
from fasterattn.testing import _verify

_KIND = "AutoModelForCausalLM"
_CHECKED_TOKENS = 160  # several tiles and several times k, yet quick in float64
_STORY_TOKENS = 1024


@dataclass(frozen=True)
class DecoderCase(ModelCase):
    """Prefill of L tokens; or, with `new_tokens`, that many greedy steps on a cache of `keys`."""

    kind: str = _KIND
    top_k: int | None = None

    def prepare(self, device: torch.device, backend: str) -> Contest:
        model = load(self.kind, self.model, self.dtype).to(device)
        ids = story_tokens(self.model, self.shape[0], self.key_count).to(device)
        short = ids[:, :_CHECKED_TOKENS]
        cache = self._filled(_empty_cache(model), model) if self.new_tokens else None
        keyword = cache_keyword(model)

        def checked(model: Any, _: torch.dtype) -> Tensor:
            """The logits of a short prefill, and of one step after it."""
            held = {keyword: _empty_cache(model)}
            prefill = model(short[:, :-1], **held, logits_to_keep=8)
            step = model(short[:, -1:], **held)
            return torch.cat([prefill.logits, step.logits], 1)

        @torch.no_grad()
        def timed(model: Any, _: torch.dtype) -> Tensor:
            if cache is None:
                return model(ids, use_cache=True, logits_to_keep=1).logits
            return self._steps(model, ids, cache)

        dense = self.contest(model, checked, timed)
        if self.top_k is None:
            return dense
        sparse = converted_copy(model, self.top_k)

        def check() -> dict[str, float]:
            dense.check()
            return {OURS: self._top_k_error(sparse, short, backend)}

        contenders: dict[str, Callable[[], object]] = {
            OURS: functools.partial(timed, sparse, self.dtype),
            OWN_DENSE: dense.contenders[OURS],
            "sdpa": dense.contenders["sdpa"],
        }
        return replace(dense, contenders=contenders, check=check)

    @torch.no_grad()
    def _steps(self, model: Any, ids: Tensor, cache: Any) -> Tensor:
        token, held = ids[:, :1], {cache_keyword(model): cache}
        for _step in range(self.new_tokens):
            token = model(token, **held).logits.argmax(-1)
        cache.crop(-self.new_tokens)
        return token

    def _filled(self, cache: Any, model: Any) -> Any:
        layers = _keys_and_values(self.model, self.shape[0], self.key_count, model.device)
        for index, (keys, values) in enumerate(layers):
            cache.update(keys.to(self.dtype), values.to(self.dtype), index)
        return cache

    def _top_k_error(self, model: Any, ids: Tensor, backend: str) -> float:
        """Of the middle layer alone: through a network, a near tie that rounding breaks the other
        way grows into a difference that no tolerance could tell from a fault."""
        calls = []

        def record(function: Any, layer: Any, *operands: Any, **keywords: Any) -> Any:
            results = function(layer, *operands, **keywords)
            calls.append((operands[:3], keywords["scaling"], results[0].transpose(1, 2)))
            return results

        with torch.no_grad(), intercepting(record):
            model(ids, logits_to_keep=1)
        operands, scale, output = calls[len(calls) // 2]
        options: dict[str, Any] = {"causal": True, "scale": scale, "top_k": self.top_k}
        if not torch.equal(output, attention(*operands, **options)):
            raise WrongResult(f"the model's attention is not that of top_k={self.top_k}")
        found = _verify.compare(*operands, backend=backend, gradients=False, **options)
        require_right(found)
        return found[0].error


@dataclass(frozen=True)
class OwnCacheCase(DecoderCase):
    """Steps on our `Cache`. Its error is the mean KL divergence from the model on its own cache,
    over the tokens of the story, before that repeats."""

    stored: torch.dtype | None = None
    most_divergence: float = 2e-3

    def prepare(self, device: torch.device, backend: str) -> Contest:
        from fasterattn.huggingface import Cache

        model = load(self.kind, self.model, self.dtype).to(device)
        ours, ids = converted_copy(model), story_tokens(self.model, self.shape[0], self.key_count)
        ids, keyword = ids.to(device), cache_keyword(model)

        @torch.no_grad()
        def check() -> dict[str, float]:
            text = ids[:1, :_STORY_TOKENS]
            found = ours(text, **{keyword: Cache(ours.config, self.stored)}).logits
            return _within(self.most_divergence, found, model(text).logits)

        runs = {
            OURS: (ours, Cache(ours.config, self.stored)),
            "fasterattn-dynamic": (ours, _empty_cache(model)),
            "sdpa": (model, _empty_cache(model)),
        }
        contenders: dict[str, Callable[[], object]] = {
            name: functools.partial(self._steps, each, ids, self._filled(cache, each))
            for name, (each, cache) in runs.items()
        }
        return Contest(contenders, check)


@dataclass(frozen=True)
class RoundedPrefillCase(ModelCase):
    """Its error is the mean KL divergence from the exact model, over every 8th token."""

    kind: str = _KIND
    precision: Precision = "highest"
    most_divergence: float = 0

    def prepare(self, device: torch.device, backend: str) -> Contest:
        model = load(self.kind, self.model, self.dtype).to(device)
        ids = story_tokens(self.model, self.shape[0], self.key_count).to(device)
        ours, exact = converted_copy(model, None, self.precision), converted_copy(model)

        @torch.no_grad()
        def prefill(model: Any, kept: int | Tensor = 1) -> Tensor:
            return model(ids, use_cache=True, logits_to_keep=kept).logits

        def check() -> dict[str, float]:
            kept = torch.arange(0, self.key_count, 8, device=device)
            return _within(self.most_divergence, prefill(ours, kept), prefill(exact, kept))

        models = {OURS: ours, OWN_EXACT: exact, "sdpa": model}
        return Contest({name: functools.partial(prefill, m) for name, m in models.items()}, check)


def _within(most_divergence: float, logits: Tensor, exact: Tensor) -> dict[str, float]:
    divergence = float(kl_by_row(logits, exact).mean())
    if not divergence <= most_divergence:
        raise WrongResult(f"KL divergence {divergence:.1e}, allowed {most_divergence}")
    return {OURS: divergence}


def _empty_cache(model: Any) -> Any:
    from transformers import DynamicCache

    return DynamicCache(config=model.config)


def cache_keyword(model: Any) -> str:
    """The supported releases of transformers differ in it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


@functools.lru_cache(1)
def _keys_and_values(
    name: str, batch: int, length: int, device: torch.device
) -> list[tuple[Tensor, Tensor]]:
    """Each layer's, for the built-in story. One float32 prefill serves the cases of every dtype."""
    model = converted_copy(load(_KIND, name).to(device))
    ids, cache = story_tokens(name, batch, length).to(device), _empty_cache(model)
    with torch.no_grad():
        model(ids, **{cache_keyword(model): cache}, logits_to_keep=1)
    return [(layer.keys, layer.values) for layer in cache.layers]
