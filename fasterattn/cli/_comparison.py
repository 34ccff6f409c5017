"""Runs one task on each attention, and measures time, error and quality."""

import copy
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasterattn._bench.timers import timer_for
from fasterattn._convert import convert
from fasterattn.cli._text_models import IGNORED, Task
from fasterattn.cli.errors import CommandError, blaming


class Result(NamedTuple):
    attention: str
    top_k: int | None
    seconds: float
    error: float  # the largest difference from the model's own attention
    agreement: float | None  # the share of predictions whose first choice is the same
    perplexity: float | None


class Report(NamedTuple):
    model: str
    kind: str
    device: str
    tokens: int
    text_tokens: int  # before the cut
    compared: str  # "logit", or "hidden state" for a model with no head
    largest: float  # in size, under the model's own attention
    predicted: str | None  # what the perplexity is of
    results: list[Result]  # the model's own attention comes first


@torch.no_grad()
def compare(task: Task, top_ks: list[int], repeats: int, progress: Callable[[str], None]) -> Report:
    own_name = f"own ({task.model.config._attn_implementation})"
    variants: list[tuple[str, int | None, Any]] = [(own_name, None, task.model)]
    variants += [("fasterattn", k, _converted_copy(task.model, k)) for k in (None, *top_ks)]

    results: list[Result] = []
    for name, top_k, model in variants:
        progress(f"checking {name}" + ("" if top_k is None else f" at k={top_k}"))
        # Any failure of the model's own attention is the model's; of ours, only a refusal is.
        with blaming(f"{task.name} does not run on {name}", ValueError if results else Exception):
            output = model(**task.inputs, return_dict=True)
        found, has_head = _prediction(output)
        if not results:
            own = found
        agreement = _agreement(found, own, task.targets) if has_head else None
        error, perplexity = float((found - own).abs_().max()), _perplexity(found, task.targets)
        results.append(Result(name, top_k, math.inf, error, agreement, perplexity))
    del output, found

    timer = timer_for(task.model.device)
    # Taking turns spreads any slow spell of the machine over all the variants.
    for turn, index in itertools.product(range(repeats), range(len(variants))):
        progress(f"timing, round {turn + 1} of {repeats}")
        forward = functools.partial(variants[index][2], **task.inputs)
        seconds = min(results[index].seconds, timer.seconds(forward))
        results[index] = results[index]._replace(seconds=seconds)
    return Report(
        task.name, task.kind, str(task.model.device), task.tokens, task.text_tokens,
        "logit" if has_head else "hidden state", float(own.abs().max()), task.predicted, results,
    )  # fmt: skip


def _converted_copy(model: Any, top_k: int | None) -> Any:
    """The copy shares its weights with `model`."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    try:
        return convert(copy.deepcopy(model, shared), top_k=top_k)
    except ValueError as error:
        raise CommandError(str(error)) from None


def _prediction(output: Any) -> tuple[Tensor, bool]:
    """The logits and True, or the last hidden state and False."""
    if "logits" in output:
        return output["logits"], True
    if "start_logits" in output:
        return torch.stack([output["start_logits"], output["end_logits"]], 1), True
    return output[0], False


def _agreement(logits: Tensor, own: Tensor, targets: Tensor | None) -> float:
    if logits.isnan().any() or own.isnan().any():
        return math.nan  # argmax would take a NaN for the first choice
    same = logits.argmax(-1) == own.argmax(-1)
    return float((same if targets is None else same[targets != IGNORED]).float().mean())


def _perplexity(logits: Tensor, targets: Tensor | None) -> float | None:
    if targets is None:
        return None
    loss = torch.nn.functional.cross_entropy(logits[0], targets[0], ignore_index=IGNORED)
    return float(loss.exp())
