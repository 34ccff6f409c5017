"""A case made from the problem that a user describes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fasterattn._bench.cases.precision import PrecisionCase
from fasterattn._bench.cases.users_function import FunctionCase
from fasterattn._bench.harness.case import OWN_DENSE, OWN_EXACT, Case
from fasterattn._bench.peers import SDPA_BACKENDS, Options
from fasterattn._core.settings import Precision

# The textbook code holds several copies of all the scores. Past this, it is left out.
_MOST_TEXTBOOK_SCORES = 2**27
# The check makes float64 copies of the operands, and each contender has an output and gradients.
_MEMORY_OVER_OPERANDS = 16
_BYTES_PER_MASKED_PAIR = 8  # SDPA's mask, as bools and as numbers, and the optional peers'
_COPIES_OF_A_BIAS = 4


@dataclass(frozen=True)
class UserProblem:
    """If there are more keys than queries, the queries come last, as with a KV cache."""

    shape: tuple[int, int, int, int]
    keys: int
    key_heads: int
    dtype: torch.dtype
    causal: bool
    window: tuple[int, int] | None
    padding: float  # the share of the keys that are hidden, at the ends of the sequences
    bias: bool
    top_k: int | None
    precision: Precision
    backward: bool

    @property
    def is_positional(self) -> bool:
        return self.causal or self.window is not None

    @property
    def needed_bytes(self) -> int:
        """Roughly, to check and time it with its peers."""
        batch, heads, queries, size = self.shape
        rows = batch * (heads * queries + 2 * self.key_heads * self.keys)
        pairs = queries * self.keys * (batch if self.padding else 1)
        needed = _MEMORY_OVER_OPERANDS * rows * size * self.dtype.itemsize
        needed += _COPIES_OF_A_BIAS * heads * pairs * self.dtype.itemsize * self.bias
        return needed + _BYTES_PER_MASKED_PAIR * pairs * (self.is_positional and self._needs_mask)

    @property
    def _needs_mask(self) -> bool:
        """Whether SDPA's `is_causal` cannot say it all."""
        is_shifted = self.causal and self.keys != self.shape[2]
        return bool(self.window or self.padding or self.bias or is_shifted)

    def to_case(
        self, on_gpu: bool, target: str | None, function: Callable[..., Any] | None
    ) -> Case:
        """With the user's `function`, if there is one, under the name `target`."""
        fields: dict[str, Any] = {
            "keys": None if self.keys == self.shape[2] else self.keys, "key_heads": self.key_heads,
            "dtype": self.dtype, "backward": self.backward, "options": self._options,
            "peers": self._peers(on_gpu), "precision": self.precision,
        }  # fmt: skip
        if target is None or function is None:
            return PrecisionCase(self._family(), self.shape, **fields)
        return FunctionCase(self._family(), self.shape, target=target, function=function, **fields)

    def _family(self) -> str:
        """Names every choice that the shape does not, so that only like is compared with like."""
        parts = [str(self.dtype).removeprefix("torch.")]
        parts += [f"{self.key_heads} key heads"] * (self.key_heads != self.shape[1])
        parts += ["causal"] * self.causal
        parts += ["window {},{}".format(*self.window)] if self.window else []
        parts += [f"{100 * self.padding:g}% padding"] * bool(self.padding)
        parts += ["bias"] * self.bias
        parts += [f"k={self.top_k}"] * (self.top_k is not None)
        parts += [f"{self.precision} precision"] * (self.precision != "highest")
        return ", ".join([*parts, "forward+backward" if self.backward else "forward"])

    def _options(self, batch: int, heads: int, queries: int, keys: int) -> Options:
        options: Options = {"causal": self.causal, "window": self.window, "top_k": self.top_k}
        options["query_offset"] = keys - queries if self.is_positional else None
        options = {name: option for name, option in options.items() if option}
        if self.padding:
            options["mask"] = _real_keys(batch, keys, self.padding)
        if self.bias:
            bias = torch.randn(1, heads, queries, keys, dtype=self.dtype)
            options |= {"bias": bias, "fixed_bias": True}
        return options

    def _peers(self, on_gpu: bool) -> tuple[str, ...]:
        batch, heads, queries, _ = self.shape
        grouped, inference = self.key_heads != heads, not self.backward and not on_gpu
        takes_part = {
            OWN_DENSE: self.top_k is not None,
            OWN_EXACT: self.precision != "highest",
            "sdpa": True,
            **dict.fromkeys(SDPA_BACKENDS, on_gpu),
            "sdpa-folded": grouped and not (self.padding or self.bias)
            and (queries == 1 < self.keys or not self.is_positional),
            "textbook": batch * heads * queries * self.keys <= _MOST_TEXTBOOK_SCORES,
            "onnxruntime": inference and not grouped and not self._needs_mask
            and self.dtype is torch.float32,
            **dict.fromkeys(
                ("openvino", "zentorch"),
                inference and not grouped and self.dtype is not torch.float64,
            ),
        }  # fmt: skip
        return tuple(name for name, takes in takes_part.items() if takes)


def _real_keys(batch: int, keys: int, padding: float) -> Tensor:
    """bool [B, 1, 1, S]. The lengths rise in equal steps, as widely as their mean permits."""
    steps = (2 * torch.arange(batch) + 1) / batch - 1
    lengths = (keys * (1 - padding + min(padding, 1 - padding) * steps)).round().clamp(min=1)
    return torch.arange(keys) < lengths[:, None, None, None]
