import functools

import pytest
import torch
from drop_ins.agreement import assert_agrees, called
from torch.nn.functional import scaled_dot_product_attention as theirs

from fasterattn import scaled_dot_product_attention as ours

LENGTHS = [5, 0, 70, 1]


def jagged(tokens, lengths):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    nested = torch.nested.nested_tensor_from_jagged(tokens, offsets)
    return nested.transpose(1, 2) if tokens.dim() == 3 else nested


def tokens_of(nested):
    return (nested.transpose(1, 2) if nested.dim() == 4 else nested).values()


def one_by_one(query, key, value, key_lengths=LENGTHS, function=theirs, **options):
    outputs = [
        function(*(x.movedim(0, -2) for x in sequence), **options).movedim(-2, 0)
        for sequence in zip(
            query.split(LENGTHS), key.split(key_lengths), value.split(key_lengths), strict=True
        )
    ]
    return torch.cat(outputs)


def together(query, key, value, key_lengths=LENGTHS, **options):
    nested = jagged(query, LENGTHS), jagged(key, key_lengths), jagged(value, key_lengths)
    return tokens_of(ours(*nested, **options))


@pytest.mark.parametrize(
    "heads, key_heads, options",
    [
        pytest.param((4,), (4,), {}, id="dense"),
        pytest.param((), (), {"scale": 0.5}, id="no-head-axis"),
        pytest.param((4,), (4,), {"is_causal": True}, id="causal"),
        pytest.param((4,), (2,), {"enable_gqa": True}, id="grouped"),
        pytest.param((4,), (4,), {"key_lengths": [3, 2, 9, 62]}, id="cross"),
    ],
)
def test_one_packed_call_matches_each_sequence(heads, key_heads, options, kernel_calls):
    shapes = (*heads, 8), (*key_heads, 8), (*key_heads, 5)
    inputs = [torch.randn(sum(LENGTHS), *shape, requires_grad=True) for shape in shapes]
    assert_agrees(together, one_by_one, *inputs, **options)
    assert called(kernel_calls) == ["forward", "backward"]
    assert kernel_calls[0][1].query_starts is not None


def test_top_k():
    inputs = torch.randint(-3, 4, (3, sum(LENGTHS), 2, 16)).float()
    assert_agrees(together, functools.partial(one_by_one, function=ours), *inputs, top_k=3)


def test_output_adds_to_the_query():
    x = jagged(torch.randn(sum(LENGTHS), 2, 8), LENGTHS)
    assert (x + ours(x, x, x)).shape == x.shape


def test_sequences_with_holes_between_them():
    padded = torch.randn(2, 7, 2, 8)
    x = torch.nested.narrow(padded, 1, torch.tensor([1, 0]), torch.tensor([3, 6]), torch.jagged)
    first, second = ours(*[x.transpose(1, 2)] * 3).unbind()
    assert_agrees(lambda *_: first, theirs, *[padded[0, 1:4].transpose(0, 1)] * 3)
    assert_agrees(lambda *_: second, theirs, *[padded[1, :6].transpose(0, 1)] * 3)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "shapes", [[(3, 8), (9, 8)], [(2, 3, 8), (4, 9, 8)], [(2, 2, 3, 8), (2, 2, 9, 8)]], ids=str
)
def test_the_strided_layout(shapes, kernel_calls):
    def run(function):
        def attend(*tensors):
            output = function(*(torch.nested.as_nested_tensor(tensors[n::3]) for n in range(3)))
            assert output.layout is torch.strided
            return output.unbind()

        return attend

    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes for _ in range(3)]
    assert_agrees(run(ours), run(theirs), *inputs)
    assert called(kernel_calls) == ["forward"] * 2 + ["backward"] * 2


def test_a_ragged_batch_axis(kernel_calls):
    def run(function):
        return lambda x: function(*[jagged(x, [2, 3]).transpose(1, 2)] * 3, is_causal=True).values()

    assert_agrees(run(ours), run(theirs), torch.randn(5, 4, 8, requires_grad=True))
    assert called(kernel_calls) == ["forward", "backward"]


@pytest.mark.parametrize("made_in_inference", [False, True], ids=["edited", "inference-mode"])
def test_offsets_need_not_outlive_the_call(made_in_inference):
    def attend(tokens):
        with torch.inference_mode(made_in_inference):
            offsets = torch.tensor([0, *LENGTHS]).cumsum(0)
        x = torch.nested.nested_tensor_from_jagged(tokens, offsets).transpose(1, 2)
        output = tokens_of(ours(x, x, x))
        if not made_in_inference:
            offsets[1] = 2
        return output

    tokens = torch.randn(sum(LENGTHS), 2, 8, requires_grad=True)
    expected = torch.autograd.grad(together(tokens, tokens, tokens).square().sum(), tokens)
    torch.testing.assert_close(torch.autograd.grad(attend(tokens).square().sum(), tokens), expected)


def test_a_remembered_longest_length_may_be_stale():
    tokens, offsets = torch.randn(7, 2, 8), torch.tensor([0, 3, 7])
    x = torch.nested.nested_tensor_from_jagged(tokens, offsets, max_seqlen=4).transpose(1, 2)
    offsets[1] = 1
    fresh = jagged(tokens, [1, 6])
    assert torch.equal(ours(x, x, x).values(), ours(fresh, fresh, fresh).values())


def test_the_heads_of_the_output_can_be_viewed_as_one():
    x = jagged(torch.randn(2, 7, 8).transpose(0, 1), [3, 4])
    assert tokens_of(ours(x, x, x)).is_contiguous()


def test_compiles_to_one_graph(kernel_calls):
    x = jagged(torch.randn(sum(LENGTHS), 2, 8), LENGTHS)
    output = torch.compile(ours, fullgraph=True, backend="aot_eager")(x, x, x, is_causal=True)
    assert called(kernel_calls) == ["forward"]
    assert torch.equal(output.values(), ours(x, x, x, is_causal=True).values())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_errors():
    x, other = jagged(torch.ones(5, 4, 8), [2, 3]), jagged(torch.ones(5, 4, 8), [3, 2])
    with pytest.raises(ValueError, match="is_causal needs each nested query"):
        ours(x, other, other, is_causal=True)
    with pytest.raises(ValueError, match="key and value must hold sequences of the same lengths"):
        ours(x, x, other)
    with pytest.raises(ValueError, match="attn_mask must be None"):
        ours(x, x, x, torch.ones(3, 3))
    with pytest.raises(ValueError, match="enable_gqa=True"):
        ours(x, *[jagged(torch.ones(5, 2, 8), [2, 3])] * 2)
    with pytest.raises(ValueError, match=r"query has shape .* ragged length"):
        ours(x.transpose(1, 2), x, x)
    with pytest.raises(TypeError, match="key is not a jagged nested tensor"):
        ours(x, torch.ones(2, 4, 3, 8), x)
    with pytest.raises(TypeError, match="all three must be, with one layout"):
        ours(torch.nested.nested_tensor(list(x.unbind())), x, x)
    one, two = (torch.nested.nested_tensor([torch.ones(2, 3, 8)] * n) for n in (1, 2))
    with pytest.raises(ValueError, match=r"hold \[1, 2, 2\] tensors, expected the same number"):
        ours(one, two, two)
