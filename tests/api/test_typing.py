"""What a type checker makes of a user's calls."""

import subprocess
import sys
from pathlib import Path

# mypy reports an `ignore` that was not needed.
PROGRAM = """
from torch import Tensor

from fasterattn import attention


def calls(x: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    attention(x, x, x, casual=True)  # type: ignore[call-overload]
    attention(x, x, x, top_k=0.1)  # type: ignore[call-overload]
    return attention(x, x, x, causal=True), attention(x, x, x, top_k=3, return_lse=True)
"""


def test_a_misspelt_keyword_is_caught(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
