"""A pytest plugin that sends every kernel call to server.cpp, in a process of its own.

    pytest -p native.remote --server "qemu-aarch64 build/neon/server" --expect neon,portable

The ordinary tests then judge a build that this Python could not load.
"""

import ctypes
import shlex
import struct
import subprocess

import pytest
import torch

from fasterattn._core.extension import extension
from fasterattn._core.problem import STEP_BYTES
from fasterattn.backends import cpu

DTYPES = [
    torch.bool,
    torch.bfloat16,
    torch.float16,
    torch.float32,
    torch.float64,
    torch.int32,
    torch.int64,
    torch.uint8,
]
TENSORS = ["query", "key", "value", "mask", "bias", "sinks", "alibi_slopes", "tile_offsets"]
TENSORS += ["tile_columns", "tile_kinds", "tile_patterns", "query_starts", "key_starts", "indices"]
TENSORS += ["page_table", "key_ranges"]
UNBOUNDED = 2**61
THREADS = 3  # odd, so that work divides unevenly
MOST_BYTES = 2**26


class Server:
    def __init__(self, command):
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.names = self.process.stdout.readline().decode().split()
        self.screened = self.process.stdout.readline().decode().split()
        self.chosen, self.calls, self.screen_margin, self.leniency = 0, 0, 1.0, 1.0

    def instruction_sets(self):
        return self.names

    def instruction_set(self):
        return self.names[self.chosen]

    def set_instruction_set(self, name):
        self.chosen = self.names.index(name)

    def has_screen(self):
        return self.instruction_set() in self.screened

    def scale_screen_margin(self, factor):
        self.screen_margin = factor

    def scale_guard(self, factor):
        self.leniency = factor

    def top_k_indices(self, problem, indices, statistics, threads):
        self.call(b"t", problem, [], [indices, statistics])

    def forward(self, problem, output, statistics, threads):
        self.call(b"f", problem, [], [output, statistics])

    def forward_if_simple(self, *arguments):
        return None

    def weights(self, problem, weights, statistics, threads):
        self.call(b"w", problem, [], [weights, statistics])

    def backward(self, problem, output, statistics, grads, threads):
        self.call(b"b", problem, [output, statistics, *grads[:2]], grads[2:])

    def call(self, entry, problem, inputs, results):
        inputs = [getattr(problem, name) for name in TENSORS] + inputs
        tensors = [*inputs, *results]
        tensors += [None] * (len(TENSORS) + 8 - len(tensors))
        if any(extent(tensor) > MOST_BYTES for tensor in tensors):
            pytest.skip("too large to send to the server")
        message = [entry, self.options(problem)]
        message += [encode(tensor, n >= len(inputs)) for n, tensor in enumerate(tensors)]
        self.process.stdin.write(b"".join(message))
        self.process.stdin.flush()
        refusal = self.process.stdout.readline().decode().strip()
        replies = [(x, self.process.stdout.read(extent(x))) for x in results if extent(x)]
        if self.process.stdout.read(1) != b".":
            pytest.fail(f"the server ended with status {self.process.wait()}")
        for tensor, reply in replies:
            ctypes.memmove(tensor.data_ptr(), reply, len(reply))
        self.calls += 1
        if refusal:
            raise ValueError(refusal)

    def options(self, problem):
        sides = [UNBOUNDED if side is None else side for side in (problem.left, problem.right)]
        top_k = min(problem.top_k or 0, 2**31)
        if problem.query_starts is None and problem.key_ranges is None:
            top_k *= top_k < problem.key.shape[2]
        seed = 0 if problem.seed is None else int(problem.seed)
        return struct.pack(
            "9q5d", self.chosen, THREADS, *sides, problem.query_offset, top_k,
            problem.index_block_size or 0, seed, [None, "high", "low"].index(problem.precision),
            problem.score_scale, problem.softcap or 0, problem.dropout_p, self.screen_margin,
            self.leniency,
        )  # fmt: skip


def extent(tensor):
    if tensor is None or tensor.numel() == 0:
        return 0
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def encode(tensor, is_result):
    sizes, strides, dtype, data = [1] * 4, [0] * 4, 0, b""
    if tensor is not None:
        sizes[: tensor.dim()], dtype = tensor.shape, DTYPES.index(tensor.dtype)
    if extent(tensor):
        data = ctypes.string_at(tensor.data_ptr(), extent(tensor))
        for axis, stride in enumerate(tensor.stride()):
            strides[axis] = 0 if sizes[axis] == 1 else stride * tensor.element_size()
    sizes[3] -= STEP_BYTES * (DTYPES[dtype] is torch.uint8)
    return struct.pack("11q", dtype, is_result, len(data), *sizes, *strides) + data


SERVER = pytest.StashKey[Server]()


def pytest_addoption(parser):
    parser.addoption("--server", required=True, help="the command that starts server.cpp")
    parser.addoption("--expect", help="the instruction sets that it must offer, best first")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config):
    options = early_config.known_args_namespace
    server = early_config.stash[SERVER] = Server(shlex.split(options.server))
    if not server.names or (options.expect and server.names != options.expect.split(",")):
        raise pytest.UsageError(f"the server offers {server.names}, expected {options.expect}")
    for name in dir(extension):
        if not name.startswith("_") and hasattr(server, name):
            setattr(extension, name, getattr(server, name))
    cpu.forward_if_simple = server.forward_if_simple


def pytest_sessionfinish(session):
    """LeakSanitizer reports through the exit status."""
    server = session.config.stash[SERVER]
    server.process.communicate()
    if server.process.returncode != 0 or server.calls == 0:
        print(f"\nthe server ran {server.calls} calls; its status: {server.process.returncode}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
