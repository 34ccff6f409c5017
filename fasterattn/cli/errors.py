"""The error that a command reports in one line."""


class CommandError(Exception):
    """A fault in the command's input, not in fasterattn: shown with no traceback."""
