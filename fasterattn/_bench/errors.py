"""The error that a command reports in one line."""

import contextlib
from collections.abc import Iterator

from fasterattn._core.messages import first_line


class CommandError(Exception):
    """A fault in the command's input, not in fasterattn: shown with no traceback."""


@contextlib.contextmanager
def blaming(fault: str, kind: type[Exception] = Exception) -> Iterator[None]:
    """For other packages' code on the user's files, where damage can raise any kind of error."""
    try:
        yield
    except CommandError:
        raise
    except kind as error:
        raise CommandError(f"{fault}: {first_line(error)}") from None
