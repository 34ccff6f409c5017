"""Runs one task on each attention, and measures time, memory, error and quality."""

import contextlib
import functools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fasterattn import nn
from fasterattn._bench.attention_share import attention_share, intercepting
from fasterattn._bench.case import OURS
from fasterattn._bench.models import converted_copy
from fasterattn._bench.timers import timer_for
from fasterattn._core.settings import EXACT, Settings
from fasterattn.cli import _caches, _modes, _scores
from fasterattn.cli._report import Report, Result
from fasterattn.cli._request import Request
from fasterattn.cli._task import Task
from fasterattn.cli.errors import CommandError, blaming
from fasterattn.huggingface._forward import attention_forward
from fasterattn.huggingface._mpnet import MPNetSelfAttention

Progress = Callable[[str], None]


class _Variant(NamedTuple):
    name: str
    settings: Settings
    model: Any
    task: Task
    unpad: bool = False
    cache: str | None = None


def compare(
    request: Request, task: Task, tried: list[Settings], repeats: int, progress: Progress
) -> Report:
    own = task.model
    variants = [_Variant(f"own ({own.config._attn_implementation})", EXACT, own, task)]
    variants += [_Variant(OURS, s, _converted(request, own, s), task) for s in (EXACT, *tried)]
    if request.unpad:
        variants.insert(2, _Variant(OURS, EXACT, _converted(request, own, EXACT, True), task, True))
    for name, cached in _caches.tasks_by_cache(request, task).items():
        variants.append(variants[1]._replace(task=cached, cache=name))
    report, sees_all_attention = _checked(request, task, variants, progress)

    timer = timer_for(request.device)
    is_training = request.mode == "train"
    works = [
        functools.partial(_modes.run, request, x.task, x.model.train(is_training)) for x in variants
    ]
    if is_training:  # the checks, which warm up the other modes, had no dropout
        for variant, work in zip(variants, works, strict=True):
            with _blaming(request, variant):
                work()
    times: list[list[float]] = [[] for _ in works]
    shares = []
    for turn in range(repeats):
        progress(f"timing, round {turn + 1} of {repeats}")
        # Taking turns spreads any slow spell of the machine over all the variants.
        for seconds, work in zip(times, works, strict=True):
            seconds.append(timer.seconds(work))
        if sees_all_attention:
            shares.append(attention_share(works[0], request.device))

    progress("measuring memory")
    results = [
        result._replace(
            seconds=min(seconds), round_seconds=tuple(seconds),
            speedup=min(times[0]) / min(seconds), peak_bytes=timer.peak_bytes(work),
        )
        for result, seconds, work in zip(report.results, times, works, strict=True)
    ]  # fmt: skip
    if not shares:
        note = (
            "Attention's share cannot be measured: some of the model's own attention does not go "
            "through transformers' attention interface."
        )
        return report._replace(results=results, notes=(*report.notes, note))
    share = statistics.median(shares)
    best = 1 / (1 - share) if share < 1 else math.inf
    return report._replace(results=results, attention_share=share, best_speedup=best)


def _checked(
    request: Request, task: Task, variants: list[_Variant], progress: Progress
) -> tuple[Report, bool]:
    """The report without its times, and whether `attention_share` sees all that ours replaces."""
    results: list[Result] = []
    calls: list[Counter[str]] = []
    targets = _scores.at_real_tokens(task.targets, task.real)
    for variant in variants:
        name, settings, model, task, unpad, cache = variant
        progress(
            f"checking {name}" + ("" if settings == EXACT else f" with {settings.as_keywords()}")
        )
        with _blaming(request, variant):
            with _counting_calls(model) as counts:
                output = _modes.forward(task, model)
            found, has_head = _scores.prediction(output, task.real)
            cache_bytes = _caches.bytes_held(output) if request.mode == "generate" else None
            del output
            calls.append(counts)
            if results and not (counts["ours"] or counts["module"]):
                raise CommandError(
                    f"{request.model} never calls fasterattn's kernels on this input, so there is "
                    "nothing to compare"
                )
            made: Any = None if request.mode == "forward" else _modes.run(request, task, model)
        if not results:
            own, own_made = found, made
        result = Result(
            name, settings.top_k, math.inf, _scores.error(found, own),
            _scores.agreement(found, own, targets) if has_head else None,
            _scores.perplexity(found, targets), precision=settings.precision,
            kl_divergence=_scores.kl_divergence(found, own, targets) if has_head else None,
            least_cosine=None if has_head else _scores.least_cosine(found, own),
            unpad=unpad, cache=cache, cache_bytes=cache_bytes,
        )  # fmt: skip
        if request.mode == "generate":
            result = result._replace(same_tokens=int((made == own_made).sum()))
        elif request.mode == "train":
            result = result._replace(gradient_error=_scores.gradient_error(made, own_made))
        results.append(result)
        del found, made  # before the next variant makes its own
    report = Report(
        request.model, task.kind, str(task.model.device), task.tokens, task.text_tokens,
        "logit" if has_head else "hidden state", _scores.largest(own), task.predicted, results,
        input=task.medium, input_size=task.size, synthetic=task.medium != "text",
        dtype=str(request.dtype).removeprefix("torch."), mode=request.mode,
        batch=request.batch if task.real is None else len(task.real),
        new_tokens=request.tokens_to_generate, notes=task.notes,
    )  # fmt: skip
    return report, calls[0].total() == calls[1].total() and not calls[1]["module"]


def _blaming(request: Request, variant: _Variant) -> contextlib.AbstractContextManager[None]:
    """Any failure of the model's own attention is the model's; of ours, only a refusal is."""
    kind = ValueError if variant.name == OURS else Exception
    return blaming(f"{request.model} does not run on {variant.name}", kind)


def _converted(request: Request, model: Any, settings: Settings, unpad: bool = False) -> Any:
    try:
        return converted_copy(model, *settings, unpad)
    except ValueError as error:
        classes = [type(module).__name__.lower() for module in model.modules()]
        if any("attention" in name or "attn" in name for name in classes):
            raise CommandError(str(error)) from None
        raise CommandError(
            f"{request.model} has no attention layers, so fasterattn cannot speed it up"
        ) from None


@contextlib.contextmanager
def _counting_calls(model: Any) -> Iterator[Counter[str]]:
    """Of "ours" and "other" in transformers' interface, and of a "module" that goes round it."""
    counts = Counter[str]()

    def count(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        counts["ours" if function is attention_forward else "other"] += 1
        return function(*arguments, **keywords)

    with contextlib.ExitStack() as stack, intercepting(count):
        for module in model.modules():
            if isinstance(module, nn.MultiheadAttention | MPNetSelfAttention):
                hook = module.register_forward_hook(lambda *_: counts.update(["module"]))
                stack.callback(hook.remove)
        yield counts
