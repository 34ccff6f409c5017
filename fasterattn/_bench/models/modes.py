"""The work that is timed in each mode."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fasterattn._bench.errors import CommandError
from fasterattn._bench.harness.timers import Work
from fasterattn._bench.models.request import Request
from fasterattn._bench.models.scores import at_real_tokens, prediction
from fasterattn._bench.models.task import IGNORED, Task, greedy


def work(request: Request, task: Task, output: Any) -> Work:
    """`output` is that of the task's forward pass."""
    if (count := request.tokens_to_generate) is None:
        return partial(gradients if request.mode == "train" else forward, task)
    if request.mode == "decode":
        cache_of(output).activate_past_recording()  # or a sliding layer could not be cropped
        first = output["logits"][:, -1:].argmax(-1)
        return partial(decoded, task.model, cache_of(output), first, count)
    return partial(generated, task, count)


@torch.no_grad()
def forward(task: Task) -> Any:
    cache = {} if task.new_cache is None else {cache_keyword(task.model.forward): task.new_cache()}
    return task.model(**task.inputs, **cache, return_dict=True)


@torch.no_grad()
def decoded(model: Any, cache: Any, token: Tensor, count: int) -> Tensor:
    """[batch, count]: the tokens of so many greedy steps, which then leave the cache again."""
    tokens, held = [token], {cache_keyword(model.forward): cache}
    for _ in range(count):
        tokens.append(model(tokens[-1], **held).logits.argmax(-1))
    cache.crop(-count)
    return torch.cat(tokens[1:], 1)


def generated(task: Task, count: int) -> Tensor:
    """[batch, count]: the new tokens. The model may not end early, or times would not compare."""
    model, prompt = task.model, task.prompt
    if prompt is not None and task.new_cache is not None:
        prompt = prompt | {
            cache_keyword(model.forward): task.new_cache(),
            "cache_implementation": None,
        }
    tokens = greedy(model, prompt, count, count)
    start = 1 if model.config.is_encoder_decoder else task.inputs["input_ids"].shape[1]
    if (made := tokens.shape[1] - start) != count:
        raise CommandError(
            f"--new-tokens is {count}, but the model's generation config made it give {made}"
        )
    return tokens[:, start:]


@torch.enable_grad()
def gradients(task: Task) -> list[Tensor]:
    """A forward and a backward pass. It leaves no gradient on the weights, and takes no step."""
    model = task.model
    found = prediction(model(**task.inputs, return_dict=True), task.real)
    if task.targets is None:
        # Squares would not do: after a final norm, their sum hardly depends on the input.
        loss = found.float().logsumexp(-1).mean()
    else:
        targets = at_real_tokens(task.targets, task.real)
        loss = torch.nn.functional.cross_entropy(
            found.flatten(0, 1).float(), targets.flatten(), ignore_index=IGNORED
        )
    del found
    try:
        loss.backward()
        return [weight.grad for weight in model.parameters() if weight.grad is not None]
    finally:
        model.zero_grad()


def cache_keyword(function: Any) -> str:
    """The supported releases of transformers differ in it."""
    return "cache" if "cache" in inspect.signature(function).parameters else "past_key_values"


def cache_of(output: Any) -> Any:
    return output.get("cache", output.get("past_key_values"))


def cache_bytes(output: Any) -> int | None:
    layers = getattr(cache_of(output), "layers", ())
    held = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
    return sum(x.nbytes for x in held if x is not None) or None
