"""Leaving the padding out of torch's encoders and of `fasterattn.layers`."""

import copy
import io
import pickle

import onnxruntime
import pytest
import torch
from drop_ins.padded_batches import MASKS, counting_rows
from torch.utils.checkpoint import checkpoint

import fasterattn
from fasterattn import layers

pytestmark = pytest.mark.filterwarnings(
    "ignore:enable_nested_tensor is True", "ignore:The PyTorch API of nested tensors"
)
REAL = {name: mask.bool() for name, mask in MASKS.items()}
RIGHT, LEFT = REAL["right"], REAL["left"]
TRIANGLE = torch.ones(12, 12, dtype=torch.bool).tril()


def encoder(**options):
    options = {"batch_first": True, "dtype": torch.float64} | options
    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, 0.0, **options)
    return torch.nn.TransformerEncoder(layer, 2, torch.nn.LayerNorm(16, dtype=options["dtype"]))


def tokens(length=12):
    generator = torch.Generator().manual_seed(length)
    return torch.randn(3, length, 16, generator=generator, dtype=torch.float64)


def with_gradients(model, run, read):
    """The output where it is `read`, and the gradients of that."""
    x = tokens().requires_grad_()
    output = run(model, x)
    assert output.shape == x.shape and output[~read].isfinite().all()
    seed = torch.randn(output[read].shape, generator=torch.Generator().manual_seed(0))
    inputs = [x, *model.parameters()]
    return output[read], torch.autograd.grad(output[read], inputs, seed.double())


def assert_unpads(own, run, real, kept=None):
    ours = fasterattn.convert(copy.deepcopy(own), unpad=True)
    read = real | ((torch.arange(12) == 0) & real.any(1, keepdim=True))
    with counting_rows(ours) as rows:
        found = with_gradients(ours, run, read)
    torch.testing.assert_close(found, with_gradients(own, run, read))
    assert set(rows) == (kept or {int((real | (torch.arange(12) == 0)).sum())})


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize(
    "options", [{}, {"norm_first": True, "batch_first": False}], ids=["post", "pre"]
)
@pytest.mark.parametrize(
    "pairs", [None, ~TRIANGLE, torch.rand(6, 12, 12) < 0.2], ids=["all", "causal", "any"]
)
def test_torchs_encoder(name, options, pairs):
    axis = 1 if options else 0

    def run(model, x):
        return model(x.transpose(0, axis), pairs, ~REAL[name]).transpose(0, axis)

    assert_unpads(encoder(**options), run, REAL[name])


def test_extra_keys():
    own = encoder()
    for layer in own.layers:
        layer.self_attn = torch.nn.MultiheadAttention(
            16, 2, add_bias_kv=True, add_zero_attn=True, batch_first=True, dtype=torch.float64
        )
    assert_unpads(own, lambda model, x: model(x, None, ~RIGHT), RIGHT)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(reentrant):
    gradients, own = [], encoder()
    for model in (own, fasterattn.convert(copy.deepcopy(own), unpad=True)):
        x = tokens().requires_grad_()
        outputs = [
            checkpoint(model, x, None, ~real, use_reentrant=reentrant)[real]
            for real in (RIGHT, LEFT)
        ]
        torch.cat(outputs).exp().sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


def test_a_padding_mask_that_is_a_bias_runs_padded():
    bias = -3.0 * (~RIGHT).double()
    assert_unpads(encoder(), lambda model, x: model(x, None, bias), RIGHT | True, {36})


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_decoder_that_attends_to_the_padding_gets_it(is_hidden):
    own = torch.nn.Transformer(16, 2, 1, 1, 24, 0.0, batch_first=True, dtype=torch.float64)
    ours = fasterattn.convert(copy.deepcopy(own), unpad=True)
    masks = {
        "src_key_padding_mask": ~RIGHT,
        "memory_key_padding_mask": ~RIGHT if is_hidden else None,
    }
    with counting_rows(ours.encoder) as rows:
        torch.testing.assert_close(*(model(tokens(), tokens(5), **masks) for model in (ours, own)))
    assert set(rows) == {int(RIGHT.sum()) if is_hidden else 36}


@pytest.mark.parametrize("name", ["right", "empty row", "left"])
@pytest.mark.parametrize("unpad", [False, True])
@torch.no_grad()
def test_an_encoder_in_eval_unpads_where_torchs_does(name, unpad, kernel_calls):
    own, real = encoder(activation="gelu").eval(), REAL[name]
    ours = fasterattn.convert(copy.deepcopy(own), unpad=unpad)
    found, expected = (model(tokens(), None, ~real) for model in (ours, own))
    is_nested = name != "left"
    torch.testing.assert_close(found[real | is_nested], expected[real | is_nested])
    shapes = {problem.query.shape[::2] for _, problem in kernel_calls}
    assert shapes == {(1, int(real.sum())) if is_nested else (3, 12)}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@torch.no_grad()
def test_a_graph_of_an_encoder_in_eval_is_right_for_any_mask():
    own = encoder(dtype=torch.float32).eval()
    own.mask_check = False
    ours, x, real = (
        fasterattn.convert(copy.deepcopy(own), unpad=True),
        tokens().float(),
        RIGHT.flip(0),
    )
    example = {"src": x, "src_key_padding_mask": ~RIGHT}
    file = io.BytesIO()
    torch.onnx.export(ours, (), file, kwargs=example, input_names=[*example], dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    graphs = [
        torch.jit.trace(ours, example_kwarg_inputs=example, check_trace=False),
        torch.compile(ours, backend="eager", fullgraph=True),
        lambda **given: torch.tensor(
            session.run(None, {n: x.numpy() for n, x in given.items()})[0]
        ),
    ]
    for graph in graphs:
        found = graph(src=x, src_key_padding_mask=~real)
        torch.testing.assert_close(found[real], own(x, None, ~real)[real])

    fasterattn.convert(own.layers)  # which leaves the encoder to nest its input
    with pytest.raises(ValueError, match="a graph would keep the lengths"):
        torch.jit.trace(own, example_kwarg_inputs=example)


FORMS = {
    "keys": lambda real: real[:, None].long(),
    "heads": lambda real: real[:, None, None],
    "square": lambda real: real[:, None] & real[:, :, None],
    "causal": lambda real: real[:, None] & TRIANGLE,
}


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", [{}, {"causal": True, "top_k": 3}], ids=["dense", "top-k"])
def test_our_encoder_layer(name, form, options):
    own, mask = layers.EncoderLayer(16, 2, 24, 0.0, **options).double(), FORMS[form](REAL[name])
    ours = fasterattn.convert(copy.deepcopy(own), top_k=options.get("top_k"), unpad=True)
    with counting_rows(ours) as rows:
        found = with_gradients(ours, lambda model, x: model(x, mask), REAL[name])
    torch.testing.assert_close(found, with_gradients(own, lambda m, x: m(x, mask), REAL[name]))
    assert set(rows) == {int((REAL[name] | (torch.arange(12) == 0)).sum())}


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("source", [[7, 2, 4], [7, 7, 7]], ids=["padded", "full"])
def test_our_decoder_layer(name, source):
    real, seen = REAL[name], torch.arange(7) < torch.tensor(source)[:, None]

    def run(model, x):
        return model(x, tokens(7), seen[:, None], FORMS["causal"](real))

    kept = {int((real | (torch.arange(12) == 0)).sum()), sum(source)}
    assert_unpads(layers.DecoderLayer(16, 2, 24, 0.0).double(), run, real, kept)


def test_a_token_that_nothing_sees_need_not_be_padding():
    strictly_earlier = (TRIANGLE.tril(-4)).expand(3, 12, 12)
    own = layers.EncoderLayer(16, 2, 24, 0.0).double()
    assert_unpads(own, lambda model, x: model(x, strictly_earlier), RIGHT | True, {36})


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("undo", [fasterattn.revert, fasterattn.convert])
def test_it_survives_copying_and_is_removed(clone, undo):
    own = encoder()
    ours = clone(fasterattn.convert(copy.deepcopy(own), unpad=True))
    for expected in (int(RIGHT.sum()), 36):
        with counting_rows(ours) as rows:
            ours(tokens(), None, ~RIGHT)
        assert set(rows) == {expected}
        undo(ours)
    assert set(vars(ours.layers[0])) == set(vars(own.layers[0]))


def test_a_replica_runs_its_own_modules():
    layer = fasterattn.convert(encoder(), unpad=True).layers[0]
    replica = layer._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica and layer.forward.__self__ is layer


class Pooling(torch.nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return x.mean(1, keepdim=True)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Pooling(16, 2), "Pooling has a _ff_block of its own"),
        (torch.nn.TransformerEncoderLayer(16, 2, activation=torch.nn.GroupNorm(1, 3)), "GroupNorm"),
        (torch.nn.TransformerDecoderLayer(16, 2), "holds no torch.nn.TransformerEncoderLayer"),
    ],
)
def test_refusals(model, reason):
    with pytest.raises(ValueError, match=f"cannot unpad .*{reason}"):
        fasterattn.convert(model, unpad=True)
    assert type(model.self_attn) is torch.nn.MultiheadAttention


def test_a_layer_that_has_come_to_mix_tokens_raises():
    ours = fasterattn.convert(encoder(), unpad=True)
    ours.layers[1].norm2 = torch.nn.BatchNorm1d(12, dtype=torch.float64)
    with pytest.raises(ValueError, match="can no longer be unpadded: it holds BatchNorm1d"):
        ours(tokens(), None, ~RIGHT)
