"""What top-k costs on Triton, and the paths of rows that do not fit."""

import collections
import math

import pytest
import torch
from gpu.options import options_of
from support.inputs import operands, some_indices

import fasterattn
from fasterattn import SparseMask
from fasterattn.testing import _verify

pytest.importorskip("triton")

from fasterattn.kernels import attention, ranking, screen, selection, tuning
from fasterattn.kernels.program import Launch, Program


@pytest.fixture
def planned(monkeypatch):
    """A function that gives the program of a forward pass, for a chip like the H100."""
    chip, programs = tuning.Architecture("sm_90", 132, "tf32x3", "tf32"), []
    monkeypatch.setattr(tuning, "architecture", lambda: chip)
    monkeypatch.setattr(Program, "run", lambda program, *_: programs.append(program))

    def plan(heads, queries, keys, top_k):
        query, key = (torch.empty(1, heads, n, 64, device="meta") for n in (queries, keys))
        given = {"query": query, "key": key, "value": key, "top_k": top_k}
        attention.forward(_verify._describe(given))
        return programs[-1]

    return plan


def names_in(program):
    return collections.Counter(launch.kernel.fn.__name__ for launch in program.launches)


@pytest.mark.parametrize(("top_k", "room"), [(1, 128), (64, 128), (65, 256), (128, 256)])
def test_a_small_k_takes_scratch_for_its_candidates_alone(planned, top_k, room):
    shorter, longer = (planned(2, 1024, keys, top_k) for keys in (1024, 8192))
    assert names_in(longer) == {"_screen": 2, "_rank": 1, "_attend": 2}
    assert shorter.scratch_bytes == longer.scratch_bytes <= 2 * 1024 * (16 * room + 32)


@pytest.mark.parametrize(
    ("top_k", "expected"),
    [
        (64, {"_screen": 8 + 16, "_rank": 8, "_attend": 8 + 16}),
        (1638, {"_score_rows": 256, "_rank": 256, "_attend": 16}),
    ],
)
def test_the_launches_of_a_long_call(planned, top_k, expected):
    assert names_in(planned(32, 16384, 16384, top_k)) == expected


@pytest.mark.parametrize("top_k", [9, 999])
@pytest.mark.parametrize(("queries", "keys"), [(100_000, 100_000), (30_000, 1_000_000)])
def test_scratch_is_bounded_at_any_length(planned, queries, keys, top_k):
    assert 0 < planned(2, queries, keys, top_k).scratch_bytes <= 200 * 2**20


@pytest.fixture
def passes(target, monkeypatch):
    """A function that runs a call, and gives each kernel's products of tiles over all its keys."""
    if not target.interpreted:
        pytest.skip("the interpreter counts the products")
    from triton.runtime.interpreter import InterpreterBuilder

    start, dot = Launch.start_through_triton, InterpreterBuilder.create_dot
    running, products = [], collections.Counter()

    def started(launch, arguments):
        reads_no_key = launch.kernel.fn.__name__ == "_attend" and arguments[2].scored.value
        running.append("values" if reads_no_key else launch.kernel.fn.__name__)
        start(launch, arguments)

    def counted(*arguments):
        products[running[-1]] += 1
        return dot(*arguments)

    monkeypatch.setattr(Launch, "start_through_triton", started)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", counted)

    def count(query, key, value, top_k):
        fasterattn.attention(query, key, value, top_k=top_k, backend="triton")
        products.pop("values", None)
        # Attending takes a second product for each tile, with the values.
        tiles = key.shape[2] // 64
        return {name: n / tiles / (1 + (name == "_attend")) for name, n in products.items()}

    return count


@pytest.mark.parametrize(
    ("top_k", "expected"),
    [(8, {"_screen": 2}), (64, {"_screen": 2}), (128, {"_screen": 2}),
     (129, {"_score_rows": 1, "_attend": 1})],
)  # fmt: skip
def test_two_passes_over_the_keys(passes, top_k, expected):
    assert passes(*operands(17, 768, heads=1, dtype=torch.bfloat16), top_k) == expected


def test_rows_whose_scores_all_tie_need_no_search(passes):
    query, key, value = operands(17, 192, heads=1, dtype=torch.bfloat16)
    assert passes(query * 0, key, value, 8) == {"_screen": 2 + 1, "_attend": 1}


def awkward_rows(keys):
    """A bias for 17 rows. With room for 64 candidates and k = 5, the first five overflow."""
    bias, places = torch.randint(-40, 40, (17, keys)) / 8, torch.arange(keys)
    bias[0] = 0  # all tie
    bias[1] = (places % 70 == 3).float()  # a few above, and the rest tie
    bias[2] = torch.where(places % 64 == 9, 3.0, torch.where(places % 4 < 3, 1.0, 0.0))
    bias[3] = torch.where(places % 64 < 2, places / 64, 0.0)  # two lanes hold the best
    bias[4] = torch.where(places % 64 < 4, -places / 64, -9.0)
    bias[5] = -math.inf
    bias[6, 3:] = -math.inf
    return bias


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(screen, "capacity", lambda top_k: 64)


def test_rows_that_overflow_beside_rows_that_fit(target, little_room):
    query, key, value = operands(17, 200, heads=1)
    target.check(query * 0, key, value, bias=awkward_rows(200), top_k=5, exact_scores=True)


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_forward_and_backward_score_alike_at_either_precision(target, precision):
    """Large scores: a saved maximum of another precision would leave weights far from 1."""
    query, key, value = target.place(operands(17, 40, heads=1))
    value.requires_grad_()
    torch.set_float32_matmul_precision(precision)
    try:
        output = fasterattn.attention(query * 1000, key, value, top_k=1, backend="triton")
        output.sum().backward()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert value.grad.sum().item() == pytest.approx(output.numel(), rel=1e-3)


def test_ties_that_overflow_go_to_the_lower_keys(target, little_room):
    bias = awkward_rows(200)
    bias[7, 100:], bias[8, 60:] = math.nan, math.inf
    # The first tile is mixed, so it is walked last.
    options = {"bias": bias, "mask": SparseMask.from_dense(torch.arange(200).expand(17, -1) != 1)}
    options = {name: target.place(option) for name, option in options.items()}
    query, key = target.place((torch.zeros(17, 1), torch.zeros(200, 1)))
    found, expected = (
        fasterattn.top_k_indices(query, key, 5, backend=name, **options)
        for name in ("triton", "reference")
    )
    assert torch.equal(found, expected)


def test_values_that_no_row_chose_are_never_read(target):
    query, key, value = operands(17, 100, heads=1)
    value[:, :, ::2], bias = math.nan, torch.arange(100) % 2 * 50.0
    *inputs, bias = target.place((query, key, value, bias))
    assert fasterattn.attention(*inputs, bias=bias, top_k=9, backend="triton").isfinite().all()


def test_a_nan_shows_in_its_row_alone(target):
    bias = torch.randn(17, 150)
    bias[3, 77] = bias[5] = math.nan
    *inputs, bias = target.place((*operands(17, 150, heads=1), bias))
    output = fasterattn.attention(*inputs, bias=bias, top_k=4, backend="triton")
    assert output[0, 0].isnan().any(1).nonzero().flatten().tolist() == [3, 5]


@pytest.mark.parametrize(
    ("most_screened", "name", "batch", "heads", "queries", "rows"),
    [(0, "mask", 3, 1, 17, 40), (128, "padding", 1, 4, 17, 40), (0, "window", 1, 2, 70, 90),
     (0, "packed", 1, 2, 70, 90), (128, "packed", 1, 2, 70, 90)],
    ids=["by-batch", "by-head-screened", "by-row", "by-row-packed", "by-row-packed-screened"],
)  # fmt: skip
def test_top_k_in_pieces(
    target, monkeypatch, launches, little_room, most_screened, name, batch, heads, queries, rows
):
    """Budgets so small that the bits hold `rows` rows, and the ranking about two thirds of that."""
    monkeypatch.setattr(screen, "MOST_SCREENED", most_screened)
    monkeypatch.setattr(selection, "SELECTION_BYTES", rows * 16)
    monkeypatch.setattr(
        selection, "RANKING_BYTES", rows * 2 // 3 * (1024 if most_screened else 512)
    )
    query, key, value = operands(
        queries, 75, batch=batch, heads=heads, key_heads=max(heads // 2, 1), integers=True
    )
    query[:, :, -1] = 0  # ties, which overflow if it sees all keys
    options = options_of(name, queries, 75) | {"scale": 0.25, "exact_scores": True}
    if "bias" in options:
        options["bias"] = (options["bias"] > 1.5).float()
    target.check(query, key, value, top_k=5, **options)
    sizes = [plan.region.size for kernel, _, plan in launches if kernel == "_attend"]
    assert len(sizes) > 1
    assert max(sizes) <= rows


def test_indices_with_top_k_in_pieces(target, monkeypatch, launches):
    monkeypatch.setattr(selection, "RANKING_BYTES", 1)
    inputs, indices = operands(3, 40, batch=2, key_heads=1), some_indices(3, 20, blocks=40)
    target.check(*inputs, indices=indices, top_k=5, bias=torch.randn(3, 40))
    assert {plan.region.size for _, _, plan in launches} == {2}


@pytest.mark.parametrize("top_k", [30, 150])
def test_a_row_of_scores_longer_than_the_registers_hold(target, monkeypatch, top_k):
    monkeypatch.setattr(ranking, "MOST_HELD", 64)
    query, key, value = target.place(operands(5, 200, heads=1, integers=True))
    target.check(query, key, value, top_k=top_k, scale=0.25, exact_scores=True)
    found, expected = (
        fasterattn.top_k_indices(query, key, top_k, backend=name)
        for name in ("triton", "reference")
    )
    assert torch.equal(found, expected)
