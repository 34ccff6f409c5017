"""The work that `compare` times in each mode."""

from typing import Any

import torch
from torch import Tensor

from fasterattn._bench.decoders import cache_keyword
from fasterattn.cli._request import Request
from fasterattn.cli._scores import at_real_tokens, prediction
from fasterattn.cli._task import IGNORED, Task, greedy
from fasterattn.cli.errors import CommandError


def run(request: Request, task: Task, model: Any) -> object:
    if request.tokens_to_generate is not None:
        return generated(task, model, request.tokens_to_generate)
    return gradients(task, model) if request.mode == "train" else forward(task, model)


@torch.no_grad()
def forward(task: Task, model: Any) -> Any:
    cache = {} if task.new_cache is None else {cache_keyword(model): task.new_cache()}
    return model(**task.inputs, **cache, return_dict=True)


def generated(task: Task, model: Any, count: int) -> Tensor:
    """[batch, count]: the new tokens. The model may not end early, or times would not compare."""
    prompt = task.prompt
    if prompt is not None and task.new_cache is not None:
        prompt = prompt | {cache_keyword(model): task.new_cache(), "cache_implementation": None}
    tokens = greedy(model, prompt, count, count)
    start = 1 if model.config.is_encoder_decoder else task.inputs["input_ids"].shape[1]
    if (made := tokens.shape[1] - start) != count:
        raise CommandError(
            f"--new-tokens is {count}, but the model's generation config made it give {made}"
        )
    return tokens[:, start:]


@torch.enable_grad()
def gradients(task: Task, model: Any) -> list[Tensor]:
    """A forward and a backward pass. It leaves no gradient on the weights, and takes no step."""
    found, _ = prediction(model(**task.inputs, return_dict=True), task.real)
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
