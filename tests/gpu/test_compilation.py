"""The real launch code and the real compiler, for chips that need not be here."""

import json
from pathlib import Path

import pytest
from support.processes import run_without_interpreter

SCRIPT = Path(__file__).with_name("compile_cases.py")
pytestmark = pytest.mark.compiler

LOOPING = ("_attend", "query_grad", "key_grad")
# Bytes for each thread.
MOST_SPILLED = {
    "sm_80": 128, "sm_86": 128, "sm_89": 128, "sm_90": 0, "sm_100": 0, "sm_120": 128, "gfx942": 0,
}  # fmt: skip
# For each score on sm_90, at head sizes 64 and 128: kernels with no option, under Triton 3.6.
MINIMAL_INSTRUCTIONS = {"_attend": (7.7, 10.6), "query_grad": (7.3, 8.6), "key_grad": (9.7, 11.2)}


def compiled(chip, *cases):
    """A record of each kernel that the cases launch."""
    kernels = [
        json.loads(line) for line in run_without_interpreter(SCRIPT, chip, *cases).splitlines()
    ]
    assert {kernel["case"] for kernel in kernels} == set(cases)
    chained = (*LOOPING, "listed_grad")  # one product feeds another
    assert [
        kernel for kernel in kernels if kernel["kernel"] in chained and kernel["branches"]
    ] == []
    return kernels


def looping(kernels):
    """Those that take dense tiles. A tile of listed keys has too few rows for wgmma."""
    walking = (*LOOPING, "_screen", "_score_rows")
    loops = [kernel for kernel in kernels if kernel["kernel"] in walking and not kernel["gathers"]]
    assert loops
    return loops


def assert_matrix_loops_are_sound(kernels):
    for kernel in looping(kernels):
        assert kernel["wgmma"] and kernel["prefetches"] and not kernel["serialised"], kernel


def plain_and_causal(chip, size):
    kernels = compiled(chip, f"plain/{size}", f"causal/{size}")
    assert len({kernel["hash"] for kernel in kernels}) == len(LOOPING)
    return kernels


@pytest.mark.parametrize("size", ["float16/64", "bfloat16/128"])
@pytest.mark.parametrize("chip", MOST_SPILLED)
def test_plain_and_causal_stay_within_their_limits(chip, size):
    kernels = plain_and_causal(chip, size)
    assert [kernel for kernel in kernels if kernel["spilled"] > MOST_SPILLED[chip]] == []
    # Warps that trade tiles through shared memory take 8 barriers or more.
    assert [kernel for kernel in kernels if kernel.get("barriers", 0) > 5] == []
    if chip == "sm_90":
        assert_matrix_loops_are_sound(kernels)
        for kernel in kernels:
            minimal = MINIMAL_INSTRUCTIONS[kernel["kernel"]][size.endswith("128")]
            assert kernel["instructions"] <= 1.1 * minimal, kernel


@pytest.mark.parametrize(
    "case", ["mask/bfloat16/128", "padding/bfloat16/128", "top_k/float16/64", "packed/bfloat16/64"]
)
def test_masks_top_k_and_packing_use_wgmma_on_sm_90(case):
    kernels = compiled("sm_90", case)
    assert_matrix_loops_are_sound(kernels)
    assert [kernel for kernel in kernels if kernel["spilled"] > 128] == []


# sm_89 has the tiles and the instructions of sm_86.
@pytest.mark.parametrize("chip", [chip for chip in MOST_SPILLED if chip != "sm_89"])
def test_lists_the_screen_and_a_step_stay_within_their_limits(chip):
    """At the k for which the screen holds the most scores in registers."""
    cases = "indices/bfloat16/128", "top_128/bfloat16/128:_screen:_rank", "decode_step/bfloat16/128"
    kernels = compiled(chip, *cases)
    assert [kernel["kernel"] for kernel in kernels] == [
        "_attend",
        "listed_grad",
        "_screen",
        "_rank",
        "_prepare_step",
    ]
    assert [kernel for kernel in kernels if kernel["spilled"] > MOST_SPILLED[chip]] == []
    if chip != "gfx942":
        assert all(kernel["prefetches"] for kernel in kernels[:3]), kernels
    if chip == "sm_90":
        assert_matrix_loops_are_sound(kernels)


def test_the_other_ways_to_choose_and_list_spill_nothing_on_sm_90():
    cases = "large_k/bfloat16/64:_score_rows:_rank", "top_k_indices/bfloat16/64"
    kernels = compiled("sm_90", *cases, "shared_indices/bfloat16/64")
    assert_matrix_loops_are_sound(kernels)
    assert [kernel for kernel in kernels if kernel["spilled"]] == []
    # Backward must compare with the very kernel whose scores gave the thresholds.
    assert [kernel["kernel"] for kernel in kernels].count("_score_rows") == 1


@pytest.mark.parametrize("case", ["plain/bfloat16/72", "bias/bfloat16/64/1001"])
def test_odd_sizes_load_by_the_vector_and_take_one_softmax(case):
    kernels = compiled("sm_90", case)
    assert_matrix_loops_are_sound(kernels)
    for kernel in looping(kernels):
        # Single elements would take 32 loads or more for each operand.
        assert kernel["blocking_loads"] + kernel["copies"] <= 16, kernel
        assert kernel["exponentials"] < 1.1, kernel


def test_pages_are_prefetched_and_spill_nothing_on_sm_90():
    kernels = compiled("sm_90", "paged/bfloat16/128", "decode_paged/bfloat16/128:_attend")
    _check, prefill, decode = kernels
    assert_matrix_loops_are_sound([prefill])
    # The minimal kernel looks up no pages; with that, Triton 3.6 takes 1.17 times its instructions.
    assert prefill["instructions"] <= 1.2 * MINIMAL_INSTRUCTIONS["_attend"][1]
    for kernel in (prefill, decode):
        assert (kernel["spilled"], kernel["blocking_loads"]) == (0, 0), kernel


@pytest.mark.parametrize("chip", ["sm_86", "sm_90", "gfx942"])
def test_a_narrow_cache_spills_nothing_in_decoding(chip):
    cases = "decode_paged/bfloat16+uint8/128:_attend", "decode_paged/float32+bfloat16/64:_attend"
    kernels = compiled(chip, *cases, "decode_step/bfloat16+uint8/128")
    assert [kernel for kernel in kernels if kernel["spilled"] > MOST_SPILLED[chip]] == []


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
        ("sm_80", "decode_everything/bfloat16/256 decode_paged_top_k/float16/64:_score_rows"),
        ("sm_86", "everything/bfloat16/128"),
        ("sm_86", "indices_everything/bfloat16/256 indices/float32/256:listed_grad"),
        ("sm_86", "plain/float32/256"),
        ("sm_86", "row_mask/float32/8 packed_slopes/float16/16:query_grad"),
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
