"""What is to be run, and on what."""

from typing import NamedTuple

import torch

MAX_TOKENS, NEW_TOKENS, AUDIO_SECONDS, TEXTS = 1024, 32, 10.0, 32  # the defaults


class Request(NamedTuple):
    model: str
    device: torch.device
    dtype: torch.dtype
    batch: int
    mode: str  # forward, generate, decode or train
    # These suit only some models or modes, so one that was not given is None.
    text: str | None = None
    max_tokens: int | None = None
    image_size: int | None = None
    audio_seconds: float | None = None
    new_tokens: int | None = None
    unpad: bool = False  # and so the batch is of several texts, not of copies of one
    lengths: list[int] | None = None  # with `unpad`: the batch is the text, cut at each of these

    @property
    def tokens_to_generate(self) -> int | None:
        return (self.new_tokens or NEW_TOKENS) if self.mode in ("generate", "decode") else None

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")
