import importlib
import subprocess
import sys

import pytest
import torch

import fasterattn
from fasterattn._core import extras


def test_heavy_packages_load_on_first_use():
    script = """
import sys
import fasterattn
import torch

fasterattn.convert(torch.nn.MultiheadAttention(4, 2))
assert not {"triton", "transformers", "matplotlib", "torch._dynamo"} & sys.modules.keys()
import fasterattn.cli.compare
assert "transformers" not in sys.modules
assert fasterattn.layers.EncoderLayer and fasterattn.nn.MultiheadAttention
assert fasterattn.plot.scaling and fasterattn.distributed.sequence_parallel_attention
assert fasterattn.huggingface.register
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "extra, package", [("plot", "matplotlib"), ("huggingface", "transformers")]
)
def test_a_missing_extra_says_what_to_install(extra, package, monkeypatch):
    extras.require(package, extra)
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"fasterattn.{extra}", raising=False)
    monkeypatch.delitem(vars(fasterattn), extra, raising=False)
    with pytest.raises(ImportError, match=rf"{package} .* pip install 'fasterattn\[{extra}\]'"):
        getattr(fasterattn, extra)


@pytest.mark.parametrize("release", ["4.57.6", "5.3.0", "5.19.0.dev0"])
def test_an_old_transformers_says_to_upgrade(release, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda package: release)
    with pytest.raises(ImportError, match=f"{release} is too old, expected 5.20 or later; upgrade"):
        extras.require("transformers", "huggingface")


def test_other_models_convert_without_the_huggingface_backend(monkeypatch):
    importlib.import_module("transformers.modeling_utils")
    monkeypatch.setitem(sys.modules, "fasterattn.huggingface", None)
    converted = fasterattn.convert(torch.nn.MultiheadAttention(4, 2))
    assert isinstance(converted, fasterattn.nn.MultiheadAttention)


def test_unknown_names_are_attribute_errors():
    assert not hasattr(fasterattn, "flash")
