"""Judges an attention result, or a whole function, by the rule that our own kernels must obey."""

from fasterattn.testing._function import check_function
from fasterattn.testing._matches import assert_matches

__all__ = ["assert_matches", "check_function"]
