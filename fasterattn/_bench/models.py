"""Cases that need a Hugging Face model, and download it."""

import copy
import functools
import math
import re
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from fasterattn._bench.attention_share import attention_share
from fasterattn._bench.case import OURS, Case, Contest
from fasterattn._bench.modules import Run, module_contest
from fasterattn._convert import convert
from fasterattn._core import extras
from fasterattn._core.settings import Precision


def load(kind: str, name: str, dtype: torch.dtype = torch.float32) -> Any:
    """On SDPA, if it has that. `kind` names a class of transformers."""
    extras.require("transformers", "huggingface")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model_class = getattr(transformers, kind)
    return model_class.from_pretrained(name, dtype=dtype)


def converted_copy(
    model: Any, top_k: int | None = None, precision: Precision = "highest", unpad: bool = False
) -> Any:
    """The copy shares its weights with `model`."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    return convert(copy.deepcopy(model, shared), top_k=top_k, precision=precision, unpad=unpad)


def story() -> str:
    return (resources.files("fasterattn.cli") / "story.txt").read_text("utf-8").strip()


def story_sentences() -> list[str]:
    return re.split(r"(?<=[.!?])\s+", story())


def story_tokens(name: str, batch: int, length: int) -> Tensor:
    """[batch, length] from the built-in story, repeated if it runs out."""
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    ids = torch.tensor(tokenizer(story() + "\n", verbose=False).input_ids)
    return ids[torch.arange(batch * length) % len(ids)].view(batch, length)


def _noise(*size: int) -> Tensor:
    return torch.randn(size, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class ModelCase(Case):
    """A whole text model on SDPA and on fasterattn. `shape` is that of its attention calls."""

    model: str = ""
    kind: str = "AutoModel"
    training: bool = False  # with the dropout of the model's config
    new_tokens: int = 0  # if not 0, generate this many with 4 beams
    padded: bool = False  # lengths run from L / 2 to L

    def prepare(self, device: torch.device, backend: str) -> Contest:
        model = load(self.kind, self.model, self.dtype).to(device)
        batch, _, length, _ = self.shape
        ids = story_tokens(self.model, batch, length).to(device)
        others = {"decoder_input_ids": ids[:, : self.new_tokens]} if self.new_tokens else {}
        if self.padded:
            lengths = torch.linspace(length, length / 2, batch)[:, None]
            others["attention_mask"] = (torch.arange(length) < lengths).to(ids)

        def generate(model: Any, _: torch.dtype) -> Tensor:
            count = self.new_tokens
            return model.generate(ids, num_beams=4, min_new_tokens=count, max_new_tokens=count)

        timed = generate if self.new_tokens else None
        return self.contest(model, lambda model, _: model(ids, **others)[0], timed)

    def contest(self, model: Any, run: Run, timed: Run | None = None) -> Contest:
        """`model` against its converted copy. `run` is checked, and timed if `timed` is None."""
        modules = {OURS: converted_copy(model), "sdpa": model}
        contest = module_contest(modules, run, self.training, timed, self.dtype)
        share = functools.partial(attention_share, contest.contenders["sdpa"], model.device)
        return replace(contest, attention_share=share)


@dataclass(frozen=True)
class ImageCase(ModelCase):
    """A vision transformer on square images of noise: L is their patches and a class token."""

    def prepare(self, device: torch.device, backend: str) -> Contest:
        model = load(self.kind, self.model, self.dtype).to(device)
        side = math.isqrt(self.shape[2] - 1) * model.config.patch_size
        images = _noise(self.shape[0], 3, side, side).to(device)
        return self.contest(model, lambda model, dtype: model(images.to(dtype))[0])


@dataclass(frozen=True)
class WhisperEncoderCase(ModelCase):
    """On a spectrogram of noise, with two frames for each of the L positions."""

    def prepare(self, device: torch.device, backend: str) -> Contest:
        encoder = load(self.kind, self.model, self.dtype).encoder.to(device)
        size = self.shape[0], encoder.config.num_mel_bins, 2 * self.shape[2]
        features = _noise(*size).to(device)
        return self.contest(encoder, lambda model, dtype: model(features.to(dtype))[0])


def fill_from_distilgpt2(*operands: Tensor) -> None:
    """The fourth layer's queries, keys and values [1, 12, 1024, 64] for the built-in story."""
    for operand, activation in zip(operands, _distilgpt2_activations(), strict=True):
        operand.copy_(activation)


@functools.cache
def _distilgpt2_activations() -> Tensor:
    name, seen = "distilbert/distilgpt2", []
    model = load("AutoModel", name)
    model.h[3].attn.c_attn.register_forward_hook(lambda _, __, output: seen.append(output))
    model(story_tokens(name, 1, 1024))
    return seen[0].view(1, 1024, 3, 12, 64).permute(2, 0, 3, 1, 4)


def fill_from_smollm2(*operands: Tensor) -> None:
    """The middle layer's queries [1, 9, 4096, 64], keys and values for the built-in story."""
    for operand, activation in zip(operands, _smollm2_activations(), strict=True):
        operand.copy_(activation)


@functools.cache
def _smollm2_activations() -> tuple[Tensor, ...]:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    seen: list[Tensor] = []
    model = load("AutoModel", name)
    del model.layers[len(model.layers) // 2 + 1 :]

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if function is torch.nn.functional.scaled_dot_product_attention:
                seen[:] = args[:3]
            return function(*args, **kwargs or {})

    with torch.no_grad(), Recorder():
        model(story_tokens(name, 1, 4096), use_cache=False)
    return tuple(seen)
