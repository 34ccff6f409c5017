"""FlashAttention 2.8's functions, on any device. Heads come after tokens: `[B, L, H, E]`."""

import sys

from fasterattn.flash_attn import layers as layers
from fasterattn.flash_attn.bert_padding import pad_input, unpad_input
from fasterattn.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__version__ = "2.8.0"  # of the interface

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
    "pad_input",
    "unpad_input",
]

_MODULES = "", ".bert_padding", ".flash_attn_interface", ".layers", ".layers.rotary"


def install() -> None:
    """Makes `import flash_attn` give this package, in this process. Calling it again does no harm.

    Raises:
        RuntimeError: Another `flash_attn` has been imported, which some code may hold already.
    """
    if (other := sys.modules.get("flash_attn")) not in (None, sys.modules[__name__]):
        raise RuntimeError(
            f"flash_attn is already imported ({other!r}); call fasterattn.flash_attn.install() "
            "before anything imports it"
        )
    sys.modules.update({f"flash_attn{name}": sys.modules[__name__ + name] for name in _MODULES})
