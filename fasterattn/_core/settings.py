"""The choices that a user makes once for a model or a block of code, and not for each call."""

from typing import Any, Final, Literal, NamedTuple, get_args

from fasterattn._core import checks
from fasterattn._core.errors import ArgumentTypeError, ArgumentValueError

Precision = Literal["highest", "high", "low"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
HIGHEST: Final = "highest"
# The promise, for each head of each sequence: the norm of the error over that of the exact output.
TOLERANCES: dict[Precision, float] = {"high": 2e-3, "low": 6e-2}


def checked_precision(precision: Any) -> Precision:
    if isinstance(precision, str) and precision in PRECISIONS:
        return PRECISIONS[PRECISIONS.index(precision)]
    error = ArgumentValueError if isinstance(precision, str) else ArgumentTypeError
    raise error("precision", f'must be "highest", "high" or "low", got {precision!r}')


class Settings(NamedTuple):
    """Each field is a keyword of every entry point, an attribute of the modules, and an entry of a
    Hugging Face config. None has a default here, so an entry point cannot leave one out.
    """

    top_k: int | None
    precision: Precision

    def checked(self) -> "Settings":
        top_k = None if self.top_k is None else checks.count("top_k", self.top_k, 1)
        return Settings(top_k, checked_precision(self.precision))

    def as_keywords(self) -> str:
        """As they would be typed."""
        rounds = self.precision != HIGHEST
        return f"top_k={self.top_k}" + (f', precision="{self.precision}"' if rounds else "")

    @classmethod
    def of(cls, module: Any) -> "Settings":
        """A pickle may be older than a setting."""
        return cls(*[getattr(module, name, default) for name, default in _DEFAULTS])


EXACT = Settings(top_k=None, precision=HIGHEST)  # the defaults
_DEFAULTS: tuple[tuple[str, Any], ...] = tuple(EXACT._asdict().items())
