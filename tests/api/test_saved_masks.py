"""A saved SparseMask opens with the defaults of `torch.load`, unless it is damaged."""

import copyreg
import io
from pathlib import Path

import pytest
import torch

from fasterattn import SparseMask

# Two matrices of 2 x 2 tiles: [[mixed, empty], [full, mixed]], with a last tile of 6 x 6.
DENSE = torch.ones(2, 70, 70).tril().bool()


def reloaded(saved, zipped=True, **options):
    torch.save(saved, file := io.BytesIO(), _use_new_zipfile_serialization=zipped)
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("weights_only", [True, False])
def test_a_saved_mask_loads(zipped, weights_only):
    mask = SparseMask.from_dense(DENSE)
    loaded = reloaded({"mask": mask}, zipped, weights_only=weights_only)["mask"]
    assert torch.equal(loaded.to_dense(), DENSE)
    torch.testing.assert_close(loaded._lines, mask._lines)


def test_a_released_mask_loads_also_after_a_callers_own_safe_globals():
    with torch.serialization.safe_globals([SparseMask]):
        pass
    mask = torch.load(Path(__file__).parents[1] / "data/release-0.1.0/sparse-mask.pt")["mask"]
    assert torch.equal(mask.to_dense(), SparseMask.longformer(200, 70, [3]).to_dense())


def test_map_location():
    assert reloaded(SparseMask.from_dense(DENSE), map_location="meta").device.type == "meta"


def with_entry(index, value):
    def change(tensor):
        tensor[index] = value
        return tensor

    return change


DAMAGE = [
    ("_shape", lambda _: None, "no valid shape"),
    ("_shape", lambda _: (2, -70, 70), "no valid shape"),
    ("_shape", lambda _: (2, 700, 70), "offsets do not fit"),
    ("_shape", lambda _: (3, 70, 70), "offsets do not fit"),
    ("_shape", lambda _: (2, 70, 64), "outside its keys"),
    ("_shape", lambda _: (2, 70, 66), "past the last key"),
    ("_shape", lambda _: (2, 66, 70), "too many queries"),
    ("_shape", lambda _: (2, 70, 2**40), "past the size limits"),
    ("_offsets", lambda offsets: offsets.int(), "offsets are not a tensor of torch.int64"),
    ("_offsets", with_entry((0, 0), -1), "in order"),
    ("_offsets", with_entry((0, 1), 2**62), "in order"),
    ("_offsets", with_entry((0, 2), 4), "in order"),
    ("_offsets", with_entry((1, 2), 7), "in order"),
    ("_columns", lambda _: None, "columns are not a tensor"),
    ("_columns", lambda columns: columns[:-1], "columns and kinds differ"),
    ("_columns", lambda columns: columns[0].expand(2**40), "columns lack data"),
    ("_columns", with_entry(0, -1), "outside its keys"),
    ("_columns", with_entry(2, 2), "outside its keys"),
    ("_columns", with_entry(2, 0), "out of order"),
    ("_kinds", with_entry(0, -2), "missing pattern"),
    ("_kinds", with_entry(0, 2), "missing pattern"),
    ("_patterns", lambda patterns: patterns[:1], "missing pattern"),
    ("_patterns", lambda patterns: patterns[:, :8], "not tiles"),
    ("_patterns", lambda patterns: patterns.to("meta"), "several devices"),
]


@pytest.mark.parametrize(("name", "change", "message"), DAMAGE)
def test_a_damaged_mask_is_refused(name, change, message):
    mask = SparseMask.from_dense(DENSE)
    setattr(mask, name, change(getattr(mask, name)))
    with pytest.raises(ValueError, match=f"SparseMask is damaged: .*{message}"):
        reloaded(mask)


def test_in_the_older_format_damage_is_refused_at_each_use():
    mask = SparseMask.from_dense(DENSE)
    mask._columns[0] = 99
    loaded = reloaded(mask, zipped=False)
    for use in (loaded.to_dense, lambda: loaded.shape):
        with pytest.raises(ValueError, match="damaged"):
            use()


def test_a_file_that_calls_the_constructor_is_checked_too(monkeypatch):
    mask = SparseMask.from_dense(DENSE)
    mask._columns[0] = 99
    monkeypatch.setitem(
        copyreg.dispatch_table, SparseMask, lambda m: (SparseMask, (m.shape, m._tiles()))
    )
    with pytest.raises(ValueError, match="damaged"):
        reloaded(mask)


def test_strided_lists_are_made_contiguous():
    mask = SparseMask.from_dense(DENSE)
    mask._columns = mask._columns.repeat_interleave(2)[::2]
    assert reloaded(mask)._columns.is_contiguous()
