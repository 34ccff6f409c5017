"""Runs the real launch code and the real compiler with no GPU. Launches only leave a record.

Use it in a process that does not have TRITON_INTERPRET set. It relies on Triton's private names.
"""

import functools
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget


class Chip(NamedTuple):
    target: GPUTarget
    shared_bytes: int  # the most that one program may use
    processors: int


CHIPS = {
    "sm_80": Chip(GPUTarget("cuda", 80, 32), 166912, 108),
    "sm_86": Chip(GPUTarget("cuda", 86, 32), 101376, 84),
    "sm_89": Chip(GPUTarget("cuda", 89, 32), 101376, 128),
    "sm_90": Chip(GPUTarget("cuda", 90, 32), 232448, 132),
    "sm_100": Chip(GPUTarget("cuda", 100, 32), 232448, 148),
    "sm_120": Chip(GPUTarget("cuda", 120, 32), 101376, 170),
    "gfx942": Chip(GPUTarget("hip", "gfx942", 64), 65536, 304),
}


class StandInDriver:
    def __init__(self, name):
        self.name, self.utils = name, self
        self.launched = []  # each launch's CompiledKernel
        triton.runtime.driver.set_active(self)

    @property
    def chip(self):
        return CHIPS[self.name]

    def get_current_target(self):
        return self.chip.target

    def get_current_device(self):
        return self.name  # compiled kernels are cached by device

    def get_current_stream(self, device=None):
        return 0

    def get_device_properties(self, device):
        chip = CHIPS[device]
        return {"max_shared_mem": chip.shared_bytes, "multiprocessor_count": chip.processors}

    def load_binary(self, *arguments):
        module, function, registers, spills, most_threads = 1, 1, 0, 0, 1024
        return module, function, registers, spills, most_threads

    def unload_module(self, module):
        return None

    def launcher_cls(self, source, metadata):
        def launch(*arguments):
            cache = source.fn.device_caches[self.name][0]
            self.launched.append(next(k for k in cache.values() if k.hash == metadata.hash))

        return launch


def resources(kernel):
    """What a compiled kernel uses. `spilled` is in bytes for each thread."""
    found = {"kernel": kernel.name, "shared": kernel.metadata.shared}
    found["branches"] = has_branch_among_products(kernel)
    if "amdgcn" in kernel.asm:
        text = kernel.asm["amdgcn"]
        registers, spilled = (
            int(re.search(rf"\.{field}:\s+(\d+)", text)[1])
            for field in ("vgpr_count", "vgpr_spill_count")
        )
        return found | {"registers": registers, "spilled": 4 * spilled}
    usage = dict(re.findall(r"(REG|STACK):(\d+)", _dump(kernel, "-res-usage")))
    # Of a run of wgmma, only the last sets the scoreboard; unless ptxas made each wait in turn.
    wgmma = (
        re.findall(r"HGMMA[^;]*", _dump(kernel, "-sass"))
        if kernel.metadata.target.arch == 90
        else []
    )
    return found | {
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]),
        "wgmma": bool(wgmma),
        "serialised": bool(wgmma) and all("gsb0" in instruction for instruction in wgmma),
        "prefetches": "cp.async" in kernel.asm["ptx"],
    }


def has_branch_among_products(kernel):
    """Whether a loop whose own body multiplies tiles also holds an `if`, after Triton's passes."""
    bodies, found = [], False  # the open blocks: their first line, and their own lines
    for line in kernel.asm["ttir"].splitlines():
        if line.strip().startswith("}"):
            first, own = bodies.pop() if bodies else ("", "")
            found |= "scf.for" in first and "tt.dot" in own and "scf.if" in own
        if bodies:
            bodies[-1][1] += line
        if line.endswith("{"):
            bodies.append([line, ""])
    return found


def interior_loop(kernel):
    """The opcodes that a thread runs for one wholly visible tile: the leanest full-sized loop."""
    loops = product_loops(kernel)
    exponentials = max((loop.count("MUFU") for loop in loops), default=0)
    return next((loop for loop in loops if 1.5 * loop.count("MUFU") > exponentials), [])


def product_loops(kernel):
    """The opcodes of each innermost loop of products, the shortest first."""
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z0-9_]+)([^;]*);"
    code = [(int(at, 16), op, rest) for at, op, rest in re.findall(pattern, _dump(kernel, "-sass"))]
    jumps = {
        at: int(re.search(r"0x([0-9a-f]+)", rest)[1], 16)
        for at, op, rest in code
        if op == "BRA" and "0x" in rest
    }
    products = [at for at, op, _ in code if "MMA" in op]
    loops = [(to, at) for at, to in jumps.items() if any(to <= p <= at for p in products)]
    innermost = [
        (first, last)
        for first, last in loops
        if not any(first <= start and stop < last for start, stop in loops)
    ]
    bodies = [[op for at, op, _ in code if first <= at <= last] for first, last in innermost]
    return sorted(bodies, key=len)


@functools.lru_cache(maxsize=2)
def _dump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
