"""What only Triton does with a KV cache: bad entries, each path of top-k, and far addresses."""

import pytest
import torch
from support.caches import cached_operands
from support.inputs import operands

from fasterattn._functional.normalise import Cache, describe

pytest.importorskip("triton")

from fasterattn.kernels import attention, screen, selection

# Some tests go below the backend, which is what keeps the interpreter's numpy quiet about inf.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ONE_HEAD = {"heads": 1, "key_heads": 1}


def attend(target, *inputs, cache, **options):
    """Below the checks that CPU tensors get. The interpreter checks each address."""
    problem = describe(*target.place(inputs), cache=target.place(cache), **options)
    return attention.forward(problem)[0][:, 0].flatten(0, 1)


def check(target, *inputs, cache, **options):
    target.check(*inputs, cache=cache, gradients=False, **options)


# Each spoils the second of two sequences, in a cache of 8 pages of 16, or of 4 rows of 48.
BAD_ENTRIES = {
    "one past the last page": (16, "page_table", (1, 1), 8),
    "negative page": (16, "page_table", (1, 0), -1),
    "one past the last row": (48, "page_table", (1, 0), 4),
    "negative row": (48, "page_table", (1, 0), -1),
    "past the table": (16, "key_ranges", (1, 1), 49),
    "past the row": (48, "key_ranges", (1, 1), 49),
    "negative start": (16, "key_ranges", (1, 0), -1),
    "start after the end": (16, "key_ranges", (1, 0), 21),
}


@pytest.mark.parametrize(
    ("name", "queries", "top_k"),
    [
        *((name, 2, None) for name in BAD_ENTRIES),
        ("negative page", [2, 2], None),
        ("negative page", 2, 3),
        ("negative page", 17, 3),
    ],
    ids=str,
)
def test_a_bad_entry_spoils_its_sequence_alone(target, name, queries, top_k):
    page_size, field, place, entry = BAD_ENTRIES[name]
    *inputs, cache = cached_operands([48, 20], queries, page_size=page_size, **ONE_HEAD)
    expected, _ = attend(target, *inputs, cache=cache, top_k=top_k).chunk(2)
    getattr(cache, field)[place] = entry
    good, bad = attend(target, *inputs, cache=cache, top_k=top_k).chunk(2)
    assert torch.equal(good, expected) and bad.isnan().all()


def test_a_sequence_that_is_longer_than_its_bound_gives_nan(target):
    *inputs, cache = cached_operands([64, 65], [1, 1], **ONE_HEAD)
    good, bad = attend(target, *inputs, cache=cache._replace(max_keys=64), top_k=3)
    assert good.isfinite().all() and bad.isnan().all()


def test_bad_offsets_of_the_queries_give_nan_throughout(target):
    *inputs, cache = cached_operands([40, 20], [2, 2], **ONE_HEAD)
    cache = cache._replace(query_starts=torch.tensor([0, 9, 4]))
    assert attend(target, *inputs, cache=cache).isnan().all()


def test_every_page_of_a_long_table_is_checked(target):
    query, key, value, _ = cached_operands([16], **ONE_HEAD)
    table, ranges = torch.zeros(2, 1100).int(), torch.tensor([[0, 17600]] * 2).int()
    table[1, 1090] = 3
    inputs = query.expand(2, -1, -1, -1), key.nan_to_num(), value.nan_to_num()
    good, bad = attend(target, *inputs, cache=Cache(table, ranges), causal=True, window=(9, 0))
    assert good.isfinite().all() and bad.isnan().all()


@pytest.mark.parametrize("page_size", [16, 48], ids=["paged", "contiguous"])
def test_a_page_past_what_an_int32_reaches(target, page_size):
    query, key, value = target.place(operands(1, page_size, batch=3, heads=1, dtype=torch.float16))
    torch.use_deterministic_algorithms(False)  # or the 4 GB would be filled, and so mapped
    spread = key.new_empty(2**31 + key[0].numel()).as_strided(key.shape, (2**30, 0, 16, 1))
    table = torch.tensor([2, 0][: 2 if page_size == 16 else 1]).int().expand(3, -1)
    cache = Cache(table, torch.tensor([[3, 30]] * 3).int())
    expected = attend(target, query, key, value, cache=cache)
    assert torch.equal(attend(target, query, spread.copy_(key), value, cache=cache), expected)


def test_decoding_splits_the_pages_and_folds_the_group(target, launches):
    *inputs, cache = cached_operands([520, 3], firsts=[9, 0], heads=3, key_heads=1)
    check(target, *inputs, cache=cache, sinks=torch.randn(3))
    assert [grid for name, grid, _ in launches if name == "_attend"] == [(2, 2)]


def test_a_large_k_in_several_regions(target, launches, monkeypatch):
    monkeypatch.setattr(selection, "SELECTION_BYTES", 8 * 3 * 17)
    *inputs, cache = cached_operands([140, 150], 17, firsts=[5, 30], **ONE_HEAD)
    check(target, *inputs, cache=cache, top_k=screen.MOST_SCREENED + 1)
    assert [name for name, _, _ in launches] == ["_score_rows", "_attend"] * 2


def test_rows_that_tie_past_the_screens_room(target, monkeypatch):
    monkeypatch.setattr(screen, "capacity", lambda top_k: 64)
    query, key, value, cache = cached_operands([90], 17, firsts=[75], **ONE_HEAD)
    query, key = query.round(), key.round()
    query[:, :, ::2] = 0
    check(target, query, key, value, cache=cache, top_k=4, exact_scores=True)


def test_under_tf32_the_chosen_keys_are_read_again(target, launches):
    query, key, value, cache = cached_operands([70], 17, firsts=[21], **ONE_HEAD)
    inputs = query.round(), key.round(), value
    expected = attend(target, *inputs, cache=cache, top_k=4)
    torch.set_float32_matmul_precision("high")
    try:
        found = attend(target, *inputs, cache=cache, top_k=4)
    finally:
        torch.set_float32_matmul_precision("highest")
    # The weights and the values are each cut to 10 bits.
    allowed = 2 * 2**-10 * value.nan_to_num().abs().max().item()
    torch.testing.assert_close(found, expected, rtol=0, atol=allowed)
    listed = [plan.tiling("forward") for _, _, plan in launches if plan.is_listed]
    assert [tiling.spec.scored.value for tiling in listed] == [True, False]
