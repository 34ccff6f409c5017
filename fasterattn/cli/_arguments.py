"""Arguments that several commands take."""

import argparse
import importlib.util
import re

import torch

from fasterattn._bench.errors import CommandError


def positive_count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def use_device(name: str | None) -> torch.device:
    """The device that `--device` names, made current if it is a GPU. None takes a GPU if any."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if (found := re.fullmatch(r"cuda(?::([0-9]+))?", name)) is None:
        raise CommandError(f"--device must be cpu, cuda or cuda:N, got {name!r}")
    if not torch.cuda.is_available():
        raise CommandError(f"--device {name} needs a GPU, and torch {torch.__version__} finds none")
    index = torch.cuda.current_device() if found[1] is None else int(found[1])
    if index >= (count := torch.cuda.device_count()):
        raise CommandError(f"--device {name} does not exist: the last GPU is cuda:{count - 1}")
    if importlib.util.find_spec("triton") is None:
        raise CommandError(f'--device {name} needs Triton: pip install "triton>=3.6"')
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
