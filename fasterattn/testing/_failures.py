"""Tells a function that refuses a case on purpose from one that crashes on it."""

import contextlib
import sysconfig
import traceback
from collections.abc import Collection, Iterator

import torch

from fasterattn._core.messages import first_line

# How torch refuses to differentiate a function that is for inference alone.
_NO_BACKWARD = (
    "no autograd formula was registered",
    "numpy() on Tensor that requires grad",
    "don't support automatic differentiation",
)


class Failure(Exception):
    """The function under test gave no result."""

    def __init__(self, reason: str, is_refusal: bool) -> None:
        super().__init__(reason)
        self.is_refusal = is_refusal


@contextlib.contextmanager
def attempting(device: torch.device, keywords: Collection[str] = ()) -> Iterator[None]:
    """Around a call of the user's code alone, with these `keywords`."""
    try:
        yield
        if device.type == "cuda":  # or a failed launch would raise later, in our code
            torch.cuda.synchronize(device)
    except (Exception, SystemExit) as error:
        kind = type(error).__name__
        line = first_line(error) if isinstance(error, Exception) else str(error)
        reason = kind if line == kind else f"{kind}: {line}"
        raise Failure(reason, _is_deliberate(error, keywords)) from error


def _is_deliberate(error: BaseException, keywords: Collection[str]) -> bool:
    if isinstance(error, NotImplementedError):
        return True
    if isinstance(error, RuntimeError):
        return any(words in str(error) for words in _NO_BACKWARD)
    lacking = [f"unexpected keyword argument {name!r}" for name in keywords]
    lacking += ["takes no keyword arguments"] * bool(keywords)
    if isinstance(error, TypeError) and any(words in str(error) for words in lacking):
        return True
    return isinstance(error, ValueError | TypeError) and _is_raised_by_the_user(error)


def _is_raised_by_the_user(error: BaseException) -> bool:
    """By a `raise` in the function's package, or in code that is not installed. Python and the
    libraries raise the same kinds for the function's mistakes."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    frames = [*traceback.walk_tb(error.__traceback__)][2:]  # after `attempting` and its caller
    if not frames or "raise" not in (last.line or "").split():
        return False
    entry, source = (
        str(frame.f_globals.get("__name__")).partition(".")[0]
        for frame, _ in (frames[0], frames[-1])
    )
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return source == entry != "torch" or not last.filename.startswith(libraries)
