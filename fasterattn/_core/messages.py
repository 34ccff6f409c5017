"""Other packages' errors, shortened for a message of ours."""

import re


def first_line(error: Exception) -> str:
    """With the next line too, if the first only announces it."""
    line = re.sub(r":\s*\n\s*", ": ", str(error).strip(), count=1).partition("\n")[0]
    if isinstance(error, KeyError) and line:  # whose text is the bare key
        return f"no entry {line}"
    return line or type(error).__name__
