"""Where the GPU scripts run: on the GPU, or for a rehearsal in Triton's interpreter."""

import importlib
import os
import sys
from pathlib import Path

import torch


def device_for(rehearse: bool) -> str:
    """Call it before Triton is imported."""
    if rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
        sys.path.append(str(Path(__file__).parents[2] / "tests"))
        importlib.import_module("interpreter_patches")
        return "cpu"
    if not torch.cuda.is_available():
        raise SystemExit("there is no GPU here; --rehearse runs tiny sizes on the CPU")
    return "cuda"
