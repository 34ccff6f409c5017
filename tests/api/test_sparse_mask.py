"""What the constructors of SparseMask describe. numerics/ tests attention under them."""

import itertools
import pickle

import pytest
import torch

import fasterattn
from fasterattn import SparseMask
from fasterattn._core import mask_limits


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
    "shape",
    [(1, 1), (70, 200), (2, 3, 65, 64), (0, 5), (5, 0), (0, 3, 3),
     (300, 2, 3), (2, 17_000, 3), (2, 65, 17_000)],  # read in parts, along each axis
    ids=str,
)  # fmt: skip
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


def everywhere(*shape):
    return torch.tensor(True).expand(shape)


TOO_LARGE = [
    (lambda: SparseMask.documents([2**62] * 4), "the sum of lengths .* 67,108,864"),
    (lambda: SparseMask.documents(torch.tensor([2**62] * 4)), "the sum of lengths"),
    (lambda: SparseMask.documents([10**5000]), "the sum of lengths"),
    (lambda: SparseMask.documents([2**17 + 1]), "tiles under these lengths .* 4,194,304"),
    (lambda: SparseMask.documents(itertools.repeat(0)), "lengths must hold at most 2,097,152"),
    (lambda: SparseMask.documents(torch.tensor(0).expand(2**40)), "lengths must hold at most"),
    (lambda: SparseMask.longformer(2**26 + 1, 0), "length must be at most 67,108,864"),
    (lambda: SparseMask.longformer(2**20, 2**63), "tiles under this length, window"),
    (lambda: SparseMask.longformer(2**20, 0, range(0, 2**20, 64)), "tiles .* global_tokens"),
    (lambda: SparseMask.longformer(9, 0, range(10**30)), "global_tokens must hold at most"),
    (lambda: SparseMask.longformer(9, 0, [2**70]), "global_tokens holds"),
    (lambda: SparseMask.bigbird(2**64), "length must be at most"),
    (lambda: SparseMask.bigbird(2**22, block_size=1), "length / block_size"),
    (lambda: SparseMask.bigbird(2**17, random_blocks=2**70), "random_blocks"),
    (lambda: SparseMask.bigbird(2**26, 2**20, 1, 0, 63), "tiles under this length and these"),
    (lambda: SparseMask.bigbird(2**20, global_blocks=2**70), "tiles under"),
    (lambda: SparseMask.bigbird(2**20, window_blocks=2**70 + 1), "tiles under"),
    (lambda: SparseMask.from_dense(everywhere(1, 2**40)), "each length of mask"),
    (lambda: SparseMask.from_dense(everywhere(2**20, 2**20)), "tiles of mask"),
    (lambda: SparseMask.from_dense(everywhere(2**40, 0, 0)), "tiles of mask"),
]


@pytest.mark.parametrize(("build", "message"), TOO_LARGE)
def test_a_mask_past_a_limit_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_the_stored_patterns_have_a_limit(monkeypatch):
    monkeypatch.setattr(mask_limits, "MOST_PATTERNS", 3)
    assert len(SparseMask.from_dense(torch.eye(640).bool())._patterns) == 1
    with pytest.raises(ValueError, match="tiles that differ must be at most 3"):
        SparseMask.from_dense(torch.rand(128, 128) < 0.5)


def test_counts_past_the_length_mean_all():
    assert SparseMask.bigbird(70, 2**70, 2**70 + 1, 2**70, 2**70, 2**70).to_dense().all()


@pytest.mark.parametrize(
    "build",
    [
        lambda: SparseMask.longformer(70, 5),
        lambda: SparseMask.bigbird(70, 8),
        lambda: SparseMask.documents([30, 40]).to("cpu"),
        lambda: SparseMask.from_dense(torch.ones(70, 70).tril().bool()),
        lambda: pickle.loads(pickle.dumps(SparseMask.documents([30, 40]))),
    ],
    ids=["longformer", "bigbird", "documents", "from_dense", "unpickled"],
)
def test_a_mask_made_under_inference_mode_serves_in_training(build):
    with torch.inference_mode():
        mask = build()
    assert not any(tensor.is_inference() for tensor in (*mask._tiles(), *mask._lines))
    x = torch.randn(1, 1, 70, 8, requires_grad=True)
    outputs = [fasterattn.attention(x, x, x, mask=form) for form in (mask, mask.to_dense())]
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), x) for output in outputs))


def test_it_may_be_an_input_of_a_saved_program(tmp_path):
    class Masked(torch.nn.Module):
        def forward(self, x, mask):
            return fasterattn.attention(x, x, x, mask=mask)

    x, masks = torch.randn(1, 2, 30, 8), [SparseMask.documents([n, 30 - n]) for n in (4, 19)]
    torch.export.save(torch.export.export(Masked(), (x, masks[0])), tmp_path / "masked.pt2")
    program = torch.export.load(tmp_path / "masked.pt2").module()
    assert torch.equal(program(x, masks[1]), Masked()(x, masks[1].to_dense()))
