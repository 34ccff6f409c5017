"""Whole models on batches of unequal texts, with `unpad=True`."""

import copy
import importlib.util
import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fasterattn._bench.case import OURS, Case, Contest, errors_if_right
from fasterattn._bench.models import converted_copy, load, story_sentences, story_tokens
from fasterattn._bench.modules import module_contest
from fasterattn._bench.optional_peers import missing_package, onnx_session
from fasterattn._bench.peers import OWN_PADDED
from fasterattn._convert import convert
from fasterattn.testing._verify import deviation

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def real_tokens(batch: int, length: int, share: float) -> Tensor:
    """[batch, length]. As with real texts, a few rows are long and most are short."""
    ranks = torch.linspace(0, 1, batch)
    curves = ranks ** torch.linspace(0, 20, 2001)[:, None]
    lengths = (length * (share / 4 + (1 - share / 4) * curves)).round()
    nearest = (lengths.mean(1) / length - share).abs().argmin()
    order = torch.randperm(batch, generator=torch.Generator().manual_seed(0))
    return torch.arange(length) < lengths[nearest, order, None]


@dataclass(frozen=True)
class UnpaddedCase(Case):
    """An encoder's hidden states; or a decoder's prefill, with its padding on the left."""

    model: str = _MINILM
    share: float = 0.3  # of the tokens that are real
    training: bool = False
    is_decoder: bool = False

    def prepare(self, device: torch.device, backend: str) -> Contest:
        own = load("AutoModelForCausalLM" if self.is_decoder else "AutoModel", self.model)
        batch, _, length, _ = self.shape
        ids = story_tokens(self.model, batch, length).to(device)
        real = real_tokens(batch, length, self.share).to(device)

        def run(model: Any, _: torch.dtype) -> Tensor:
            if self.is_decoder:
                return model(ids, real.flip(1).long(), use_cache=True, logits_to_keep=1).logits
            return model(ids, real.long()).last_hidden_state[real]

        modules = {
            OURS: converted_copy(own.to(device), unpad=True),
            OWN_PADDED: converted_copy(own),
            own.config._attn_implementation: own,
        }
        return module_contest(modules, run, self.training)


@dataclass(frozen=True)
class TorchEncoderCase(Case):
    """A `TransformerEncoder` of 6 layers in eval, converted with no argument."""

    share: float = 0.3

    def prepare(self, device: torch.device, backend: str) -> Contest:
        batch, heads, length, size = self.shape
        layer = nn.TransformerEncoderLayer(heads * size, heads, 4 * heads * size, batch_first=True)
        own = nn.TransformerEncoder(layer, 6).to(device)
        x = torch.randn(batch, length, heads * size, device=device)
        padding = ~real_tokens(batch, length, self.share).to(device)

        def run(model: nn.Module, dtype: torch.dtype) -> Tensor:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
                return model(x.to(dtype), src_key_padding_mask=padding)

        return module_contest({OURS: convert(copy.deepcopy(own)), "torch.nn": own}, run, False)


@dataclass(frozen=True)
class EncodeCase(Case):
    """sentence-transformers' `encode` of the story's sentences, which it sorts by length."""

    model: str = _MINILM
    in_onnx: str = "Xenova/all-MiniLM-L6-v2"

    def prepare(self, device: torch.device, backend: str) -> Contest:
        if not importlib.util.find_spec("sentence_transformers"):
            raise OSError("this case needs sentence-transformers")
        from sentence_transformers import SentenceTransformer

        own = SentenceTransformer(self.model, device=str(device))
        models = {
            OURS: convert(copy.deepcopy(own), unpad=True),
            OWN_PADDED: convert(copy.deepcopy(own)),
            "sdpa": own,
        }
        missing = missing_package("onnxruntime") if device.type == "cpu" else "a CPU"
        if not missing:
            models["onnxruntime"] = self._on_onnx_runtime(copy.deepcopy(own))

        def encode(model: Any) -> Tensor:
            return model.encode(story_sentences(), batch_size=self.shape[0], convert_to_tensor=True)

        def check() -> dict[str, float]:
            plain, exact = encode(own), encode(copy.deepcopy(own).double())
            return errors_if_right(
                [deviation(n, encode(x), plain, exact) for n, x in models.items()]
            )

        contest = Contest({name: partial(encode, model) for name, model in models.items()}, check)
        return replace(contest, unavailable={"onnxruntime": f"needs {missing}"} if missing else {})

    def _on_onnx_runtime(self, sentence_model: Any) -> Any:
        """With the same tokenising, sorting and pooling round it."""
        from huggingface_hub import hf_hub_download
        from transformers.modeling_outputs import BaseModelOutput

        session = onnx_session(hf_hub_download(self.in_onnx, "onnx/model.onnx"))

        def forward(**given: Any) -> BaseModelOutput:
            feed = {each.name: given[each.name].numpy() for each in session.get_inputs()}
            hidden: Any = torch.from_numpy(session.run(None, feed)[0])
            return BaseModelOutput(hidden)

        sentence_model[0].auto_model.forward = forward
        return sentence_model


_TEXTS = 32, 12, 256, 32
# fmt: off
CASES: list[Case] = [
    UnpaddedCase("MiniLM, 30% real", _TEXTS, {"sdpa": 3}),
    UnpaddedCase("MiniLM training step, 30% real", _TEXTS, {"sdpa": 2.5}, training=True),
    UnpaddedCase("MiniLM, 80% real", _TEXTS, {"sdpa": 1}, share=0.8),
    UnpaddedCase("MiniLM, no padding", _TEXTS, {"sdpa": 0.95}, share=1),
    UnpaddedCase("MPNet, 30% real", (16, 12, 256, 64),
                 model="sentence-transformers/all-mpnet-base-v2"),
    UnpaddedCase("SmolLM2 prefill, 30% real", (8, 9, 512, 64), is_decoder=True,
                 model="HuggingFaceTB/SmolLM2-135M-Instruct"),
    TorchEncoderCase("TransformerEncoder, 30% real", _TEXTS, {"torch.nn": 1.3}),
    EncodeCase("MiniLM encode, sorted sentences", (32, 12, 48, 32)),
]
# fmt: on
