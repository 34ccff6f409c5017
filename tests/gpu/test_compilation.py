"""The real launch code and the real compiler, for chips that need not be here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("compile_cases.py")


def compiled(chip, *cases):
    """A record of each kernel that the cases launch."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run(
        [sys.executable, SCRIPT, chip, *cases], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    kernels = [json.loads(line) for line in process.stdout.splitlines()]
    assert {kernel["case"] for kernel in kernels} == set(cases)
    assert [kernel for kernel in kernels if kernel["shared"] > kernel["shared_limit"]] == []
    return kernels


def assert_matrix_loops_are_sound(kernels):
    loops = [k for k in kernels if k["kernel"] in ("_attend", "query_grad", "key_grad")]
    assert len(loops) >= 3
    for kernel in loops:
        assert kernel["wgmma"] and kernel["prefetches"] and not kernel["serialised"], kernel


@pytest.mark.parametrize("size", ["float16/64", "bfloat16/128"])
def test_plain_and_causal_use_wgmma_and_do_not_spill_on_sm_90(size):
    kernels = compiled("sm_90", f"plain/{size}", f"causal/{size}")
    assert_matrix_loops_are_sound(kernels)
    assert [kernel for kernel in kernels if kernel["spilled"]] == []


@pytest.mark.parametrize(
    "case", ["mask/bfloat16/128", "padding/bfloat16/128", "top_k/float16/64", "packed/bfloat16/64"]
)
def test_masks_top_k_and_packing_use_wgmma_on_sm_90(case):
    assert_matrix_loops_are_sound(compiled("sm_90", case))


def test_a_new_length_compiles_nothing():
    lengths = (1024, 17, 1001, 4097)
    cases = [f"{name}/bfloat16/128/{n}" for name in ("causal", "decode") for n in lengths]
    kernels = compiled("sm_90", *cases)
    # Forward and two for backward; then decoding whole, decoding in pieces, and their merging.
    assert len({kernel["hash"] for kernel in kernels}) == 6


# Between them: every kernel, option, dtype and head size, and each chip at its tightest.
@pytest.mark.parametrize(
    ("chip", "cases"),
    [
        ("sm_80", "sparse/float16/128"),
        ("sm_80", "decode_everything/bfloat16/256"),
        ("sm_86", "everything/bfloat16/128"),
        ("sm_86", "plain/float32/256"),
        ("sm_86", "row_mask/float32/8"),
        ("sm_90", "row_bias/float32/40"),
        ("sm_90", "weights/bfloat16/256"),
        ("sm_100", "padding/bfloat16/128"),
        ("sm_100", "decode/float32/64 weights/float16/16"),
        ("gfx942", "everything/float16/256"),
        ("gfx942", "packed/float32/128"),
    ],
)
def test_kernels_fit_shared_memory(chip, cases):
    compiled(chip, *cases.split())
