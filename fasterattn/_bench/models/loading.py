"""Turns a request into a task, or refuses what does not suit the model."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from fasterattn._bench.errors import CommandError, blaming
from fasterattn._bench.models import checkpoints
from fasterattn._bench.models.media_inputs import image_task, sound_task
from fasterattn._bench.models.request import Request
from fasterattn._bench.models.task import Task, longest_answer
from fasterattn._bench.models.text_inputs import text_task

_MEDIA = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_values": "sound",
    "input_features": "sound",
}
_FLAGS = {
    "text": "text",
    "unpad": "text",
    "max_tokens": "text",
    "image_size": "image",
    "audio_seconds": "sound",
}


class Checkpoint:
    """The model that a request names, loaded once for any number of tasks."""

    def __init__(self, request: Request) -> None:
        name = request.model
        with _quietly_blaming(name):
            config, model_class = checkpoints.config_and_class(name)
            self._has_two_towers = _has_two_towers(model_class)
            medium = "image" if self._has_two_towers else _medium(name, model_class)
            _check_flags(request, medium)
            self._make: Any = {"image": image_task, "sound": sound_task}.get(medium)
            if medium == "text":  # before the weights, which take longer to load
                self._make = functools.partial(text_task, tokenizer=checkpoints.tokenizer_of(name))
            model = checkpoints.model_of(name, config, model_class, request.dtype)
            self._model = (model.vision_model if self._has_two_towers else model).to(request.device)

    def task(self, request: Request) -> Task:
        with _quietly_blaming(request.model):
            task: Task = self._make(request, self._model)
        if self._has_two_towers:
            task = task.noting("Only the model's image tower ran.")
        if request.tokens_to_generate is not None:
            _check_generation(request, task, request.tokens_to_generate)
        if request.mode == "train" and _keep_every_layer(task.model):
            task = task.noting("LayerDrop is off, so that every variant runs the same layers.")
        return task if request.unpad else _batched(task, request.batch)


@contextlib.contextmanager
def _quietly_blaming(name: str) -> Iterator[None]:
    with quiet(), warnings.catch_warnings(), blaming(f"cannot run {name} on the input"):
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Keeps transformers' advice and progress bars out of the command's output."""
    logging = transformers.utils.logging
    verbosity, with_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if with_bars:
            logging.enable_progress_bar()


def _has_two_towers(model_class: Any) -> bool:
    """As CLIP has: it embeds images and texts apart, and generates neither."""
    methods = "get_image_features", "get_text_features"
    return all(hasattr(model_class, name) for name in methods) and not model_class.can_generate()


def _medium(name: str, model_class: Any) -> str:
    main_input = str(getattr(model_class, "main_input_name", "input_ids"))
    if main_input not in _MEDIA:
        raise CommandError(f"{name} takes {main_input}; compare needs text, an image or a sound")
    return _MEDIA[main_input]


def _check_flags(request: Request, medium: str) -> None:
    for field, suits in _FLAGS.items():
        if suits != medium and getattr(request, field):
            flag = "--" + field.replace("_", "-")
            raise CommandError(
                f"{flag} is for {suits} input, and {request.model} runs on {medium} input"
            )


def _check_generation(request: Request, task: Task, new_tokens: int) -> None:
    name, model = request.model, f"{request.model} ({type(task.model).__name__})"
    if task.prompt is None:
        raise CommandError(
            f"--mode {request.mode} needs a model that generates, and {model} does not"
        )
    if request.mode == "decode" and task.kind != "decoder":
        raise CommandError(f"--mode decode needs a decoder, and {model} is an {task.kind}")
    most = longest_answer(task.model) if task.model.config.is_encoder_decoder else None
    if most is not None and new_tokens > most:
        raise CommandError(f"--new-tokens must be at most {most:,} for {name}, got {new_tokens:,}")


def _keep_every_layer(model: Any) -> bool:
    """Says whether any could be skipped. Each attention's dropout draws other random numbers, so
    no seed would have the variants skip the same ones."""
    holders = [x for module in model.modules() for x in (module, getattr(module, "config", None))]
    skipping: list[Any] = [holder for holder in holders if getattr(holder, "layerdrop", 0)]
    for holder in skipping:
        holder.layerdrop = 0.0
    return bool(skipping)


def _batched(task: Task, batch: int) -> Task:
    def copies(x: Any) -> Any:
        if isinstance(x, dict):
            return {name: copies(item) for name, item in x.items()}
        return torch.cat([x] * batch) if isinstance(x, Tensor) else x

    return task._replace(
        inputs=copies(task.inputs), targets=copies(task.targets), prompt=copies(task.prompt)
    )
