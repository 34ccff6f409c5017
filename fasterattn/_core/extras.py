"""Optional dependencies."""

import importlib.metadata
import importlib.util
import re

# As in pyproject.toml. The backend uses transformers' internals, and 5.14 is known to fail.
_OLDEST = {"transformers": (5, 20)}


def require(package: str, extra: str) -> None:
    """Raises an ImportError that says what to install, if `package` is missing or too old."""
    advice = f"pip install 'fasterattn[{extra}]'"
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(
            f"{package} is not installed; get it with: {advice}", name=package
        )
    if oldest := _OLDEST.get(package):
        installed = importlib.metadata.version(package)
        if tuple(map(int, re.findall(r"\d+", installed)[:2])) < oldest:
            raise ImportError(
                f"{package} {installed} is too old, expected {oldest[0]}.{oldest[1]} or later; "
                f"upgrade it with: {advice}",
                name=package,
            )
