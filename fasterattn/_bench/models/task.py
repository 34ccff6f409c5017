"""A loaded model with its inputs, and something for it to predict."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

IGNORED = -100  # a target that is not scored
ANSWER_TOKENS = 48


class Task(NamedTuple):
    model: Any
    kind: str  # encoder, decoder or encoder-decoder
    inputs: dict[str, Any]  # of one forward pass
    size: str  # of one input, in words
    medium: str = "text"  # or image or sound, which are synthetic
    tokens: int | None = None
    text_tokens: int | None = None  # before the cut
    targets: Tensor | None = None  # [batch, positions]: the right token for each row of logits
    predicted: str | None = None  # the targets, in words
    prompt: dict[str, Any] | None = None  # the inputs of `generate`, if the model can
    notes: tuple[str, ...] = ()  # what a reader of the results must know
    new_cache: Callable[[], Any] | None = None  # in place of the model's own

    @property
    def real(self) -> Tensor | None:
        """[batch, positions], if a text's padding is to be left out of the scores."""
        mask = self.inputs.get("attention_mask") if self.medium == "text" else None
        return None if mask is None else mask.bool()

    def noting(self, note: str) -> "Task":
        return self._replace(notes=(*self.notes, note))


def greedy(model: Any, prompt: dict[str, Any] | None, least: int, most: int) -> Tensor:
    """[batch, tokens]: from `least` to `most` new ones, after the prompt or a start token."""
    from transformers import GenerationMixin

    assert prompt is not None
    # Whisper's own `generate` transcribes in segments, and decides for itself how many.
    generate: Any = type(model).generate if "input_ids" in prompt else GenerationMixin.generate
    return generate(
        model, **prompt, do_sample=False, num_beams=1, num_return_sequences=1,
        min_new_tokens=least, max_new_tokens=most, forced_eos_token_id=None, use_cache=True,
        disable_compile=True, return_dict_in_generate=False,
    )  # fmt: skip


def answering(task: Task, least: int, most: int) -> Task:
    """An input has no one right translation or summary, so the model's own answer stands for it."""
    answer = greedy(task.model, task.prompt, least, most)
    return task._replace(
        inputs=task.inputs | {"decoder_input_ids": answer[:, :-1], "use_cache": False},
        targets=answer[:, 1:],
        predicted="the model's own greedy answer",
    )


def longest_answer(model: Any) -> int | None:
    """How many tokens an encoder-decoder can give after its start token; None if unbounded."""
    config = getattr(model.config, "decoder", None) or model.config
    for name in ("max_target_positions", "max_position_embeddings"):
        if positions := getattr(config, name, None):
            return int(positions) - 1
    return None
