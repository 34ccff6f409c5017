"""Checks a case, times its contenders in turn, and reports on them."""
