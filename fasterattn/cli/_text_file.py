"""Reads a text file as editors on any platform save it."""

import re
import sys
from pathlib import Path

from fasterattn.cli.errors import CommandError

# The 8-bit encodings can only be guessed, and a wrong guess would change the tokens.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_END_OF_FILE_MARK = "\x1a"  # which DOS tools append
_NEVER_IN_TEXT = re.compile("[\x00-\x06\x0e-\x19]")
# ASCII read in the wrong byte order: three characters in a row whose low byte is zero.
_SWAPPED_BYTES = re.compile(f"[{''.join(chr(high << 8) for high in range(0x20, 0x41))}]{{3}}")


def read_text(name: str) -> str:
    """The text of the file, or of standard input for "-", with \\n line ends and no outer space."""
    import chardet

    try:
        content = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {name}: {error.strerror}") from None
    found = chardet.detect(content, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    encoding = (found["encoding"] or "utf-8").lower().removesuffix("-sig")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n") + 1
        raise CommandError(
            f"{name} is not {encoding.upper()} text (byte 0x{content[error.start]:02x} on line "
            f"{line}); save it as UTF-8"
        ) from None
    if _NEVER_IN_TEXT.search(text):
        raise CommandError(f"{name} holds binary data, not text; save it as plain UTF-8 text")
    text = text.replace("\ufeff", "").rstrip().removesuffix(_END_OF_FILE_MARK)
    text = re.sub("\r\r\n|\r\n|\r", "\n", text).strip()
    if _SWAPPED_BYTES.search(text):
        raise CommandError(f"{name} is UTF-16 whose byte order cannot be told; save it as UTF-8")
    if not text:
        raise CommandError(f"{name} is empty: there is no text to run the model on")
    return text
