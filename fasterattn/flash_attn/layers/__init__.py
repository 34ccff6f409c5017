"""What FlashAttention keeps under this name."""

from fasterattn.flash_attn.layers import rotary as rotary
