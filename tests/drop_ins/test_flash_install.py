"""FlashAttention's other modules, and `install`."""

import sys
import types

import pytest
import torch
from drop_ins.flash_definition import rotate
from support.inputs import offsets
from support.processes import run_without_interpreter

from fasterattn import flash_attn
from fasterattn.flash_attn.bert_padding import index_first_axis
from fasterattn.flash_attn.layers.rotary import apply_rotary_emb

PROGRAM = """
import importlib.util, inspect
import fasterattn, torch

fasterattn.flash_attn.install()
fasterattn.flash_attn.install()

import flash_attn
import flash_attn.layers.rotary
from flash_attn import flash_attn_func, flash_attn_varlen_func
from flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
from flash_attn.flash_attn_interface import flash_attn_varlen_qkvpacked_func

assert flash_attn is fasterattn.flash_attn and importlib.util.find_spec("flash_attn")
assert flash_attn.layers.rotary.apply_rotary_emb.__module__.startswith("fasterattn.")
assert "window_size" in inspect.signature(flash_attn_func).parameters

import transformers

config = transformers.LlamaConfig(num_hidden_layers=1, hidden_size=64, vocab_size=9)
transformers.LlamaModel(config)(torch.tensor([[1, 2]]))
print(flash_attn.__version__, transformers.utils.is_flash_attn_2_available())
"""


def test_install_in_a_new_process(tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    assert run_without_interpreter(script).split()[0] == "2.8.0"


def test_install_refuses_after_the_real_one(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", real := types.ModuleType("flash_attn"))
    with pytest.raises(RuntimeError, match="flash_attn is already imported"):
        flash_attn.install()
    assert sys.modules["flash_attn"] is real and "flash_attn.bert_padding" not in sys.modules


def test_index_first_axis():
    x = torch.randn(5, 2, 3, requires_grad=True)
    picked = index_first_axis(x, torch.tensor([4, 1]))
    assert torch.equal(picked, x[[4, 1]])
    assert torch.autograd.grad(picked.sum(), x)[0][:, 0, 0].tolist() == [0, 1, 0, 0, 1]


ANGLES = 6 * torch.rand(20, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
TABLES = ANGLES.cos(), ANGLES.sin()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("shifts", [0, 4, torch.tensor([15, 2])], ids=str)
@pytest.mark.parametrize("inplace", [False, True])
def test_apply_rotary_emb(interleaved, shifts, inplace):
    x = torch.randn(2, 5, 3, 8, dtype=torch.float64, requires_grad=True)
    positions = torch.as_tensor(shifts).expand(2)[:, None] + torch.arange(5)
    expected = torch.stack([rotate(x[n], *TABLES, positions[n], interleaved) for n in range(2)])
    given = x.clone()
    found = apply_rotary_emb(given, *TABLES, interleaved, inplace, shifts)
    assert (found is given) == inplace
    torch.testing.assert_close(
        *((y, torch.autograd.grad(y.exp().sum(), x)) for y in (found, expected))
    )

    packed = torch.cat([x[0], x[1, :2], x[1, 4:]])  # the last token is in no sequence
    found = apply_rotary_emb(packed, *TABLES, interleaved, False, shifts, offsets(5, 2), 5)
    torch.testing.assert_close(found, torch.cat([expected[0], expected[1, :2], x[1, 4:]]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seqlen_offsets": 16}, "must have a row for each position"),
        ({"seqlen_offsets": torch.tensor([0, -1])}, "must have a row for each position"),
        ({"seqlen_offsets": torch.tensor([1])}, r"seqlen_offsets has shape \[1\]"),
        ({"sin": ANGLES[:3]}, r"sin has shape \[3, 3\], expected that of cos"),
        ({"x": torch.zeros(4, 3, 8), "cu_seqlens": offsets(5)}, "cu_seqlens must rise"),
    ],
)
def test_apply_rotary_emb_refuses(changes, message):
    given = {"x": torch.zeros(2, 5, 3, 8), "cos": TABLES[0], "sin": TABLES[1]}
    with pytest.raises(ValueError, match=message):
        apply_rotary_emb(**given | changes)
