"""Turns a text into a model's inputs, and something for it to predict."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from fasterattn.cli._checkpoints import model_and_tokenizer
from fasterattn.cli.errors import CommandError, blaming

IGNORED = -100  # a target that is not scored
_MASK_EVERY = 7  # near the 15% of tokens that masked language models are trained to fill in
_ANSWER_TOKENS = 48


class Task(NamedTuple):
    name: str
    model: Any
    kind: str
    inputs: dict[str, Any]
    tokens: int
    text_tokens: int
    targets: Tensor | None = None  # [1, positions]: the right token for each row of logits
    predicted: str | None = None  # the targets, in words


def load(name: str, text: str, max_tokens: int, device: torch.device) -> Task:
    with _quiet(), blaming(f"cannot run {name} on the text"):
        model, tokenizer = model_and_tokenizer(name, device)
        limit = min(max_tokens, _longest_input(model, tokenizer))
        text_tokens = len(tokenizer(text)["input_ids"])
        encoded = tokenizer(
            text, truncation=True, max_length=limit, return_special_tokens_mask=True
        )
        ids = torch.tensor([encoded["input_ids"]], dtype=torch.long, device=model.device)
        ordinary = ids.new_tensor([encoded["special_tokens_mask"]]) == 0
        if ids.shape[1] < 2 or not ordinary.any():
            raise CommandError("the text is too short: it must give at least two tokens")
        known = getattr(model.config.get_text_config(), "vocab_size", None) or math.inf
        if ids.max() >= known and not model.config.is_encoder_decoder:
            raise CommandError(
                f"the tokenizer of {name} gives the token {int(ids.max())}, but its model knows "
                f"only {known}"
            )
        task = Task(name, model, "encoder", {"input_ids": ids}, ids.shape[1], text_tokens)
        if model.config.is_encoder_decoder:
            return _answering(task._replace(kind="encoder-decoder"), ids)
        if _is_one_of(model, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES):
            return _filling_in(task, ids, ordinary, tokenizer.mask_token_id)
        if model.can_generate():
            return _continuing(task._replace(kind="decoder"), ids)
        causal = any(getattr(module, "is_causal", False) for module in model.modules())
        return task._replace(kind="decoder") if causal else task


def _continuing(task: Task, ids: Tensor) -> Task:
    return task._replace(
        inputs=task.inputs | {"use_cache": False},
        targets=torch.nn.functional.pad(ids[:, 1:], (0, 1), value=IGNORED),
        predicted="each next token",
    )


def _filling_in(task: Task, ids: Tensor, ordinary: Tensor, mask_id: int | None) -> Task:
    if mask_id is None:
        return task
    hidden = ordinary & (ordinary.cumsum(1) % _MASK_EVERY == 1)
    return task._replace(
        inputs={"input_ids": ids.masked_fill(hidden, mask_id)},
        targets=ids.masked_fill(~hidden, IGNORED),
        predicted=f"every {_MASK_EVERY}th token, masked",
    )


def _answering(task: Task, ids: Tensor) -> Task:
    """A text has no one right translation or summary, so the model's own answer stands for it."""
    if not task.model.can_generate():
        return task._replace(inputs=task.inputs | {"decoder_input_ids": ids})
    answer = task.model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, num_beams=1,
        max_new_tokens=min(_ANSWER_TOKENS, max(ids.shape[1] - 1, 1)), min_length=0,
        forced_eos_token_id=None,
    )  # fmt: skip
    return task._replace(
        inputs=task.inputs | {"decoder_input_ids": answer[:, :-1], "use_cache": False},
        targets=answer[:, 1:],
        predicted="the model's own greedy answer",
    )


def _longest_input(model: Any, tokenizer: Any) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or -1
    for name, module in model.named_modules():
        # RoBERTa and its kin count positions from past the padding index.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None):
            positions -= module.padding_idx + 1
            break
    limit = tokenizer.model_max_length
    return int(min(limit, positions) if positions > 0 else limit)


def _is_one_of(model: Any, class_names: dict[str, str]) -> bool:
    return type(model).__name__ in class_names.values()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Keeps transformers' advice and progress bars out of the command's output."""
    logging = transformers.utils.logging
    verbosity, with_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(verbosity)
        if with_bars:
            logging.enable_progress_bar()
