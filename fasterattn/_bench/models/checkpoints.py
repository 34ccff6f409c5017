"""Loads a Hugging Face model exactly as it was saved, or says what is wrong with it."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.image_processing_base import ImageProcessingMixin

from fasterattn._bench.errors import CommandError, blaming
from fasterattn._bench.models.heads import is_for

_LFS_POINTER = b"version https://git-lfs"
_PROCESSOR_FILES = r"(pre)?processor_config\.json"
# A model with no head is compared by its last hidden state, which its pooler comes after.
# wav2vec2 and its kin hide frames behind `masked_spec_embed`, but only in training.
_NEVER_SCORED = re.compile(r"(encoder\.)?pooler\..*|(.*\.)?masked_spec_embed")


def config_and_class(name: str) -> tuple[Any, Any]:
    with _reading(name, "config.json", "config.json"):
        config = _config(name)
        # The class that was saved has the checkpoint's own head.
        saved = (config.architectures or [""])[0]
        model_class = getattr(transformers, saved, None)
        if model_class is None:
            bare: Any = transformers.MODEL_MAPPING.get(type(config), None)
            model_class = bare if isinstance(bare, type) else transformers.AutoModel
    return config, model_class


def tokenizer_of(name: str) -> Any:
    with _reading(name, "tokenizer", r"(tokenizer|vocab|merges|spiece|sentencepiece).*"):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    longest = tokenizer.model_max_length
    if not (isinstance(longest, int | float) and longest >= 0):
        raise CommandError(
            f"the tokenizer of {name} has a model_max_length of {longest!r}, expected a length"
        )
    return tokenizer


def feature_extractor_of(name: str) -> Any:
    with _reading(name, "feature extractor", _PROCESSOR_FILES):
        return transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)


def image_settings_of(name: str) -> dict[str, Any]:
    """Those of its image processor, if it has one. Building that could need torchvision."""
    with _reading(name, "image processor", _PROCESSOR_FILES):
        try:
            return ImageProcessingMixin.get_image_processor_dict(name)[0]
        except OSError:
            if _files(name, _PROCESSOR_FILES):
                raise
            return {}


def model_of(name: str, config: Any, model_class: Any, dtype: torch.dtype) -> Any:
    with _reading(name, "weights", r".*\.safetensors|pytorch_model.*\.bin|.*\.index\.json"):
        try:
            model, loading = model_class.from_pretrained(
                name, dtype=dtype, return_dict=True, trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # so that they are listed, for `_check_weights`
            )  # fmt: skip
        except Exception:
            fault = f"cannot build a model from the config.json of {name}"
            with blaming(fault), torch.device("meta"):  # with no weights, to tell which is at fault
                getattr(model_class, "from_config", model_class)(config)
            raise
    # An embedding model may keep the class that it was pretrained as, with none of that head.
    body = f"{model.base_model_prefix}."
    if is_for(model, "MASKED_LM") and not model.can_generate():
        head = {key for key, _ in model.named_parameters() if not key.startswith(body)}
        if head and head <= (missing := set(loading["missing_keys"])):
            loading["missing_keys"] = {key for key in missing if key.startswith(body)}
            model = model.base_model
    _check_weights(name, model, loading)
    return model.eval()


def _config(name: str) -> Any:
    if Path(name).exists() and not Path(name, "config.json").is_file():
        raise CommandError(f"{name} is not a model's folder: it has no config.json")
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError:
        if Path(name).exists():
            raise
        raise CommandError(
            f"cannot find the model {name}: it is not a folder, and the Hugging Face Hub does not "
            "have it, needs a login for it or cannot be reached"
        ) from None


@contextlib.contextmanager
def _reading(name: str, part: str, file_names: str) -> Iterator[None]:
    """Blames a failure on a file that matches and is plainly damaged, or else on `part`."""
    with blaming(f"cannot load the {part} of {name}"):
        try:
            yield
        except Exception:
            for path in _files(name, file_names):
                _check_file(path)
            raise


def _files(name: str, file_names: str) -> list[Path]:
    return [path for path in sorted(Path(name).glob("*")) if re.fullmatch(file_names, path.name)]


def _check_file(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise CommandError(
                f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`"
            )
    if path.suffix == ".json":
        with blaming(f"{path} is not valid JSON"):
            json.loads(path.read_text("utf-8"))


def _check_weights(name: str, model: Any, loading: dict[str, Any]) -> None:
    """transformers fills what does not fit with random numbers, and drops what is left over."""
    if mismatched := loading["mismatched_keys"]:
        key, stored, wanted = min(mismatched)
        raise CommandError(
            f"the weights of {name} do not fit its config.json: {key} has shape {list(stored)}, "
            f"expected {list(wanted)}"
        )
    if missing := [key for key in loading["missing_keys"] if not _NEVER_SCORED.fullmatch(key)]:
        raise CommandError(f"{name} has missing weights, which would be random: {_some(missing)}")

    def in_any_layer(key: str) -> str:
        return re.sub(r"\.\d+\.", "..", key.removeprefix(f"{model.base_model_prefix}."))

    # Other heads' weights are often stored too, and do no harm.
    own = set(map(in_any_layer, model.state_dict()))
    surplus = [
        key
        for key in loading["unexpected_keys"]
        if own & {in_any_layer(key), re.sub(r"\.bias$", ".weight", in_any_layer(key))}
    ]
    if surplus:
        raise CommandError(
            f"{name} has weights for more layers or biases than its config.json: {_some(surplus)}"
        )


def _some(keys: Collection[str]) -> str:
    return min(keys) + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")
