import inspect
import itertools
import pickle

import pytest
import torch
from drop_ins.agreement import assert_agrees, called

import fasterattn

BATCH, HEADS, WIDTH, QUERIES, KEYS = 3, 4, 32, 7, 11


def pair(**options):
    """In training mode, which keeps torch's module on its slow path."""
    theirs = torch.nn.MultiheadAttention(WIDTH, HEADS, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    ours = fasterattn.nn.MultiheadAttention(WIDTH, HEADS, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def inputs(module, batched=True):
    def make(length, width):
        shape = (BATCH, length) if module.batch_first else (length, BATCH)
        return torch.randn(*(shape if batched else (length,)), width, requires_grad=True)

    return make(QUERIES, WIDTH), make(KEYS, module.kdim), make(KEYS, module.vdim)


def mask_of(kind, *shape):
    blocked = (torch.rand(shape) < 0.3).index_fill(-1, torch.tensor([0]), False)
    additive = torch.zeros(shape).masked_fill(blocked, -torch.inf)
    learned = (additive + torch.randn(shape)).requires_grad_()
    return {None: None, "bool": blocked, "additive": additive, "learned": learned}[kind]


@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_has_torchs_arguments_and_defaults(method):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(cls, method)).parameters.values()]
        for cls in (fasterattn.nn.MultiheadAttention, torch.nn.MultiheadAttention)
    )
    assert [each for each in ours if each[0] not in ("top_k", "precision")] == theirs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True},
        {"bias": False},
        {"kdim": 5, "vdim": 9},
        {"add_bias_kv": True},
        {"add_zero_attn": True},
        {"add_bias_kv": True, "add_zero_attn": True, "batch_first": True, "kdim": 5},
    ],
    ids=lambda options: "-".join(options) or "default",
)
@pytest.mark.parametrize("batched", [True, False], ids=["batched", "unbatched"])
@pytest.mark.parametrize("weights", ["none", "mean", "heads"])
def test_constructor_arguments(options, batched, weights, kernel_calls):
    ours, theirs = pair(**options)
    assert_agrees(
        ours, theirs, *inputs(ours, batched),
        key_padding_mask=mask_of("bool", *([BATCH] if batched else []), KEYS),
        attn_mask=mask_of("bool", BATCH * HEADS if batched else HEADS, QUERIES, KEYS),
        need_weights=weights != "none", average_attn_weights=weights == "mean",
    )  # fmt: skip
    assert called(kernel_calls) == (["forward", "backward"] if weights == "none" else ["weights"])


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize(
    "pairs, padding", list(itertools.product([None, "bool", "additive", "learned"], repeat=2))
)
def test_kinds_of_mask(pairs, padding, kernel_calls):
    ours, theirs = pair()
    assert_agrees(
        ours, theirs, *inputs(ours), mask_of(padding, BATCH, KEYS),
        need_weights=False, attn_mask=mask_of(pairs, QUERIES, KEYS),
    )  # fmt: skip
    problem = kernel_calls[0][1]
    if padding != "learned":  # only then must the two be added
        assert all(x is None or x.numel() <= QUERIES * KEYS for x in (problem.mask, problem.bias))


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("padding", [None, "bool"])
@pytest.mark.parametrize("add_zero_attn", [False, True])
def test_causal_hint_in_self_attention(need_weights, padding, add_zero_attn, kernel_calls):
    ours, theirs = pair(add_zero_attn=add_zero_attn)
    x, future = inputs(ours)[0], torch.ones(QUERIES, QUERIES, dtype=torch.bool).triu(1)
    padding = mask_of(padding, BATCH, QUERIES)
    assert_agrees(ours, theirs, x, x, x, padding, need_weights, future, is_causal=True)
    assert (kernel_calls[0][1].mask is None) == (padding is None and not need_weights)


def test_returned_weights_made_the_output(kernel_calls):
    module = fasterattn.nn.MultiheadAttention(WIDTH, HEADS, 0.5, False, batch_first=True, top_k=4)
    query, key, value = inputs(module)
    output, weights = module(query, key, value, average_attn_weights=False)
    assert set((weights != 0).sum(-1).unique().tolist()) == {0, 1, 2, 3, 4}
    values = torch.nn.functional.linear(value, module.in_proj_weight[2 * WIDTH :])
    heads = weights @ values.view(BATCH, KEYS, HEADS, -1).transpose(1, 2)
    assert torch.equal(output, module.out_proj(heads.transpose(1, 2).flatten(2)))
    assert called(kernel_calls) == ["weights"]


def test_dropout_is_for_training_only(kernel_calls):
    module, _ = pair(dropout=0.25)
    module(*inputs(module), need_weights=False)
    module.eval()(*inputs(module), need_weights=False)
    assert [problem.dropout_p for _, problem in kernel_calls] == [0.25, 0]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_placed_by_hand_in_an_encoder_that_nests_its_input(kernel_calls):
    layer = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, 48, batch_first=True)
    theirs = torch.nn.TransformerEncoder(layer, 2).eval()
    layer.self_attn = fasterattn.nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
    ours = torch.nn.TransformerEncoder(layer, 2).eval()
    ours.load_state_dict(theirs.state_dict())
    padding = torch.arange(KEYS) >= torch.tensor([[KEYS], [4], [9]])
    assert_agrees(ours, theirs, torch.randn(BATCH, KEYS, WIDTH), src_key_padding_mask=padding)
    assert called(kernel_calls) == ["forward"] * 2


@pytest.mark.parametrize("kind", ["bool", "additive"])
@pytest.mark.parametrize("made_in_inference", [False, True], ids=["edited", "inference-mode"])
@pytest.mark.parametrize(
    "name, rows, others",
    [
        ("key_padding_mask", BATCH, {"need_weights": False}),
        ("attn_mask", QUERIES, {"need_weights": True}),
        (
            "attn_mask",
            QUERIES,
            {"need_weights": False, "key_padding_mask": torch.zeros(BATCH, KEYS) > 0},
        ),
    ],
    ids=["padding", "with-weights", "with-padding"],
)
@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_masks_need_not_outlive_the_call(name, rows, others, made_in_inference, kind):
    def run(module):
        def forward(*arguments):
            with torch.inference_mode(made_in_inference):
                mask = original.to(arguments[0].dtype if kind == "additive" else bool, copy=True)
            results = module.to(arguments[0].dtype)(*arguments, **others, **{name: mask})
            if not made_in_inference:
                mask.zero_()
            return results

        return forward

    (ours, theirs), original = pair(), mask_of(kind, rows, KEYS)
    assert_agrees(run(ours), run(theirs), *inputs(ours))


def test_the_number_of_heads_may_be_changed():
    ours, theirs = pair()
    ours.num_heads = theirs.num_heads = 2
    assert_agrees(ours, theirs, *inputs(ours))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripting_is_refused_with_advice_that_works():
    layer = fasterattn.convert(torch.nn.TransformerEncoderLayer(8, 2, 8).eval(), top_k=2)
    with pytest.raises(TypeError, match=r"or call fasterattn.revert\(model\) first"):
        torch.jit.script(layer)
    x = torch.randn(5, 2, 8)
    torch.testing.assert_close(torch.jit.script(fasterattn.revert(layer))(x), layer(x))


class Holder(torch.nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0] + x


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_keeps_top_k_at_other_lengths():
    model = fasterattn.convert(Holder(pair()[1]), top_k=2)
    traced = torch.jit.trace(model, torch.randn(QUERIES, BATCH, WIDTH))
    x = torch.randn(QUERIES + 3, BATCH, WIDTH, requires_grad=True)
    assert torch.equal(traced(x), model(x))
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (traced, model)))


@pytest.mark.parametrize("copied", [lambda x: x, lambda x: pickle.loads(pickle.dumps(x))])
def test_symbolic_tracing_keeps_it_whole(copied, kernel_calls):
    ours, theirs = (Holder(copied(module)) for module in pair())
    ours.attention.top_k = 2
    ours.attention.register_forward_hook(lambda module, _, results: (2 * results[0], None))
    traced, x = torch.fx.symbolic_trace(ours), torch.randn(QUERIES, BATCH, WIDTH)
    assert traced.code == torch.fx.symbolic_trace(theirs).code
    assert torch.equal(traced(x), ours(x))
    assert [problem.top_k for _, problem in kernel_calls] == [2, 2]


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"query": torch.ones(7, 3, 31)}, ValueError, r"query has shape .* \[length, batch, 32\]"),
        ({"key": torch.ones(11, 1, 32)}, ValueError, "key has shape .* batch size"),
        ({"value": torch.ones(10, 3, 32)}, ValueError, "value has shape"),
        ({"attn_mask": torch.ones(3, 7, 11)}, ValueError, r"expected \[7, 11\] or \[12, 7, 11\]"),
        ({"attn_mask": torch.ones(7, 11).long()}, TypeError, "attn_mask must be bool"),
        ({"key_padding_mask": torch.ones(11, 3)}, ValueError, r"key_padding_mask .* \[3, 11\]"),
    ],
)
def test_errors(change, error, message):
    module, _ = pair()
    arguments = dict(zip(("query", "key", "value"), inputs(module), strict=True))
    with pytest.raises(error, match=message):
        module(**arguments | change)


@pytest.mark.parametrize("extra", ["add_bias_kv", "add_zero_attn"])
@pytest.mark.parametrize("need_weights", [False, True])
def test_is_causal_alone_hides_no_added_key(extra, need_weights):
    module, x = torch.nn.MultiheadAttention(8, 2, **{extra: True}), torch.randn(5, 2, 8)
    expected = module(x, x, x, attn_mask=torch.ones(5, 5, dtype=torch.bool).triu(1))[0]
    found = fasterattn.convert(module)(x, x, x, need_weights=need_weights, is_causal=True)[0]
    torch.testing.assert_close(found, expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_with_padding_is_the_same_without_gradients():
    layer = fasterattn.convert(torch.nn.TransformerEncoderLayer(8, 2, 8, 0.0))
    given = {"src": torch.randn(4, 2, 8), "src_key_padding_mask": torch.eye(2, 4).bool()}
    traced = torch.jit.trace(layer, example_kwarg_inputs=given, check_trace=True)
    torch.testing.assert_close(traced(**given), layer(**given))
