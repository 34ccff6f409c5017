"""The paths that only the Triton backend has: other tiles, split keys, bad offsets."""

import ast
import itertools
from pathlib import Path
from unittest import mock

import pytest
import torch
from gpu.options import options_of
from support.inputs import offsets, operands
from support.processes import run_python
from torch.utils._python_dispatch import TorchDispatchMode

import fasterattn
from fasterattn import SparseMask
from fasterattn.testing import _verify

pytest.importorskip("triton")

from fasterattn.kernels import attention, tuning

# Some tests go below the backend, which is what keeps the interpreter's numpy quiet about inf.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize(
    ("name", "top_k"), [("window", None), ("mask", 5), ("padding", None), ("packed", 5)]
)
def test_the_smallest_tiles(target, monkeypatch, name, top_k):
    def smallest(kernel, *_):
        least = tuning.Entry(16 if kernel.startswith("listed_") else 32, 16, 4, 1)
        return tuning.Entry(32, 32, 4, 1) if kernel in ("scores", "screen") else least

    monkeypatch.setattr(tuning, "entry", smallest)
    target.check(*operands(70, 75, heads=1), top_k=top_k, **options_of(name, 70, 75))


def test_every_table_entry_suits_its_kernel():
    for table, width in itertools.product(tuning.tables().values(), ("16-bit", "32-bit")):
        for kernel, entries in table.items():
            assert len(entries[width]) == len(tuning.HEAD_SIZES)
            assert all(tuning.suits(kernel, tuning.Entry(*entry)) for entry in entries[width])


@pytest.mark.parametrize(
    ("capability", "shared_kib", "table"),
    [
        (75, 64, "sm_86"), (80, 163, "sm_80"), (86, 99, "sm_86"), (87, 163, "sm_80"),
        (89, 99, "sm_86"), (90, 227, "sm_90"), (100, 227, "sm_100"), (101, 227, "sm_100"),
        (103, 227, "sm_100"), (110, 227, "sm_100"), (120, 99, "sm_86"), (121, 99, "sm_86"),
        (107, 99, "sm_86"), (130, 227, "sm_86"),
    ],
)  # fmt: skip
def test_tiles_follow_the_family_and_the_shared_memory(monkeypatch, capability, shared_kib, table):
    driver = mock.Mock()
    driver.get_current_target.return_value = mock.Mock(backend="cuda", arch=capability)
    properties = {"max_shared_mem": 1024 * shared_kib, "multiprocessor_count": 9}
    driver.utils.get_device_properties.return_value = properties
    monkeypatch.setattr(tuning.triton.runtime, "driver", mock.Mock(active=driver))
    assert tuning._architecture_of.__wrapped__(0).name == table


def calls_that_a_short_circuit_would_skip(source):
    functions = [x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.FunctionDef)]
    kernels = [x for x in functions if "triton.jit" in "".join(map(ast.unparse, x.decorator_list))]
    tests = [x for kernel in kernels for x in ast.walk(kernel) if isinstance(x, ast.BoolOp)]
    later = [x for test in tests for operand in test.values[1:] for x in ast.walk(operand)]
    return [ast.unparse(x) for x in later if isinstance(x, ast.Call)]


def test_no_kernel_counts_on_a_short_circuit():
    """The interpreter skips the right side of `and` and `or`. Compiled code runs it, loads too."""
    planted = "@triton.jit\ndef kernel(x, n):\n    return n == 0 or tl.load(x) > 0"
    assert calls_that_a_short_circuit_would_skip(planted) == ["tl.load(x)"]
    for path in Path(attention.__file__).parent.glob("*.py"):
        assert calls_that_a_short_circuit_would_skip(path.read_text()) == [], path


@pytest.mark.parametrize(
    "options",
    [
        {"sinks": torch.tensor([1.0, 9.0, -2.0]), "dropout_p": 0.2},
        {"causal": True, "query_offset": 528, "alibi_slopes": torch.tensor([0.1, 0.01, 0.0])},
        {"mask": torch.arange(530) > 460, "top_k": 9},
    ],
    ids=["sinks", "alibi", "mask"],
)
def test_decoding_splits_the_keys_and_folds_the_group(target, launches, options):
    target.check(*operands(2, 530, heads=3, key_heads=1), gradients=False, **options)
    assert [grid for name, grid, _ in launches if name == "_attend"] == [(1, 2)]


def test_a_sparse_mask_that_is_sliced_over_batch_axes(target):
    dense = torch.rand(2, 1, 1, 20, 130) < 0.5
    dense[0, ..., :64] = dense[1, ..., 64:128] = False
    inputs = [x.view(2, 2, 1, -1, 16) for x in target.place(operands(20, 130, batch=4, heads=1))]
    key = inputs[1].requires_grad_()
    mask = target.place(SparseMask.from_dense(dense))
    ours, plain = (
        torch.autograd.grad(fasterattn.attention(*inputs, mask=mask, backend=name).sum(), key)
        for name in ("triton", "reference")
    )
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("top_k", [None, 2])
@pytest.mark.parametrize(
    ("starts", "bounds"),
    [
        ([0, 9, 4, 20], {}),
        ([0, 9, 2**40, 20], {}),
        ([0, -9, 9, 20], {}),
        ([0, 4, 9, 21], {}),
        ([3, 4, 9, 20], {}),
        ([0, 4, 9, 20], {"max_keys": 10}),
        ([0, 4, 9, 20], {"max_queries": 10}),
    ],
    ids=["decreasing", "huge", "negative", "overrun", "late", "few-keys", "few-queries"],
)
def test_bad_offsets_give_nan_and_no_stray_access(target, starts, bounds, top_k):
    """Below the check that CPU tensors get, as on a GPU. The interpreter checks each address."""
    given = dict(zip(("query", "key", "value"), target.place(operands(20, heads=1)), strict=True))
    good, bad = target.place((offsets(4, 5, 11).long(), torch.tensor(starts)))
    problem = _verify._describe(given | {"cu_seqlens": (good, good), "top_k": top_k})
    problem = problem._replace(**{"query_starts" if top_k else "key_starts": bad}, **bounds)
    output, saved = attention.forward(problem, for_backward=True)
    assert output.isnan().all()
    attention.backward(problem, saved, torch.ones_like(output), None, False)


def test_strides_that_overflow_an_int32_within_a_tile(target):
    query, key, value = target.place(operands(3, heads=1, dtype=torch.float16))
    torch.use_deterministic_algorithms(False)  # or the 4 GB would be filled, and so mapped
    spread = key.new_empty(2**31 + 16).as_strided(key.shape, (0, 0, 2**30, 1)).copy_(key)
    ours = fasterattn.attention(query, spread, value, backend="triton")
    torch.testing.assert_close(ours, fasterattn.attention(query, key, value, backend="triton"))


def test_huge_scores_give_the_largest_one_all_the_weight(target):
    query, key, value = target.place(operands(20, heads=1, dtype=torch.bfloat16))
    value.requires_grad_()
    output = fasterattn.attention(query * 2**20, key * 2**20, value, backend="triton")
    best = (query.double() @ key.double().mT).argmax(-1).flatten()
    assert torch.equal(output, value[:, :, best])
    assert torch.autograd.grad(output.sum(), value)[0].float().sum() == output.numel()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["mask", "packed"])
def test_torch_neither_computes_nor_synchronises(target, name):
    given = dict(zip(("query", "key", "value"), operands(40, heads=1), strict=True))
    given |= options_of(name, 40, 40) | {"top_k": 5}
    problem = _verify._describe({name: target.place(x) for name, x in given.items()})
    with Recorder() as recorder:
        output, saved = attention.forward(problem, for_backward=True)
        attention.backward(problem, saved, output, None, problem.bias is not None)
    assert "new_empty" in recorder.names
    assert not recorder.names & {"topk", "sort", "mm", "bmm", "_local_scalar_dense", "nonzero"}


CALL = "import torch, fasterattn; fasterattn.attention(*torch.ones(3, 2, 4), backend='triton')"


def test_cpu_tensors_need_the_interpreter():
    assert "set TRITON_INTERPRET=1" in run_python(CALL, TRITON_INTERPRET="0").stderr


def test_a_missing_triton_says_what_to_install():
    process = run_python(f"import sys; sys.modules['triton'] = None; {CALL}")
    assert 'pip install "triton>=3.6"' in process.stderr


def test_transposed_float32_tiles_repeat_the_scores(target):
    """With scores this large, a last bit that differed would turn a weight of 1 into 0 or inf."""
    query, key, value = target.place(operands(4096, 1, heads=1, size=64))
    value.requires_grad_()
    output = fasterattn.attention(query * 2**20, key * 2**20, value, backend="triton")
    assert (torch.autograd.grad(output.sum(), value)[0] == 4096).all()


@pytest.mark.parametrize("axis", [2, 3], ids=["of-rows", "of-keys"])
@pytest.mark.parametrize("top_k", [None, 5])
def test_a_mask_along_one_axis_is_not_listed_for_the_other(target, launches, axis, top_k):
    visible = torch.rand(2, 200) < 0.5
    visible[0, :64], visible[0, 64:128], visible[1, 128:] = False, True, False
    mask = visible[:, None, None].transpose(3, axis)
    target.check(*operands(200, batch=2, heads=1), mask=mask, window=(90, 20), top_k=top_k)
    lists = [plan.call.tiles.entries for _, _, plan in launches if plan.call.tiles]
    assert max(entries.shape[0] for entries in lists if entries is not None) == 2 * 4


def test_a_mask_of_too_many_tiles():
    query = torch.empty(1, 1, 2**20 + 1, 16, device="meta")
    mask = torch.empty(2**20 + 1, 2**20 + 1, dtype=torch.bool, device="meta")
    problem = _verify._describe({"query": query, "key": query, "value": query, "mask": mask})
    with pytest.raises(ValueError, match="takes a mask or shared bias of up to 268435456 tiles"):
        attention.forward(problem)
