"""What the operating system says of the processor."""

import contextlib
import platform
import re
from pathlib import Path

_FACTS = Path("/proc/cpuinfo")


def name() -> str:
    return _fact("model name") or platform.processor() or platform.machine()


def is_amd() -> bool:
    return _fact("vendor_id") == "AuthenticAMD"


def has_amx() -> bool:
    return "amx_bf16" in _fact("flags").split()


def _fact(label: str) -> str:
    """Empty off Linux."""
    with contextlib.suppress(OSError):
        if found := re.search(rf"^{label}\s*: (.*)", _FACTS.read_text(), re.MULTILINE):
            return found[1]
    return ""
