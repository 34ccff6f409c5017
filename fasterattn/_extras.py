"""Optional dependencies."""

import importlib.util


def require(package: str, extra: str) -> None:
    """Raises an ImportError that says what to install, if `package` is missing."""
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(
            f"{package} is not installed; get it with: pip install 'fasterattn[{extra}]'",
            name=package,
        )
