"""Measures the part of a Hugging Face model's time that goes to attention.

Attention is the function that a layer looks up in transformers' interface, be it SDPA's or the
model's eager one: exactly what `convert` replaces. Its backward pass is the autograd nodes that
it makes. Nothing else is instrumented, so the cost is a few readings of the clock for each layer.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import torch
from torch import Tensor


@contextlib.contextmanager
def intercepting(handler: Callable[..., Any]) -> Iterator[None]:
    """Turns each attention call of any model into `handler(function, *arguments, **keywords)`."""
    from transformers import AttentionInterface

    look_up = AttentionInterface.get_interface

    def get_interface(*arguments: Any, **keywords: Any) -> Callable[..., Any]:
        return functools.partial(handler, look_up(*arguments, **keywords))

    AttentionInterface.get_interface = get_interface  # type: ignore[method-assign]
    try:
        yield
    finally:
        AttentionInterface.get_interface = look_up  # type: ignore[method-assign]


def attention_share(work: Callable[[], object], device: torch.device) -> float:
    """Runs `work` once. The share, from 0 to 1, includes any backward pass that `work` runs."""
    whole, attention = _Stopwatch(device), _Stopwatch(device)

    def timed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        attention.start()
        results = function(*arguments, **keywords)
        attention.stop()
        if torch.is_grad_enabled():
            start = functools.partial(attention.start, span=object())
            for node in _nodes_between([*arguments, *keywords.values()], results):
                node.register_prehook(start)
                node.register_hook(attention.stop)
        return results

    with intercepting(timed):
        whole.start()
        work()
        whole.stop()
    if not attention.marks:
        raise ValueError("the model never calls transformers' attention interface")
    return attention.seconds() / whole.seconds()


class _Stopwatch:
    """On a GPU it puts events in the stream, as waiting would stop the host from running ahead."""

    def __init__(self, device: torch.device) -> None:
        self.marks: list[Any] = []  # starts and stops in turn
        self._on_gpu = device.type == "cuda"
        self._depth = 0  # activation checkpointing runs forward calls within a backward node
        self._last_span: object = None

    def start(self, *_: object, span: object = None) -> None:
        """Two starts in a row with one `span` also count the pause between them. Autograd runs one
        call's nodes in a row, and frees each one's `L x S` buffers only after its hooks."""
        self._depth += 1
        if self._depth > 1:
            return
        if span is not None and span is self._last_span:
            self.marks.pop()
        else:
            self._mark()
        self._last_span = span

    def stop(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._mark()

    def seconds(self) -> float:
        spans = zip(self.marks[::2], self.marks[1::2], strict=True)
        if not self._on_gpu:
            return sum(stop - start for start, stop in spans)
        torch.cuda.synchronize()
        return sum(start.elapsed_time(stop) for start, stop in spans) / 1e3

    def _mark(self) -> None:
        if self._on_gpu:
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        else:
            self.marks.append(perf_counter())


def _nodes_between(inputs: object, outputs: object) -> set[Any]:
    """The autograd nodes that lead from `outputs` back to `inputs`, or to parameters."""
    before = {None, *_last_nodes(inputs)}
    found, pending = set(), list(_last_nodes(outputs))
    while pending:
        node = pending.pop()
        if node not in before and node not in found and node.next_functions:
            found.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return found


def _last_nodes(held: object) -> Iterator[Any]:
    if isinstance(held, Tensor):
        yield held.grad_fn
    elif isinstance(held, list | tuple):
        for item in held:
            yield from _last_nodes(item)
