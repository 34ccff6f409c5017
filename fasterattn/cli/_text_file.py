"""Reads a text file as editors on any platform save it."""

import codecs
import re
import sys
from pathlib import Path

from fasterattn.cli.errors import CommandError

# UTF-32 comes first, as its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_END_OF_FILE_MARK = "\x1a"  # which DOS tools append
_NEVER_IN_TEXT = re.compile("[\x00-\x06\x0e-\x19]")


def read_text(name: str) -> str:
    """The text of the file, or of standard input for "-", with \\n line ends and no outer space."""
    try:
        content = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read {name}: {error.strerror}") from None
    encoding = _encoding(content)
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
    if not text:
        raise CommandError(f"{name} is empty: there is no text to run the model on")
    return text


def _encoding(content: bytes) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows by its zero bytes, which fall on one side of each ASCII character.
    even, odd = content[0::2].count(0), content[1::2].count(0)
    if max(even, odd) > 10 * min(even, odd) and max(even, odd) > len(content) / 20:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
