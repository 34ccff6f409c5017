"""What `compare` found. The fields are those of its JSON, so none may be renamed."""

import math
from typing import NamedTuple

import torch


class Result(NamedTuple):
    attention: str
    top_k: int | None
    seconds: float  # the best of `round_seconds`
    error: float  # the largest difference from the model's own attention
    agreement: float | None  # the share of predictions whose first choice is the same
    perplexity: float | None
    round_seconds: tuple[float, ...] = ()
    speedup: float = 1.0  # over the model's own attention
    peak_bytes: int | None = None
    same_tokens: int | None = None  # of those generated for the whole batch
    gradient_error: float | None = None
    precision: str = "highest"
    kl_divergence: float | None = None  # the mean, from the model's own predictions
    least_cosine: float | None = None  # of a hidden state with its own, for a model with no head
    unpad: bool = False
    cache: str | None = None  # the dtype that our `Cache` stores; None for the model's own cache
    cache_bytes: int | None = None  # after the prompt

    @property
    def setting(self) -> str:
        """What sets this row apart from plain fasterattn; empty if nothing does."""
        if self.unpad:
            return "unpadded"
        if self.cache is not None:
            return f"{self.cache} cache"
        if self.top_k is not None:
            return f"k={self.top_k}"
        return "" if self.precision == "highest" else self.precision


class Report(NamedTuple):
    model: str
    kind: str
    device: str
    tokens: int | None
    text_tokens: int | None  # before the cut
    compared: str  # "logit"; "hidden state" for a model with no head; or else "output"
    largest: float  # in size, under the model's own attention
    predicted: str | None  # what the perplexity is of
    results: list[Result]  # the model's own attention, ours; then unpadded, precisions, k, caches
    input: str = "text"
    input_size: str = ""
    synthetic: bool = False
    dtype: str = "float32"
    batch: int = 1
    mode: str = "forward"
    new_tokens: int | None = None  # for each sequence
    attention_share: float | None = None  # of the time on the model's own attention
    best_speedup: float | None = None  # if attention took no time
    notes: tuple[str, ...] = ()
    choices: int | None = None  # how many predictions the agreement rests on

    def noting(self, note: str) -> "Report":
        return self._replace(notes=(*self.notes, note))

    def is_exact(self, row: Result) -> bool:
        return row.top_k is None and row.precision == "highest" and row.cache in (None, self.dtype)

    def is_off(self, row: Result) -> bool:
        """By over half of the digits: rounding through a whole network stays well within that."""
        most = math.sqrt(torch.finfo(getattr(torch, self.dtype)).eps)
        return not (row.error <= most * self.largest and (row.gradient_error or 0) <= most)
