"""A case made from the problem that a user describes."""

from dataclasses import dataclass

import torch

from fasterattn._bench.calls import AttentionCase
from fasterattn._bench.peers import OWN_DENSE, SDPA_BACKENDS, Options

# The textbook code holds several copies of all the scores. Past this, it is left out.
_MOST_TEXTBOOK_SCORES = 2**27


@dataclass(frozen=True)
class UserProblem:
    """If there are more keys than queries, the queries come last, as with a KV cache."""

    shape: tuple[int, int, int, int]
    keys: int
    key_heads: int
    dtype: torch.dtype
    causal: bool
    window: tuple[int, int] | None
    top_k: int | None
    backward: bool

    @property
    def is_positional(self) -> bool:
        return self.causal or self.window is not None

    @property
    def operand_bytes(self) -> int:
        batch, heads, queries, size = self.shape
        rows = heads * queries + 2 * self.key_heads * self.keys
        return batch * rows * size * self.dtype.itemsize

    def to_case(self, on_gpu: bool) -> AttentionCase:
        return AttentionCase(
            self._family(), self.shape, keys=None if self.keys == self.shape[2] else self.keys,
            key_heads=self.key_heads, dtype=self.dtype, backward=self.backward,
            options=self._options, peers=self._peers(on_gpu),
        )  # fmt: skip

    def _family(self) -> str:
        """Names every choice that the shape does not, so that only like is compared with like."""
        parts = [str(self.dtype).removeprefix("torch.")]
        parts += [f"{self.key_heads} key heads"] * (self.key_heads != self.shape[1])
        parts += ["causal"] * self.causal
        parts += ["window {},{}".format(*self.window)] if self.window else []
        parts += [f"k={self.top_k}"] * (self.top_k is not None)
        return ", ".join([*parts, "forward+backward" if self.backward else "forward"])

    def _options(self, _: int, __: int, queries: int, keys: int) -> Options:
        options: Options = {"causal": self.causal, "window": self.window, "top_k": self.top_k}
        options["query_offset"] = keys - queries if self.is_positional else None
        return {name: option for name, option in options.items() if option}

    def _peers(self, on_gpu: bool) -> tuple[str, ...]:
        batch, heads, queries, _ = self.shape
        grouped, inference = self.key_heads != heads, not self.backward and not on_gpu
        plain_or_causal = self.window is None and (not self.causal or self.keys == queries)
        takes_part = {
            OWN_DENSE: self.top_k is not None,
            "sdpa": True,
            **dict.fromkeys(SDPA_BACKENDS, on_gpu),
            "sdpa-folded": grouped and (queries == 1 or not self.is_positional),
            "textbook": batch * heads * queries * self.keys <= _MOST_TEXTBOOK_SCORES,
            "onnxruntime": inference and not grouped and plain_or_causal
            and self.dtype is torch.float32,
            **dict.fromkeys(
                ("openvino", "zentorch"),
                inference and not grouped and self.dtype is not torch.float64,
            ),
        }  # fmt: skip
        return tuple(name for name, takes in takes_part.items() if takes)
