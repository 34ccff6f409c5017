"""The case that times a Hugging Face model: what `fasterattn compare` does, for one variant."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fasterattn._bench.harness.case import (
    OURS,
    OWN_EXACT,
    OWN_PADDED,
    Case,
    Contest,
    WrongResult,
    errors_if_right,
)
from fasterattn._bench.models.attention_share import intercepting
from fasterattn._bench.models.request import Request
from fasterattn._bench.models.story import long_text
from fasterattn._bench.models.task import Task
from fasterattn._bench.models.variants import Variant
from fasterattn._core import extras
from fasterattn.testing import _verify
from fasterattn.testing._rule import deviation

_CHECKED_TEXTS, _CHECKED_TOKENS = 4, 160  # several tiles, yet quick in float64
_QUALITY = "kl_divergence", "agreement", "perplexity", "least_cosine"


def lengths_with(share: float, batch: int, length: int) -> Tensor:
    """[batch], of which `share` is the mean over `length`. As with real texts, a few are long and
    most are short."""
    curves = torch.linspace(0, 1, batch) ** torch.linspace(0, 20, 2001)[:, None]
    lengths = (length * (share / 4 + (1 - share / 4) * curves)).round().long()
    nearest = (lengths.sum(1) - share * batch * length).abs().argmin()
    return lengths[nearest, torch.randperm(batch, generator=torch.Generator().manual_seed(0))]


@dataclass(frozen=True)
class ModelCase(Case):
    """`shape` is that of the model's attention calls.

    The error of an exact variant is against float64. That of a rounded one is its KL divergence.
    """

    model: str = ""
    mode: str = "forward"
    new_tokens: int | None = None
    is_text: bool = True
    image_size: int | None = None
    real_share: float | None = None  # of the tokens, in a padded batch
    variant: Variant = Variant()  # noqa: RUF009
    most_divergence: float = math.inf

    def prepare(self, device: torch.device, backend: str) -> Contest:
        extras.require("transformers", "huggingface")
        from fasterattn._bench.models import loading
        from fasterattn._bench.models.comparison import Comparison

        request = self._request(device)
        task = loading.Checkpoint(request).task(request)
        variants = {OURS: self.variant}
        if self.variant.unpad or self.floors.keys() & {OWN_EXACT}:
            variants[OWN_PADDED if self.variant.unpad else OWN_EXACT] = Variant()
        comparison = Comparison(request, task, variants)
        own, ours, *_ = comparison.report.results
        exact = Variant(unpad=self.variant.unpad)
        exact = exact._replace(cache=request.dtype_name if self.variant.cache else None)
        errors = _against_float64(task, exact.applied(request, task))
        if self.variant == exact and comparison.report.is_off(ours):
            raise WrongResult(f"error {ours.error:.1e}, and {ours.gradient_error} in the gradients")
        if self.variant.settings.top_k is not None:
            errors = self._top_k_errors(comparison.tasks[OURS])
        elif self.variant != exact:
            errors = {} if ours.kl_divergence is None else {OURS: ours.kl_divergence}
            if not errors.get(OURS, ours.error) <= self.most_divergence:
                raise WrongResult(
                    f"KL divergence {ours.kl_divergence}, allowed {self.most_divergence}"
                )
        quality = {name: getattr(ours, name) for name in _QUALITY}
        contest = comparison.contest(lambda: errors)
        return replace(
            contest,
            contenders={name: contest.contenders[name] for name in (*variants, comparison.own)},
            quality=quality | {"own_perplexity": own.perplexity, "is_exact": self.variant == exact},
        )

    def _request(self, device: torch.device) -> Request:
        batch = self.shape[0]
        request = Request(
            self.model, device, self.dtype, batch, self.mode, image_size=self.image_size,
            new_tokens=self.new_tokens,
        )  # fmt: skip
        if self.is_text:
            request = request._replace(text=long_text(), max_tokens=self.key_count)
        if self.real_share is None:
            return request
        lengths = lengths_with(self.real_share, batch, self.key_count)
        return request._replace(unpad=True, lengths=lengths.tolist())

    @torch.no_grad()
    def _top_k_errors(self, task: Task) -> dict[str, float]:
        """Of the first layer alone: through a network, a near tie that rounding breaks the other
        way grows into a difference that no tolerance could tell from a fault."""
        calls: list[tuple[Tensor, dict[str, Any]]] = []

        def record(function: Any, layer: Any, *operands: Any, **keywords: Any) -> Any:
            results = function(layer, *operands, **keywords)
            if not calls:
                given = dict(zip(("query", "key", "value"), operands, strict=False))
                calls.append((results[0].transpose(1, 2), given | {"scale": keywords["scaling"]}))
            return results

        with intercepting(record):
            task.model(**task.inputs)
        [(output, given)] = calls
        given |= {"causal": task.kind == "decoder", "top_k": self.variant.settings.top_k}
        return errors_if_right(_verify.check_rows({OURS: output}, self.checked_rows, **given))


def _against_float64(own: Task, ours: Task) -> dict[str, float]:
    from fasterattn._bench.models import modes, scores

    @torch.no_grad()
    def predicted(task: Task) -> Tensor:
        """With one more step, if the input leaves a cache."""
        found = scores.prediction(output := modes.forward(task), task.real)
        if task.real is not None or not task.inputs.get("use_cache"):
            return found
        cache = {modes.cache_keyword(task.model.forward): modes.cache_of(output)}
        return torch.cat([found, task.model(task.inputs["input_ids"][:, :1], **cache).logits], 1)

    own, ours = _shortened(own), _shortened(ours)
    wide = {n: x.double() if _is_float(x) else x for n, x in own.inputs.items()}
    exact = predicted(own._replace(model=copy.deepcopy(own.model).double(), inputs=wide))
    return errors_if_right([deviation(OURS, predicted(ours), predicted(own), exact)])


def _shortened(task: Task) -> Task:
    if task.medium != "text":
        return task
    part = slice(_CHECKED_TEXTS), slice(_CHECKED_TOKENS if task.real is None else None)
    return task._replace(
        inputs={n: x[part] if isinstance(x, Tensor) else x for n, x in task.inputs.items()}
    )


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()
