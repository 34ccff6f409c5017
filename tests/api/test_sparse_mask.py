"""What the constructors of SparseMask describe. numerics/ tests attention under them."""

import pickle

import pytest
import torch

from fasterattn import SparseMask


def stored_bytes(mask):
    return sum(tensor.nbytes for tensor in mask._tiles())


@pytest.mark.parametrize("length", [0, 1, 63, 64, 200])
@pytest.mark.parametrize("window", [0, 5, 64, 10**30])
def test_longformer(length, window):
    tokens = [token for token in (0, 63, 130) if token < length]
    position = torch.arange(length)
    expected = (position - position[:, None]).abs() <= min(window, length)
    expected[tokens, :] = expected[:, tokens] = True
    assert torch.equal(SparseMask.longformer(length, window, tokens).to_dense(), expected)


@pytest.mark.parametrize("lengths", [[], [0], [1], [64, 64], [3, 0, 140, 57, 1]], ids=str)
def test_documents(lengths):
    expected = torch.block_diag(torch.ones(0, 0), *(torch.ones(n, n) for n in lengths)).bool()
    assert torch.equal(SparseMask.documents(torch.tensor(lengths).long()).to_dense(), expected)


@pytest.mark.parametrize(("length", "size"), [(1024, 64), (333, 7), (900, 100), (130, 64), (0, 8)])
@pytest.mark.parametrize(("window", "global_blocks", "random"), [(3, 2, 3), (1, 0, 0), (5, 1, 50)])
def test_bigbird(length, size, window, global_blocks, random):
    dense = SparseMask.bigbird(length, size, window, global_blocks, random).to_dense()
    blocks, block_of = dense[::size, ::size], torch.arange(length) // size
    assert torch.equal(dense, blocks[block_of][:, block_of])
    number = torch.arange(len(blocks))
    fixed = (number - number[:, None]).abs() <= window // 2
    fixed[:global_blocks] = fixed[:, :global_blocks] = True
    assert blocks[fixed].all()
    assert torch.equal((blocks & ~fixed).sum(1), (~fixed).sum(1).clamp(max=random))


def test_bigbird_depends_on_its_seed_alone():
    state = torch.get_rng_state()
    first, again, other = (SparseMask.bigbird(2048, seed=seed).to_dense() for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "shape", [(1, 1), (70, 200), (2, 3, 65, 64), (0, 5), (5, 0), (0, 3, 3)], ids=str
)
@pytest.mark.parametrize("density", [0, 0.001, 0.5, 1])
def test_from_dense_round_trips(shape, density):
    dense = torch.rand(shape) < density
    mask = pickle.loads(pickle.dumps(SparseMask.from_dense(dense)))
    assert mask.shape == shape
    assert torch.equal(mask.to_dense(), dense)


def test_size_follows_the_visible_tiles():
    short, long = (SparseMask.longformer(length, 256, [0, 1]) for length in (13_107, 131_072))
    assert stored_bytes(long) < 11 * stored_bytes(short)
    assert stored_bytes(long) < 2**20


def test_to():
    mask = SparseMask.documents([5])
    assert (mask.to("meta").device.type, mask.device.type) == ("meta", "cpu")


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: SparseMask.longformer(-1, 2), ValueError, "length"),
        (lambda: SparseMask.longformer(9, 2.5), TypeError, "window"),
        (lambda: SparseMask.longformer(9, 2, [9]), ValueError, "global_tokens holds 9"),
        (lambda: SparseMask.longformer(9, 2, 3), TypeError, "global_tokens must be a sequence"),
        (lambda: SparseMask.longformer(2, 2, torch.ones(2).bool()), TypeError, "global_tokens"),
        (lambda: SparseMask.bigbird(9, 0), ValueError, "block_size"),
        (lambda: SparseMask.bigbird(9, window_blocks=2), ValueError, "window_blocks must be odd"),
        (lambda: SparseMask.documents([3, -1]), ValueError, "lengths"),
        (lambda: SparseMask.from_dense(torch.ones(3, 3)), TypeError, "mask must be bool"),
        (lambda: SparseMask.from_dense(torch.ones(3).bool()), ValueError, "mask has shape"),
        (lambda: SparseMask.documents([3]).to(torch.half), TypeError, "device"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
