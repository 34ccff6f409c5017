"""Batches of unequal texts in torch's own encoder, and in sentence-transformers."""

import copy
import importlib.util
import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fasterattn._bench.cases.modules import module_contest
from fasterattn._bench.cases.whole_model import lengths_with
from fasterattn._bench.harness.case import OURS, OWN_PADDED, Case, Contest, errors_if_right
from fasterattn._bench.models.story import story_sentences
from fasterattn._bench.peers.optional import missing_package, onnx_session
from fasterattn._convert import convert
from fasterattn.testing._rule import deviation

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class TorchEncoderCase(Case):
    """A `TransformerEncoder` of 6 layers in eval, converted with no argument."""

    share: float = 0.3

    def prepare(self, device: torch.device, backend: str) -> Contest:
        batch, heads, length, size = self.shape
        layer = nn.TransformerEncoderLayer(heads * size, heads, 4 * heads * size, batch_first=True)
        own = nn.TransformerEncoder(layer, 6).to(device)
        x = torch.randn(batch, length, heads * size, device=device)
        padding = (torch.arange(length) >= lengths_with(self.share, batch, length)[:, None]).to(
            device
        )

        def run(model: nn.Module, dtype: torch.dtype) -> Tensor:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The PyTorch API of nested tensors")
                return model(x.to(dtype), src_key_padding_mask=padding)

        return module_contest({OURS: convert(copy.deepcopy(own)), "torch.nn": own}, run, False)


@dataclass(frozen=True)
class EncodeCase(Case):
    """sentence-transformers' `encode` of the story's sentences, which it sorts by length."""

    model: str = MINILM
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
