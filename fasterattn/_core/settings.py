"""The choices that a user makes once for a model or a block of code, and not for each call."""

from typing import Any, NamedTuple

from fasterattn._core import checks


class Settings(NamedTuple):
    """Each field is a keyword of every entry point, an attribute of the modules, and an entry of a
    Hugging Face config. None has a default here, so an entry point cannot leave one out.
    """

    top_k: int | None

    def checked(self) -> "Settings":
        return Settings(top_k=None if self.top_k is None else checks.count("top_k", self.top_k, 1))

    @classmethod
    def of(cls, module: Any) -> "Settings":
        """A pickle may be older than a setting."""
        return cls(*[getattr(module, name, default) for name, default in _DEFAULTS])


EXACT = Settings(top_k=None)  # the defaults
_DEFAULTS = tuple(EXACT._asdict().items())
