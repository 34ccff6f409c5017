"""Makes a synthetic image or sound of the size that a model takes. Each is the same every time."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor

from fasterattn._bench.errors import CommandError
from fasterattn._bench.models import checkpoints
from fasterattn._bench.models.request import AUDIO_SECONDS, Request
from fasterattn._bench.models.task import ANSWER_TOKENS, Task, answering, longest_answer


def image_task(request: Request, model: Any) -> Task:
    config = getattr(model.config, "vision_config", getattr(model.config, "encoder", model.config))
    trained = _sides(getattr(config, "image_size", None))
    sides = _sides(request.image_size) or _processed_sides(request.model) or trained
    if sides is None:
        raise CommandError(f"{request.model} does not say what size it takes: give --image-size")
    image = _image(getattr(config, "num_channels", 3), *sides)
    inputs: dict[str, Any] = {"pixel_values": image.to(model.device, request.dtype)}
    if sides != trained and _accepts(model, "interpolate_pos_encoding"):
        inputs["interpolate_pos_encoding"] = True
    return _synthetic(model, inputs, "{} x {} pixels".format(*sides), "image")


def sound_task(request: Request, model: Any) -> Task:
    extractor = checkpoints.feature_extractor_of(request.model)
    rate = extractor.sampling_rate

    def features(seconds: float) -> Tensor:
        found = extractor(_sound(seconds, rate).numpy(), sampling_rate=rate, return_tensors="pt")
        return found[model.main_input_name]

    seconds = request.audio_seconds or getattr(extractor, "chunk_length", None) or AUDIO_SECONDS
    if request.audio_seconds is not None and features(1).shape == features(2).shape:
        raise CommandError(
            f"--audio-seconds does not apply: {request.model} brings every sound to one length"
        )
    inputs = {model.main_input_name: features(seconds).to(model.device, request.dtype)}
    return _synthetic(model, inputs, f"{seconds:g} s of sound", "sound")


def _synthetic(model: Any, inputs: dict[str, Any], size: str, medium: str) -> Task:
    task = Task(model, "encoder", inputs, size, medium).noting(
        f"The {medium} is synthetic, so an approximation's agreement says little about real inputs."
    )
    if not model.config.is_encoder_decoder:
        return task
    task = task._replace(kind="encoder-decoder")
    # A model would soon stop describing noise, so its answer is held to a usual length.
    length = min(ANSWER_TOKENS, longest_answer(model) or ANSWER_TOKENS)
    if model.can_generate():
        return answering(task._replace(prompt=inputs), length, length)
    if _accepts(model, "decoder_input_ids"):
        ids = torch.arange(length, device=model.device)[None]
        return task._replace(inputs=inputs | {"decoder_input_ids": ids})
    return task  # as in DETR, whose decoder has its own queries


def _accepts(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def _processed_sides(name: str) -> tuple[int, int] | None:
    """Of a square picture, after the model's image processor."""
    settings = checkpoints.image_settings_of(name)
    cropped = settings.get("crop_size") if settings.get("do_center_crop", True) else None
    return _sides(cropped) or _sides(settings.get("size"))


def _sides(size: Any) -> tuple[int, int] | None:
    """Height and width, from any of the ways in which configs and processors spell a size."""
    if isinstance(size, dict):
        edge = size.get("shortest_edge") or size.get("longest_edge")
        size = (size["height"], size["width"]) if size.get("height") else edge
    if size is None:
        return None
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


def _image(channels: int, height: int, width: int) -> Tensor:
    """[1, channels, height, width]: smooth blobs with some grain, at a normalised photo's scale."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.randn(1, channels, 8, 8, generator=generator)
    blobs = torch.nn.functional.interpolate(coarse, (height, width), mode="bicubic")
    return blobs + 0.1 * torch.randn(blobs.shape, generator=generator)


def _sound(seconds: float, rate: int) -> Tensor:
    """[samples]: a hum of wavering pitch that swells at the rate of syllables, over some hiss."""
    time = torch.arange(math.ceil(seconds * rate), dtype=torch.float64) / rate
    phase = 2 * math.pi * 150 * time + 40 * torch.sin(5 * time)
    hum = sum(torch.sin(n * phase) / n for n in range(1, 9))
    hiss = torch.randn(len(time), generator=torch.Generator().manual_seed(0))
    return (0.2 * torch.sin(12 * time).square() * hum + 0.01 * hiss).float()
