"""A checkpoint's second run has the settings and the batch of its first, whatever holds by then."""

import contextlib

import pytest
import torch
from drop_ins import tiny_models
from drop_ins.against_eager import build
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import has_torch_function
from torch.utils.checkpoint import checkpoint

import fasterattn

either_kind = pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])


def block(top_k):
    return fasterattn.activate(top_k=top_k) if top_k else contextlib.nullcontext()


def attend(x):
    return scaled_dot_product_attention(x.sin(), x, x).tanh()


def gradient(run, x, in_forward=None, in_backward=None):
    x = x.detach().requires_grad_()
    with block(in_forward):
        output = run(x)
    with block(in_backward):
        output.square().sum().backward()
    assert not has_torch_function([x])  # no mode is left on
    return x.grad


@either_kind
@pytest.mark.parametrize("in_forward, in_backward", [(2, None), (None, 2), (2, 5), (2, 2)])
def test_a_block_that_changes_between_the_passes(in_forward, in_backward, reentrant):
    x = torch.randn(1, 2, 9, 8)
    found = gradient(
        lambda x: checkpoint(attend, x, use_reentrant=reentrant), x, in_forward, in_backward
    )
    torch.testing.assert_close(found, gradient(attend, x, in_forward))


@either_kind
@pytest.mark.parametrize("outer", [None, 5])
def test_a_block_within_a_checkpoint_covers_only_itself(outer, reentrant):
    def twice(x):
        with block(2):
            x = attend(x)
        return attend(x)

    x = torch.randn(1, 2, 9, 8)
    found = gradient(lambda x: checkpoint(twice, x, use_reentrant=reentrant), x, outer)
    torch.testing.assert_close(found, gradient(twice, x, outer))


@either_kind
@pytest.mark.parametrize("inner_reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_nested_checkpoints(inner_reentrant, reentrant):
    def outer(x):
        return checkpoint(attend, x.cos(), use_reentrant=inner_reentrant).exp()

    x = torch.randn(1, 2, 9, 8)
    found = gradient(lambda x: checkpoint(outer, x, use_reentrant=reentrant), x, 2)
    torch.testing.assert_close(found, gradient(lambda x: attend(x.cos()).exp(), x, 2))


def test_compiled_code_within_a_reentrant_checkpoint():
    x, compiled = torch.randn(1, 2, 9, 8), torch.compile(attend, backend="aot_eager")
    found = gradient(lambda x: checkpoint(compiled, x, use_reentrant=True), x, 2)
    torch.testing.assert_close(found, gradient(attend, x, 2))


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="an older torch")
def test_a_hook_that_attends_in_the_backward_pass(kernel_calls):
    x = torch.randn(1, 2, 9, 8, requires_grad=True)
    with block(2):
        loss = x.sum()
        loss.register_hook(lambda _: attend(x) is None or None)
        loss.backward()
    assert [problem.top_k for _, problem in kernel_calls] == [2]


@either_kind
def test_a_second_run_that_fails_leaves_nothing_on(reentrant):
    runs = iter([attend])
    x = torch.randn(1, 2, 9, 8, requires_grad=True)
    with block(2):
        output = checkpoint(lambda x: next(runs, None)(x), x, use_reentrant=reentrant)
    with pytest.raises(TypeError):
        output.sum().backward()
    assert not has_torch_function([x])


MODULES = {
    "torch": lambda: torch.nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True),
    "layers": lambda: fasterattn.layers.EncoderLayer(8, 2, 8, 0.0),
}


@either_kind
@pytest.mark.parametrize("name", MODULES)
def test_converting_between_the_passes(name, reentrant):
    module, x = fasterattn.convert(MODULES[name](), top_k=2), torch.randn(1, 9, 8)

    def run(x):
        output = checkpoint(module, x, use_reentrant=reentrant)
        fasterattn.convert(module, top_k=5)
        return output[..., 0]

    expected = gradient(lambda x: module(x)[..., 0], x)
    torch.testing.assert_close(gradient(run, x), expected)


@either_kind
def test_two_calls_of_a_model_before_one_backward_pass(reentrant):
    """StableLM tells its layers of neither the offsets nor the wish for weights."""

    def results(model):
        packed, plain = tiny_models.packed_inputs(), tiny_models.text_inputs(model)
        torch.manual_seed(1)
        first = fasterattn.convert(model, top_k=3)(**packed | {"position_ids": None})
        second = fasterattn.convert(model, top_k=5)(**plain, output_attentions=True)
        fasterattn.convert(model)
        (first.logits.square().sum() + second.logits.square().sum()).backward()
        assert (second.attentions[0].sum(-1) - 1).abs().max() > 0.1  # after dropout
        return *second.attentions, model.get_input_embeddings().weight.grad

    model, checkpointed = (build("stablelm", "eager").train() for _ in range(2))
    for layer in (*model.model.layers, *checkpointed.model.layers):
        layer.self_attn.attention_dropout = 0.5
    checkpointed.activation_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(results(checkpointed), results(model))
