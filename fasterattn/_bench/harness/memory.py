"""Memory as the operating system counts it, which includes the kernels' own scratch. Linux only."""

import contextlib
import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path

_PROCESS = Path("/proc/self")


def resident_bytes(field: str = "VmRSS") -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", (_PROCESS / "status").read_text())
    if found is None:
        raise OSError(f"the process status has no {field}")
    return 1024 * int(found[1])


def peak_bytes(call: Callable[[], object]) -> int | None:
    """How far `call` raises the resident size, its results included; None if that is unknown."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed memory unseen
    try:
        (_PROCESS / "clear_refs").write_text("5")  # resets the high-water mark
        before = resident_bytes("VmHWM")
    except OSError:
        return None
    call()
    return max(resident_bytes("VmHWM") - before, 0)
