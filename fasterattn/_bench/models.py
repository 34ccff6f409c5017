"""Cases that need a Hugging Face model, and download it."""

import functools
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch
from torch import Tensor

import fasterattn
from fasterattn._bench.case import OURS, Case, Contest
from fasterattn._bench.modules import module_contest
from fasterattn._core import extras


def _load(kind: str, name: str, attention: str) -> Any:
    extras.require("transformers", "huggingface")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    fasterattn.huggingface.register()
    return getattr(transformers, kind).from_pretrained(name, attn_implementation=attention)


def _tokens(name: str, batch: int, length: int) -> Tensor:
    """[batch, length] from the built-in story, repeated if it runs out."""
    import transformers

    text = (resources.files("fasterattn.cli") / "story.txt").read_text("utf-8")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    return ids[torch.arange(batch * length) % len(ids)].view(batch, length)


@dataclass(frozen=True)
class ModelCase(Case):
    """A whole model on SDPA and on fasterattn. `shape` is that of its attention calls."""

    model: str = ""
    kind: str = "AutoModel"
    training: bool = False
    new_tokens: int = 0  # if not 0, generate this many with 4 beams

    def prepare(self, device: torch.device, backend: str) -> Contest:
        modules = {name: _load(self.kind, self.model, name).to(device) for name in (OURS, "sdpa")}
        ids = _tokens(self.model, self.shape[0], self.shape[2]).to(device)
        decoder_input = {"decoder_input_ids": ids[:, : self.new_tokens]} if self.new_tokens else {}

        def generate(model: Any, _: torch.dtype) -> Tensor:
            count = self.new_tokens
            return model.generate(ids, num_beams=4, min_new_tokens=count, max_new_tokens=count)

        return module_contest(
            modules,
            lambda model, _: model(ids, **decoder_input)[0],
            self.training,
            generate if self.new_tokens else None,
        )


def fill_from_distilgpt2(*operands: Tensor) -> None:
    """The fourth layer's queries, keys and values [1, 12, 1024, 64] for the built-in story."""
    for operand, activation in zip(operands, _distilgpt2_activations(), strict=True):
        operand.copy_(activation)


@functools.cache
def _distilgpt2_activations() -> Tensor:
    name, seen = "distilbert/distilgpt2", []
    model = _load("AutoModel", name, "sdpa")
    model.h[3].attn.c_attn.register_forward_hook(lambda _, __, output: seen.append(output))
    model(_tokens(name, 1, 1024))
    return seen[0].view(1, 1024, 3, 12, 64).permute(2, 0, 3, 1, 4)


def fill_from_smollm2(*operands: Tensor) -> None:
    """The middle layer's queries [1, 9, 4096, 64], keys and values for the built-in story."""
    for operand, activation in zip(operands, _smollm2_activations(), strict=True):
        operand.copy_(activation)


@functools.cache
def _smollm2_activations() -> tuple[Tensor, ...]:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    seen: list[Tensor] = []
    model = _load("AutoModel", name, "sdpa").float()
    del model.layers[len(model.layers) // 2 + 1 :]

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if function is torch.nn.functional.scaled_dot_product_attention:
                seen[:] = args[:3]
            return function(*args, **kwargs or {})

    with torch.no_grad(), Recorder():
        model(_tokens(name, 1, 4096), use_cache=False)
    return tuple(seen)
