"""Checks that need Triton's real launcher, and so a process with no interpreter.

python tests/gpu/launcher_cases.py
"""

import collections
import sys
import threading
from pathlib import Path
from unittest import mock

import torch
import triton

import fasterattn
from fasterattn import backends
from fasterattn.flash_attn import flash_attn_with_kvcache
from fasterattn.kernels import forward, program, tuning

sys.path.append(str(Path(__file__).parents[2] / "benchmarks/gpu"))

from mock_driver import MockDriver


def launches_of(driver, call):
    """Each address is given as its place in the tensors of the program that ran."""
    found, run = [], program.Program.run

    def watched(self, tensors, addresses, stream):
        with driver.recording() as launches:
            run(self, tensors, addresses, stream)

        def place(bits):
            for slot, (tensor, start) in enumerate(zip(tensors, addresses, strict=True)):
                span = program.Buffer(slot, tensor.dtype, tensor.shape, tensor.stride()).ptr_range()
                if 0 <= bits - start < span:
                    return slot, bits - start
            return bits

        found.extend(x._replace(parameters=[*map(place, x.parameters)]) for x in launches)

    with mock.patch.object(program.Program, "run", watched):
        call()
    assert found
    return found


def decode(keys=600, dtype=torch.bfloat16, key_step=1, key_start=0, **options):
    """A call on tensors of its own, so that no address is that of an earlier one."""
    query = torch.empty(1, 2, 1, 16, dtype=dtype)
    memory = torch.empty(keys * 16 * key_step + key_start, dtype=dtype)
    key = memory[key_start:].view(1, 1, keys * key_step, 16)[:, :, ::key_step]
    fasterattn.attention(query, key, torch.empty_like(key), backend="triton", **options)


def same_bytes(driver):
    """A replay sends the driver what planning afresh and going through Triton would."""

    def on_another_device():
        with mock.patch.object(driver, "device", 1):
            decode()

    def with_tf32():
        torch.set_float32_matmul_precision("high")
        decode(dtype=torch.float32)
        torch.set_float32_matmul_precision("highest")

    def training():
        leaves = [torch.empty(1, 1, 20, 16, dtype=torch.float16).requires_grad_() for _ in "qkv"]
        fasterattn.attention(*leaves, backend="triton").sum().backward()

    def step_on_a_cache(appends):
        cache, new = torch.empty(2, 1, 40, 1, 16).unbind(), torch.empty(3, 1, 1, 1, 16).unbind()
        operands = (*new[1:], *torch.empty(2, 40, 8)) if appends else ()
        with mock.patch.object(backends, "choose", lambda *_: "triton"):
            flash_attn_with_kvcache(new[0], *cache, *operands, cache_seqlens=9)

    calls = [
        decode,
        lambda: decode(keys=601),
        lambda: decode(key_step=2),
        lambda: decode(key_start=1),
        lambda: decode(scale=0.5),
        lambda: decode(window=(550, 0), query_offset=599),
        lambda: decode(window=(550, 0), query_offset=598),
        lambda: decode(dtype=torch.float32),
        with_tf32,
        on_another_device,
        training,
        lambda: step_on_a_cache(appends=True),
        lambda: step_on_a_cache(appends=False),
    ]
    expected = []
    for call in calls:
        program.forget_programs()
        expected.append(launches_of(driver, call))
    assert len({str(launches) for launches in expected}) == len(calls)
    for call in calls:
        call()
    unloaded = mock.Mock()
    with mock.patch.object(
        triton.runtime.driver.active.utils, "unload_module", unloaded, create=True
    ):
        forward._attend.device_caches.clear()  # as when two threads compile one kernel at once
    unloaded.assert_not_called()
    with mock.patch.object(triton.JITFunction, "run", None):
        assert [launches_of(driver, call) for call in calls] == expected

    slot = tuning.Slot("decode", "16-bit", 64)
    tuning.use_entries({slot: tuning.shipped_entry(slot)._replace(keys=32)})
    assert launches_of(driver, decode)[0].function != expected[0][0].function
    tuning.use_entries({})
    _threads_keep_their_own_tensors(driver)
    _a_profiler_sees_each_launch()


def _threads_keep_their_own_tensors(driver):
    operands = [torch.empty(3, 1, 1, 1, 16, dtype=torch.bfloat16).unbind() for _ in range(4)]
    addresses = [{x.data_ptr() for x in some} for some in operands]

    def work(inputs):
        for _ in range(300):
            fasterattn.attention(*inputs, backend="triton")

    work(operands[0])
    sys.setswitchinterval(1e-6)
    threads = [threading.Thread(target=work, args=[inputs]) for inputs in operands]
    with driver.recording() as launches:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    owners = [n for x in launches for n, own in enumerate(addresses) if own <= set(x.parameters)]
    assert collections.Counter(owners) == dict.fromkeys(range(4), 300)


def _a_profiler_sees_each_launch():
    decode()
    names = []
    triton.knobs.runtime.launch_enter_hook.add(
        lambda metadata: names.append(metadata.get()["name"])
    )
    decode()
    assert names == ["_attend", "_merge"]


if __name__ == "__main__":
    same_bytes(MockDriver())
