"""Runs one task on each attention, and measures time, memory, error and quality."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from fasterattn import nn
from fasterattn._bench.errors import CommandError, blaming
from fasterattn._bench.harness import mkl
from fasterattn._bench.harness.case import OURS, Contest
from fasterattn._bench.harness.load import MOST_LOAD, Load
from fasterattn._bench.harness.race import Race
from fasterattn._bench.harness.timers import Work, timer_for
from fasterattn._bench.models import modes, scores
from fasterattn._bench.models.attention_share import attention_share, intercepting
from fasterattn._bench.models.heads import Head, head_of
from fasterattn._bench.models.report import Report, Result
from fasterattn._bench.models.request import Request
from fasterattn._bench.models.task import Task
from fasterattn._bench.models.variants import Variant
from fasterattn.huggingface._forward import attention_forward
from fasterattn.huggingface._mpnet import MPNetSelfAttention

Progress = Callable[[str], None]


class Comparison:
    """A model on its own attention and on some variants, each checked and ready to be timed."""

    def __init__(
        self,
        request: Request,
        task: Task,
        variants: Mapping[str, Variant],
        progress: Progress = lambda _: None,
    ) -> None:
        self.own = task.model.config._attn_implementation  # the name of its contender
        self.tasks = {self.own: task} | {n: x.applied(request, task) for n, x in variants.items()}
        self.works: dict[str, Work] = {}
        self._request, self._progress = request, progress
        self._calls: list[Counter[str]] = []
        self.report = self._checked(variants)  # with no times yet

    def contest(self, check: Callable[[], dict[str, float]] = dict) -> Contest:
        for name, task in self.tasks.items():
            if task.model.train(self._request.mode == "train").training:
                with self._blaming(name):  # the checks had no dropout
                    self.works[name]()
        own, ours, *_ = self._calls
        if own.total() != ours.total() or ours["module"]:  # the share would miss some attention
            return Contest(self.works, check)
        share = functools.partial(attention_share, self.works[self.own], self._request.device)
        return Contest(self.works, check, attention_share=share)

    def timed(self, rounds: int) -> Report:
        self._progress("measuring memory")
        race, load = Race(self.contest(), timer_for(self._request.device)), Load()
        for turn in range(rounds):
            self._progress(f"timing, round {turn + 1} of {rounds}")
            race.run_round()
        results, own_seconds = [], min(race.seconds[self.own])
        for name, result in zip(self.tasks, self.report.results, strict=True):
            seconds = race.seconds[name]
            results.append(result._replace(
                seconds=min(seconds), round_seconds=tuple(seconds),
                speedup=own_seconds / min(seconds), peak_bytes=race.peak_bytes[name],
            ))  # fmt: skip
        report = self.report._replace(results=results)
        if (taken := load.share() or 0) > MOST_LOAD and self._request.device.type == "cpu":
            report = report.noting(
                f"Other processes took {taken:.0%} of the cores, which skews gains."
            )
        if mkl.state() == mkl.HELD_BACK and self._request.device.type == "cpu":
            report = report.noting("torch is as installed, which on AMD holds its MKL back.")
        if (share := race.attention_share) is None:
            return report.noting(
                "Attention's share cannot be measured: some of the model's own attention does not "
                "go through transformers' attention interface."
            )
        best = 1 / (1 - share) if share < 1 else math.inf
        return report._replace(attention_share=share, best_speedup=best)

    def _checked(self, variants: Mapping[str, Variant]) -> Report:
        request, task = self._request, self.tasks[self.own]
        targets = scores.at_real_tokens(task.targets, task.real)
        results: list[Result] = []
        for name in self.tasks:
            variant = variants.get(name, Variant())
            result = Result(
                OURS if results else f"own ({self.own})", variant.settings.top_k, math.inf, 0, None,
                None, precision=variant.settings.precision, unpad=variant.unpad,
                cache=variant.cache,
            )  # fmt: skip
            self._progress(f"checking {result.attention} {result.setting}")
            found, head, cache_bytes, made = self._run(name)
            if not results:
                own, own_made = found, made
            figures = scores.quality(head, found, own, targets)
            if request.tokens_to_generate:
                figures |= {
                    "same_tokens": int((made == own_made).sum()),
                    "cache_bytes": cache_bytes,
                }
            elif request.mode == "train":
                figures["gradient_error"] = scores.gradient_error(made, own_made)
            results.append(result._replace(**figures))
            del found, made  # before the next variant makes its own
        copies = request.batch if task.real is None else 1
        return Report(
            request.model, task.kind, str(task.model.device), task.tokens, task.text_tokens,
            "logit" if head in ("choice", "scores") else head, scores.largest(own), task.predicted,
            results, input=task.medium, input_size=task.size, synthetic=task.medium != "text",
            dtype=request.dtype_name, mode=request.mode,
            batch=request.batch if task.real is None else len(task.real),
            new_tokens=request.tokens_to_generate, notes=task.notes,
            choices=scores.choices(own, targets) // copies if head == "choice" else None,
        )  # fmt: skip

    def _run(self, name: str) -> tuple[Tensor, Head, int | None, Any]:
        """The prediction, its kind, the cache's bytes, and the tokens or gradients of the mode."""
        task = self.tasks[name]
        with self._blaming(name):
            with _counting_calls(task.model) as counts:
                output = modes.forward(task)
            self._calls.append(counts)
            if name != self.own and not (counts["ours"] or counts["module"]):
                raise CommandError(
                    f"{self._request.model} never calls fasterattn's kernels on this input, so "
                    "there is nothing to compare"
                )
            found, held = scores.prediction(output, task.real), modes.cache_bytes(output)
            head = head_of(task.model, output, found)
            self.works[name] = work = modes.work(self._request, task, output)
            del output
            return found, head, held, None if self._request.mode == "forward" else work()

    def _blaming(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Any failure of the model's own attention is the model's; of ours, only a refusal is."""
        attention, kind = (f"own ({name})", Exception) if name == self.own else (OURS, ValueError)
        return blaming(f"{self._request.model} does not run on {attention}", kind)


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
