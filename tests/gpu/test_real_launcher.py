"""Triton's real compiler and launcher, over a mock driver."""

from pathlib import Path

import pytest
import torch
from support.processes import run_without_interpreter

SCRIPT = Path(__file__).with_name("launcher_cases.py")

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real libcuda is loaded")


@pytest.mark.compiler
def test_a_replay_sends_the_same_bytes_as_a_fresh_plan():
    run_without_interpreter(SCRIPT, "same_bytes")


@pytest.mark.compiler
@pytest.mark.download
def test_a_real_model_launches():
    from drop_ins import hub
    from gpu import real_model

    hub.require(real_model.NAME)
    run_without_interpreter(SCRIPT, "model")
