"""Triton's real compiler and launcher, over a mock driver."""

from pathlib import Path

import pytest
import torch
from support.processes import run_without_interpreter

SCRIPT = Path(__file__).with_name("launcher_cases.py")

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real libcuda is loaded")


@pytest.mark.compiler
def test_a_replay_sends_the_same_bytes_as_a_fresh_plan():
    run_without_interpreter(SCRIPT)
