"""Turns a text into a model's inputs, and something for it to predict."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fasterattn._bench.errors import CommandError
from fasterattn._bench.models.heads import is_for
from fasterattn._bench.models.request import MAX_TOKENS, Request
from fasterattn._bench.models.story import story, story_sentences
from fasterattn._bench.models.task import ANSWER_TOKENS, IGNORED, Task, answering

_MASK_EVERY = 7  # near the 15% of tokens that masked language models are trained to fill in


def text_task(request: Request, model: Any, tokenizer: Any) -> Task:
    name = request.model
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes up an empty one
        raise CommandError(f"{name} has no tokenizer files")
    limit = min(request.max_tokens or MAX_TOKENS, _room_for_text(request, model, tokenizer))
    texts = _texts(request)
    text_tokens = max(map(len, tokenizer(texts)["input_ids"]))
    cuts = [(texts[0], n) for n in request.lengths or ()] or [(text, limit) for text in texts]
    encoded = [
        tokenizer(text, truncation=True, max_length=length, return_special_tokens_mask=True)
        for text, length in cuts
    ]
    side = "left" if request.mode == "generate" else "right"

    def padded(rows: list[list[int]], fill: int) -> Tensor:
        tensors = [torch.tensor(row, dtype=torch.long, device=model.device) for row in rows]
        return pad_sequence(tensors, True, fill, side)

    ids = padded([each["input_ids"] for each in encoded], tokenizer.pad_token_id or 0)
    mask = padded([[1] * len(each["input_ids"]) for each in encoded], 0)
    ordinary = padded([each["special_tokens_mask"] for each in encoded], 1) == 0
    if ids.shape[1] < 2 or not ordinary.any():
        raise CommandError("the text is too short: it must give at least two tokens")
    known = getattr(model.config.get_text_config(), "vocab_size", None) or math.inf
    if ids.max() >= known and not model.config.is_encoder_decoder:
        raise CommandError(
            f"the tokenizer of {name} gives the token {int(ids.max())}, but its model knows "
            f"only {known}"
        )

    tokens = ids.shape[1]
    prompt = {"input_ids": ids, "attention_mask": mask}
    task = Task(
        model, "encoder", {"input_ids": ids}, f"{tokens:,} tokens", tokens=tokens,
        text_tokens=text_tokens,
    )  # fmt: skip
    if request.unpad:
        size = f"{len(ids)} texts of up to {task.size}, {1 - mask.float().mean():.0%} padding"
        task = task._replace(inputs=prompt, size=size)
    if tokens < text_tokens:
        text = "The longest text" if request.unpad else "The text"
        task = task.noting(f"{text} has {text_tokens:,} tokens and was cut to {tokens:,}.")
    if {"vision_config", "audio_config"} & model.config.sub_configs.keys():
        task = task.noting("The model ran on text alone, without its image or sound tower.")
    if model.config.is_encoder_decoder:
        task = task._replace(kind="encoder-decoder")
        if not model.can_generate():
            return task._replace(inputs=task.inputs | {"decoder_input_ids": ids})
        return answering(task._replace(prompt=prompt), 0, min(ANSWER_TOKENS, tokens - 1))
    if is_for(model, "MASKED_LM"):
        return _filling_in(task, ids, ordinary, tokenizer.mask_token_id)
    if model.can_generate():
        return _continuing(task._replace(kind="decoder", prompt=prompt), ids, request)
    causal = any(getattr(module, "is_causal", False) for module in model.modules())
    return task._replace(kind="decoder") if causal else task


def _texts(request: Request) -> list[str]:
    if not request.unpad or request.lengths:
        return [story() if request.text is None else request.text]
    lines = story_sentences() if request.text is None else request.text.split("\n")
    texts = [line.strip() for line in lines if line.strip()][: request.batch]
    if len(texts) < 2:
        raise CommandError("--unpad needs a batch of at least two texts, each on a line of its own")
    return texts


def _room_for_text(request: Request, model: Any, tokenizer: Any) -> int:
    """A decoder's new tokens take positions from its text."""
    longest, new_tokens = _longest_input(model, tokenizer), request.tokens_to_generate
    if new_tokens is None or model.config.is_encoder_decoder or not model.can_generate():
        return longest
    if longest - new_tokens < 2:
        raise CommandError(
            f"--new-tokens {new_tokens} leaves no room for a text: {request.model} takes "
            f"{longest:,} tokens in all"
        )
    return longest - new_tokens


def _continuing(task: Task, ids: Tensor, request: Request) -> Task:
    following = ids[:, 1:]
    if task.real is not None:
        following = following.masked_fill(~(task.real[:, 1:] & task.real[:, :-1]), IGNORED)
    return task._replace(
        inputs=task.inputs | {"use_cache": request.tokens_to_generate is not None},
        targets=torch.nn.functional.pad(following, (0, 1), value=IGNORED),
        predicted="each next token",
    )


def _filling_in(task: Task, ids: Tensor, ordinary: Tensor, mask_id: int | None) -> Task:
    if mask_id is None:
        return task
    hidden = ordinary & (ordinary.cumsum(1) % _MASK_EVERY == 1)
    return task._replace(
        inputs=task.inputs | {"input_ids": ids.masked_fill(hidden, mask_id)},
        targets=ids.masked_fill(~hidden, IGNORED),
        predicted=f"every {_MASK_EVERY}th token, masked",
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
