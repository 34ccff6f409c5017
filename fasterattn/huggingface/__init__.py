"""fasterattn as an attention implementation of Hugging Face transformers."""

from fasterattn._core import extras

extras.require("transformers", "huggingface")

from fasterattn.huggingface._adoption import register  # noqa: E402
from fasterattn.huggingface._cache import Cache  # noqa: E402

__all__ = ["Cache", "register"]
