"""What a model's output means, which decides the figures of quality that suit it."""

from typing import Any, Literal

from torch import Tensor
from transformers.models.auto import modeling_auto

# A "choice" is one class among several. "scores" stand each by itself, as a reranker's does.
Head = Literal["choice", "scores", "hidden state", "output"]

_CHOOSING_TASKS = (
    "MASKED_LM", "QUESTION_ANSWERING", "NEXT_SENTENCE_PREDICTION", "CTC", "SEMANTIC_SEGMENTATION",
    "SEQUENCE_CLASSIFICATION", "TOKEN_CLASSIFICATION", "IMAGE_CLASSIFICATION",
    "AUDIO_CLASSIFICATION", "AUDIO_FRAME_CLASSIFICATION",
)  # fmt: skip
_VECTORS = "last_hidden_state", "pooler_output", "image_embeds", "text_embeds"


def head_of(model: Any, output: Any, found: Tensor) -> Head:
    """`found` is the output's prediction. It is a choice only if transformers lists the model for
    a task that makes one, and its config says nothing else."""
    if "logits" not in output and "start_logits" not in output:
        return "hidden state" if next(iter(output)) in _VECTORS else "output"
    problem = getattr(model.config, "problem_type", None)
    if found.shape[-1] == 1 or problem not in (None, "single_label_classification"):
        return "scores"
    chooses = model.can_generate() or any(is_for(model, task) for task in _CHOOSING_TASKS)
    return "choice" if chooses else "scores"


def is_for(model: Any, task: str) -> bool:
    listed = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").values()
    name = type(model).__name__
    return any(name in each if isinstance(each, tuple) else name == each for each in listed)
