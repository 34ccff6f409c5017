"""What a benchmark case is."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from fasterattn.testing._rule import Deviation

OURS = "fasterattn"
# As peers: ourselves with every key, no rounding, the padding, a float32 cache, or a mask of -inf.
OWN_DENSE = "fasterattn-dense"
OWN_EXACT = "fasterattn-exact"
OWN_PADDED = "fasterattn-padded"
OWN_FLOAT32 = "fasterattn-float32"
OWN_INFINITE = "fasterattn-inf"
CHECKED_ROWS = 16


@dataclass(frozen=True)
class Contest:
    """A case with its inputs made. Contenders are called in turn on the same tensors."""

    contenders: dict[str, Callable[[], object]]
    # The error of each contender that solves the same problem. Raises WrongResult if ours fails.
    check: Callable[[], dict[str, float]]
    refresh: Callable[[], object] = lambda: None  # draws new inputs in place
    # What the problem needs at the least, over visible pairs only: for the share of the limit.
    flops: float | None = None
    bytes: float = 0
    has_limit: bool = True  # False if ours need not do those operations in floats
    unavailable: Mapping[str, str] = field(default_factory=dict)  # why each missing peer cannot run
    # For a whole model: measures the part of its time on SDPA that goes to attention, from 0 to 1.
    attention_share: Callable[[], float] | None = None
    quality: Mapping[str, float | None] | None = None  # of a whole model's predictions
    # Entered around a contender's calls, so that its time does not include a switch of backends.
    around: Callable[[str], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


@dataclass(frozen=True)
class Case(ABC):
    family: str
    shape: tuple[int, int, int, int]  # B, H, L, E
    floors: Mapping[str, float] = field(default_factory=dict)  # least speed-up over each peer
    keys: int | None = None  # S, if it is not L
    dtype: torch.dtype = torch.float32
    for_gpu: bool = False  # whether the sizes and floors are a GPU's, and not the CPU's
    replayed: bool = False  # timed as a CUDA graph, which leaves out the host's time
    fixed_tokens: int | None = None  # B x L, if the family keeps that fixed as L grows
    best_mkl: bool = False  # whether it may be timed only with torch's MKL at its best

    @property
    def name(self) -> str:
        words = "".join(c if c.isalnum() else " " for c in self.family).split()
        size = "x".join(map(str, self.shape)) + ("" if self.keys is None else f"-on-{self.keys}")
        return "-".join([*words, size]).lower()

    @property
    def title(self) -> str:
        """As the table prints it."""
        return f"{self.family} {describe_size(self.shape, self.key_count)}"

    @property
    def key_count(self) -> int:
        return self.shape[2] if self.keys is None else self.keys

    @property
    def checked_rows(self) -> torch.Tensor:
        """The queries whose results are judged at full size."""
        return torch.linspace(0, self.shape[2] - 1, CHECKED_ROWS).long().unique()

    @abstractmethod
    def prepare(self, device: torch.device, backend: str) -> Contest:
        """`backend` is fasterattn's own for `device`."""


def is_users(contender: str) -> bool:
    """Whether it is a function of the user's, which goes by its `MODULE:NAME`."""
    return ":" in contender


def describe_size(shape: Sequence[int], keys: int) -> str:
    return ",".join(map(str, shape)) + ("" if keys == shape[2] else f" on {keys}")


class WrongResult(Exception):
    """fasterattn's result is outside the tolerance rule, so its time would mean nothing."""


def require_right(deviations: Iterable[Deviation]) -> None:
    for found in deviations:
        if not found.passes:
            raise WrongResult(f"{found.name}: error {found.error:.2e}, allowed {found.allowed:.2e}")


def errors_if_right(deviations: list[Deviation]) -> dict[str, float]:
    """`deviations` are named after contenders."""
    require_right(found for found in deviations if found.name == OURS)
    return {found.name: found.error for found in deviations}
