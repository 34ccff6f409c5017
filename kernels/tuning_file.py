"""The files in the user's cache folder that hold tuned tiles: one for each card and Triton."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path

import triton
from filelock import FileLock

FORMAT_VERSION = 1
Entries = dict[str, list[int]]
CanUse = Callable[[str, list[int]], bool]  # whether the kernels can take an entry of this name


class UnusableFile(Exception):
    """The file is damaged, or has an entry that the kernels cannot take."""


def path_for(card: str) -> Path:
    # Triton runs on Linux alone, so the XDG rule is the only one.
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = Path(os.environ.get("FASTERATTN_CACHE_DIR") or cache / "fasterattn")
    return folder / re.sub(r"[^\w.]+", "-", f"tiles-{card}-triton-{triton.__version__}.json")


def read(path: Path, can_use: CanUse) -> Entries:
    """No entries if there is no file."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, RecursionError) as error:
        raise UnusableFile(f"it is not JSON ({error})") from None
    if not isinstance(content, dict):
        raise UnusableFile("it is not a JSON object")
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise UnusableFile(f"its format_version is {version!r}, expected {FORMAT_VERSION}")
    if not isinstance(entries := content.get("entries"), dict):
        raise UnusableFile("it has no table of entries")
    for name, numbers in entries.items():
        whole = isinstance(numbers, list) and all(type(number) is int for number in numbers)
        if not (whole and can_use(name, numbers)):
            raise UnusableFile(
                f"its entry {name}, {json.dumps(numbers)}, does not suit the kernels"
            )
    return entries


def lock(path: Path) -> FileLock:
    """Keeps apart the writers of one file, as when two cards of one kind are tuned at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_suffix(".lock"))


def add(path: Path, name: str, numbers: list[int], can_use: CanUse) -> None:
    """Keeps the file's other entries. A reader sees the old file or the new, whatever happens."""
    with lock(path):
        try:
            entries = read(path, can_use)
        except UnusableFile:
            path.replace(path.with_suffix(".ignored"))
            entries = {}
        head = json.dumps({"format_version": FORMAT_VERSION})
        lines = (f'"{key}": {value}' for key, value in sorted((entries | {name: numbers}).items()))
        draft = path.with_suffix(".draft")
        with draft.open("w") as file:
            file.write(head[:-1] + ', "entries": {\n' + ",\n".join(lines) + "\n}}\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
