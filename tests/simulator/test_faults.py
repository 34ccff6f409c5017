"""The simulator catches faults that are planted in small kernels, and passes their sound twins."""

import pytest
import torch
import triton
import triton.language as tl
from simulator._machine import Fault
from simulator.driver import MATRIX_UNITS, Kernel

from fasterattn.testing._rule import deviation

LANES = tl.constexpr(128)  # one element for each thread of four warps


@triton.jit
def copy(source, target, read_shift, write_shift):
    lanes = tl.arange(0, LANES)
    tl.store(target + lanes + write_shift, tl.load(source + lanes + read_shift))


@pytest.mark.parametrize("shift", [-3, 3, 2**31 - 1])
@pytest.mark.parametrize("access", ["read", "write"])
def test_a_stray_access(target, access, shift):
    """The two tensors are neighbours, so some of these land in the other."""
    memory = torch.arange(4 * 128.0).view(4, 128)
    copy[(1,)](memory[1], memory[2], 0, 0)
    assert torch.equal(memory[2], memory[1])
    shifts = (shift, 0) if access == "read" else (0, shift)
    with pytest.raises(Fault, match=rf"stray {access} .* global memory.* at test_faults.py:\d+"):
        copy[(1,)](memory[1], memory[2], *shifts)
    assert torch.equal(memory[::3], torch.arange(4 * 128.0).view(4, 128)[::3])


@triton.jit
def load_if_short_circuited(flags, result, count):
    if count > 2 and tl.load(flags) != 0:
        tl.store(result, 1)


def test_a_stray_read_that_the_interpreter_would_skip(target):
    with pytest.raises(Fault, match="stray read"):
        load_if_short_circuited[(1,)](torch.empty(0), torch.empty(1), 2)


@triton.jit
def reverse(source, scratch, target, with_barrier: tl.constexpr):
    lanes = tl.arange(0, LANES)
    tl.store(scratch + lanes, tl.load(source + lanes))
    if with_barrier:
        tl.debug_barrier()
    tl.store(target + lanes, tl.load(scratch + LANES - 1 - lanes))


def test_a_missing_barrier_around_global_memory(target):
    source, scratch, result = torch.randn(3, 128)
    reverse[(1,)](source, scratch, result, True)
    assert torch.equal(result, source.flip(0))
    with pytest.raises(Fault, match="missing barrier"):
        reverse[(1,)](-source, scratch, result, False)


@triton.jit
def store_own_number(result, lanes_alike: tl.constexpr):
    """Each run of `lanes_alike` threads has a number, and all store theirs to one place."""
    lanes = tl.arange(0, LANES)
    tl.store(result + lanes // LANES, tl.program_id(0) + lanes // lanes_alike)


@pytest.mark.parametrize("before", [0, 1, 7])
@pytest.mark.parametrize(
    ("programs", "lanes_alike", "message"),
    [
        (2, 128, r"two programs, in program \(1, 0\)"),
        (1, 32, "missing barrier"),
        (1, 1, "two lanes"),
    ],
)
def test_unequal_stores_to_one_place(target, programs, lanes_alike, message, before):
    store_own_number[(1,)](torch.tensor([before]), 128)
    with pytest.raises(Fault, match=message):
        store_own_number[(programs,)](torch.tensor([before]), lanes_alike)


@triton.jit
def count_programs(result, clears: tl.constexpr):
    if clears:  # noqa: SIM102
        if tl.program_id(0) == 0:
            tl.store(result, 0.0)
            tl.debug_barrier()
    tl.atomic_add(result, 1.0, sem="relaxed")


def test_atomic_additions_race_only_with_a_plain_store(target):
    count_programs[(3,)](result := torch.zeros(1), False)
    assert result == 3
    with pytest.raises(Fault, match="race between two programs"):
        count_programs[(3,)](result, True)


@triton.jit
def product(left, right, result, steps, precision: tl.constexpr):
    """`left [64, 32 steps] @ right [32 steps, 64]`. The loop is pipelined through shared memory."""
    lines, depth = tl.arange(0, 64), tl.arange(0, 32)
    total = tl.zeros([64, 64], tl.float32)
    for step in range(steps):
        of_left = tl.load(left + lines[:, None] * (32 * steps) + (32 * step + depth)[None, :])
        of_right = tl.load(right + (32 * step + depth)[:, None] * 64 + lines[None, :])
        total = tl.dot(of_left, of_right, total, input_precision=precision)
    tl.store(result + lines[:, None] * 64 + lines[None, :], total)


def multiplied(left, right, precision="tf32", edit=None, shared_bytes=None, chip=None):
    """With `edit`, what the kernel gives after that function has changed its PTX."""
    result, steps = torch.empty(64, 64), left.shape[1] // 32
    compiled = product[(1,)](left, right, result, steps, precision, enable_fp_fusion=False)
    if edit is not None:
        arguments = ("*", left), ("*", right), ("*", result), ("i32", steps)
        shape = 1, 1, compiled.metadata.num_warps, shared_bytes or compiled.metadata.shared
        Kernel(edit(compiled.asm["ptx"])).run(arguments, shape, MATRIX_UNITS[chip])
    return result


def factors(dtype):
    return torch.randn(64, 160).to(dtype), torch.randn(160, 64).to(dtype)


def without(name):
    return lambda text: "\n".join(line for line in text.splitlines() if name not in line)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (without("bar.sync"), "missing barrier|missing wait"),
        (without("cp.async.wait_group"), "missing wait for an asynchronous copy"),
        (lambda text: text.replace("add.s32", "add.sat.s32", 1), "unknown instruction.*add.sat"),
        (lambda text: text.replace("ret;", "ret; trap;"), "unknown instruction.*trap"),
        (lambda text: text.replace("%tid.x", "%clock64"), "unknown operand %clock64"),
    ],
    ids=["barrier", "wait", "modifier", "unreached", "operand"],
)
def test_a_fault_in_the_compiled_code(target, edit, message):
    left, right = factors(torch.float16)
    unchanged = multiplied(left, right, edit=str, chip=target.name)
    assert torch.equal(unchanged, multiplied(left, right))
    with pytest.raises(Fault, match=message):
        multiplied(left, right, edit=edit, chip=target.name)


def test_a_missing_wait_for_a_wgmma(target):
    if target.name != "sm_90":
        pytest.skip("it has no wgmma")
    with pytest.raises(Fault, match="missing wait for a wgmma"):
        multiplied(*factors(torch.float16), edit=without("wgmma.wait_group"), chip=target.name)


@triton.jit
def total(source, result):
    tl.store(result, tl.sum(tl.load(source + tl.arange(0, LANES))))


def test_a_missing_barrier_around_shared_memory(target):
    source, result = torch.arange(128.0), torch.empty(1)
    compiled = total[(1,)](source, result, enable_fp_fusion=False)
    assert result == source.sum()
    faulty, shape = Kernel(without("bar.sync")(compiled.asm["ptx"])), (1, 1, 4, 64)
    with pytest.raises(Fault, match="missing barrier"):
        faulty.run([("*", source), ("*", result)], shape, MATRIX_UNITS[target.name])


def test_too_little_shared_memory(target):
    with pytest.raises(Fault, match="stray write to shared memory"):
        multiplied(*factors(torch.float16), edit=str, shared_bytes=4096, chip=target.name)


def test_a_wrong_result(target):
    """One pass of TF32, where float32's accuracy takes three, fails the tolerance rule."""
    left, right = factors(torch.float32)
    expected = left @ right, left.double() @ right.double()
    assert deviation("product", multiplied(left, right, "tf32x3"), *expected).passes
    assert not deviation("product", multiplied(left, right, "tf32"), *expected).passes


def test_a_matrix_unit_cuts_where_the_host_rounds(target):
    """Each row has 1, and then terms that together are three quarters of its last place."""
    left, right = (torch.zeros_like(x) for x in factors(torch.float16))
    left[:, 0], right[0] = 1, 1
    left[:, 1:4], right[1:4] = 2**-12, 2**-13
    left[1, 1:4] *= 2  # all of them are kept on every chip, and make a place and a half
    left[2, 1:5], right[4] = 2**-12, 2**-13  # a whole place, of terms that only sm_90 keeps
    places = (multiplied(left, right)[:3, 0] - 1) / 2**-23
    assert places.tolist() == [0, 1, target.name == "sm_90"]
