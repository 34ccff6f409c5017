import copy
import pickle
from pathlib import Path

import pytest
import torch
from drop_ins.agreement import assert_agrees, called

import fasterattn

RELEASE = Path(__file__).parents[1] / "data/release-0.1.0"
pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")


def transformer(**options):
    return torch.nn.Transformer(32, 4, 2, 1, 48, dropout=0.0, **{"batch_first": True} | options)


def inputs(batch_first=True):
    source, target = torch.randn(3, 11, 32), torch.randn(3, 6, 32)
    padding = torch.arange(11) >= torch.tensor([[11], [4], [9]])
    return {
        "src": source if batch_first else source.transpose(0, 1),
        "tgt": target if batch_first else target.transpose(0, 1),
        "tgt_mask": torch.nn.Transformer.generate_square_subsequent_mask(6),
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
    }


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("norm_first", [True, False])
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_transformer_runs_our_kernel(batch_first, norm_first, training, kernel_calls):
    slow_path = transformer(batch_first=batch_first, norm_first=norm_first)
    converted = fasterattn.convert(copy.deepcopy(slow_path)).train(training)
    with torch.set_grad_enabled(training):
        assert_agrees(converted, slow_path, **inputs(batch_first))
    assert called(kernel_calls) == ["forward"] * 4 + ["backward"] * 4 * training


def test_an_earlier_optimiser_still_trains_the_model():
    model = transformer()
    optimiser, keys = torch.optim.SGD(model.parameters(), 0.1), list(model.state_dict())
    assert fasterattn.convert(model) is model and list(model.state_dict()) == keys
    before = model.encoder.layers[0].self_attn.in_proj_weight.clone()
    model(**inputs())[..., 0].sum().backward()
    optimiser.step()
    assert not torch.equal(model.encoder.layers[0].self_attn.in_proj_weight, before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@torch.no_grad()
def test_copies_stay_converted(clone, kernel_calls):
    clone(fasterattn.convert(transformer(), top_k=3)).eval()(**inputs())
    assert [problem.top_k for _, problem in kernel_calls] == [3] * 4


def test_converting_again_changes_only_top_k(kernel_calls):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 48)
    model = torch.nn.Sequential(layer, fasterattn.layers.EncoderLayer(32, 4, 48, top_k=7))
    for top_k in (2, 5, None):
        fasterattn.convert(model, top_k=top_k)(torch.randn(9, 9, 32))
    assert [problem.top_k for _, problem in kernel_calls] == [2, 2, 5, 5, None, None]
    assert len(layer.self_attn._forward_pre_hooks) == 1


def test_a_bare_module_keeps_its_hooks(kernel_calls):
    module, seen, x = torch.nn.MultiheadAttention(8, 2), [], torch.randn(5, 8)
    module.register_forward_hook(lambda *_: seen.append("hook"))
    fasterattn.convert(module)(x, x, x)
    assert seen == ["hook"] and called(kernel_calls) == ["weights"]


def test_compiles_to_one_graph(kernel_calls):
    model, given = fasterattn.convert(transformer()), inputs() | {"tgt_is_causal": True}
    output = torch.compile(model, fullgraph=True, backend="aot_eager")(**given)
    assert called(kernel_calls) == ["forward"] * 4
    assert torch.equal(output, model(**given))


def test_foreign_subclasses_are_named_and_left_alone():
    class Custom(torch.nn.MultiheadAttention):
        pass

    custom = Custom(8, 2)
    with pytest.raises(ValueError, match=r"no attention to convert.*Custom subclasses"):
        fasterattn.convert(custom)
    with pytest.warns(UserWarning, match="not converted: Custom subclasses"):
        fasterattn.convert(torch.nn.ModuleList([custom, torch.nn.MultiheadAttention(8, 2)]))
    assert type(custom) is Custom


def test_errors_change_nothing():
    module = torch.nn.MultiheadAttention(8, 2)
    with pytest.raises(ValueError, match="top_k must be at least 1"):
        fasterattn.convert(module, top_k=0)
    assert type(module) is torch.nn.MultiheadAttention
    with pytest.raises(ValueError, match=r"no attention to convert in Linear.*activate\(\)"):
        fasterattn.convert(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"model must be a torch.nn.Module, got str"):
        fasterattn.convert("gpt2")
    with pytest.raises(TypeError, match="got list; put them in a ModuleList"):
        fasterattn.revert([module])


def described(model):
    """All that `convert` might leave behind."""
    return [
        (type(module), sorted(vars(module)), len(module._forward_pre_hooks), repr(module))
        for module in model.modules()
    ]


@pytest.mark.parametrize(
    "clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_revert_leaves_no_trace(clone, kernel_calls):
    original, given = transformer().eval(), inputs()
    model = fasterattn.convert(copy.deepcopy(original), top_k=2)
    fasterattn.convert(model.encoder.layers[1], top_k=3)
    model = clone(fasterattn.convert(model))
    assert fasterattn.revert(model) is model and described(model) == described(original)
    assert model.encoder.use_nested_tensor
    assert torch.equal(model(**given), original(**given)) and kernel_calls == []


def test_revert_gives_our_own_modules_their_first_top_k():
    modules = [
        fasterattn.nn.MultiheadAttention(8, 2, top_k=4),
        fasterattn.layers.MultiHeadAttention(8, 2, top_k=7),
    ]
    model = fasterattn.revert(torch.nn.ModuleList(modules))  # nothing to undo
    before = described(model)
    fasterattn.revert(fasterattn.convert(fasterattn.convert(model, top_k=2)))
    assert described(model) == before and [module.top_k for module in model] == [4, 7]


@pytest.mark.parametrize("converted_again", [False, True])
def test_revert_of_a_model_that_the_release_pickled(converted_again):
    model = torch.load(RELEASE / "model-torch-nn-top-k.pt", weights_only=False)["model"]
    fasterattn.revert(fasterattn.convert(model) if converted_again else model)
    assert described(model) == described(torch.nn.Transformer(8, 2, 1, 1, 8, batch_first=True))
