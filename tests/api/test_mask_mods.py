"""FlexAttention's masks: `SparseMask.from_mask_mod`, and the errors that point to it."""

import functools
import re
from pathlib import Path

import pytest
import torch
from drop_ins import tiny_models
from support.inputs import operands
from torch.nn.attention import flex_attention as flex

import fasterattn
from fasterattn import SparseMask

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

BATCH, HEADS = 2, 3
DOCUMENT = torch.arange(200) // torch.tensor([[37], [64]])
PREFIX, REACH = torch.tensor([5, 100]), torch.tensor([0, 7, 90])


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def same_document(b, h, q_idx, kv_idx):
    return DOCUMENT[b, q_idx] == DOCUMENT[b][kv_idx]


def in_prefix(b, h, q_idx, kv_idx):
    return kv_idx < PREFIX[b]


def near(b, h, q_idx, kv_idx):
    return (q_idx - kv_idx).abs() <= REACH[h]


def near_in_image(b, h, q_idx, kv_idx, width):
    """Its reduction is over one pair's coordinates only if each pair gets a call of its own."""
    steps = torch.stack([q_idx // width - kv_idx // width, q_idx % width - kv_idx % width])
    return steps.abs().max() <= 2


MASK_MODS = {
    "causal": causal,
    "documents": same_document,
    "padding": in_prefix,
    "prefix-LM": flex.or_masks(in_prefix, causal),
    "window for each head": near,
    "nested": flex.and_masks(same_document, flex.or_masks(near, in_prefix), causal),
    "image": functools.partial(near_in_image, width=13),
    "everything": flex.noop_mask,
    "nothing": flex.or_masks(),
}


@pytest.mark.parametrize("name", MASK_MODS)
@pytest.mark.parametrize(
    "sizes",
    [(BATCH, HEADS, 131, 197), (None, HEADS, 1, 65), (BATCH, None, 128, 64), (None, None, 70, 1)],
    ids=str,
)
def test_it_is_flex_attentions_mask(name, sizes):
    found = SparseMask.from_mask_mod(MASK_MODS[name], *sizes).to_dense()
    assert torch.equal(found, flex.create_mask(MASK_MODS[name], *sizes, device="cpu"))


@pytest.mark.parametrize(
    "shape", [(100, 3, 2, 3), (2, 1, 17_000, 3), (1, 2, 65, 17_000), (0, 1, 3, 3), (1, 0, 3, 3),
              (1, 1, 0, 3), (1, 1, 3, 0)],
    ids=str,
)  # fmt: skip
def test_parts_along_each_axis_join_up(shape):
    dense = torch.rand(shape) < 0.5
    mask = SparseMask.from_mask_mod(lambda *index: dense[index], *shape)
    assert torch.equal(mask.to_dense(), dense)


def test_no_more_than_a_million_pairs_are_held():
    held = []

    def window(b, h, q_idx, kv_idx):
        distance = q_idx - kv_idx
        held.append(torch.func.debug_unwrap(distance).numel())
        return distance.abs() <= 9

    mask = SparseMask.from_mask_mod(window, None, None, 2048, 2048)
    assert max(held) <= 2**20 and sum(held) == 2048**2
    assert torch.equal(mask.to_dense()[0, 0], SparseMask.longformer(2048, 9).to_dense())


def test_forward_and_backward(target):
    mask = SparseMask.from_mask_mod(MASK_MODS["nested"], BATCH, HEADS, 70, 131)
    target.check(*operands(70, 131, batch=BATCH, heads=HEADS, key_heads=1), mask=mask)


def test_the_output_is_flex_attentions(kernel_calls):
    """With grouped heads, of which `h` counts the query's, and rows that see nothing."""
    inputs = operands(131, 70, batch=BATCH, heads=HEADS, key_heads=1)
    arguments = MASK_MODS["nested"], BATCH, HEADS, 131, 70
    block_mask = flex.create_block_mask(*arguments, device="cpu")
    torch.testing.assert_close(
        fasterattn.attention(*inputs, mask=SparseMask.from_mask_mod(*arguments)),
        flex.flex_attention(*inputs, block_mask=block_mask, enable_gqa=True),
    )
    assert kernel_calls


def rows_of_the_guides_table():
    guide = (Path(__file__).parents[2] / "docs/migration.md").read_text()
    table = guide.partition("| `score_mod(")[2].partition("\n\n")[0].splitlines()[2:]
    assert table
    return [re.fullmatch(r"\| `(.*)` \| `(.*)` \|", row).groups() for row in table]


@pytest.mark.parametrize(("change", "options"), rows_of_the_guides_table())
def test_the_guides_score_mods(change, options, kernel_calls):
    inputs = operands(20, 20, batch=BATCH, heads=HEADS, size=16, dtype=torch.float64)
    names = {"torch": torch, "L": 20, "S": 20, "E": 16, "slopes": torch.rand(HEADS).double()}
    names |= {"table": torch.randn(HEADS, 20, 20), "per_key": torch.randn(BATCH, 20)}
    score_mod = eval(f"lambda score, b, h, q_idx, kv_idx: {change}", names)
    output, extra = flex.flex_attention(*inputs, score_mod, return_aux=flex.AuxRequest(lse=True))
    found = fasterattn.attention(*inputs, return_lse=True, **eval(f"dict({options})", names))
    torch.testing.assert_close(found, (output, extra.lse))
    assert kernel_calls


@pytest.fixture(scope="module")
def block_mask():
    return flex.create_block_mask(causal, None, None, 4, 4, device="cpu")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mask_mod": None}, TypeError, "mask_mod must be a function .* got NoneType"),
        ({"mask_mod": lambda q, k: q > k}, TypeError, r"mask_mod must be .* one of \(q, k\)"),
        ({"mask_mod": lambda score, b, h, q, k: score}, TypeError, r"one of \(score, b, h"),
        ({"mask_mod": lambda b, h, q, k: q - k}, TypeError, "mask_mod must return .*torch.int64"),
        ({"mask_mod": lambda b, h, q, k: None}, TypeError, "mask_mod must return .* got None"),
        ({"mask_mod": lambda b, h, q, k: k < PREFIX}, TypeError, r"one bool.* shape \[2\]"),
        ({"batch": -1}, ValueError, "batch must be at least 0"),
        ({"heads": 2.0}, TypeError, "heads must be an int"),
        ({"queries": None}, TypeError, "queries must be an int"),
        ({"keys": 2**26 + 1}, ValueError, r"each length of \[batch, heads, queries, keys\]"),
        ({"queries": 2**17 + 1, "keys": 2**17}, ValueError, "tiles of .* at most 4,194,304"),
        ({"batch": 2**70, "queries": 0}, ValueError, "tiles of"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"mask_mod": causal, "batch": None, "heads": None, "queries": 5, "keys": 5}
    with pytest.raises(error, match=message):
        SparseMask.from_mask_mod(**arguments | change)


def test_the_meta_device_has_no_values_to_list():
    with torch.device("meta"):
        with pytest.raises(ValueError, match="needs the mask's values"):
            SparseMask.from_mask_mod(causal, None, None, 4, 4)
        with pytest.raises(ValueError, match="needs the mask's values"):
            SparseMask.from_dense(torch.ones(4, 4, dtype=torch.bool))


def test_a_block_mask_is_not_a_mask_mod(block_mask):
    with pytest.raises(TypeError, match="got BlockMask; pass the function that made it"):
        SparseMask.from_mask_mod(block_mask, None, None, 4, 4)


X = torch.zeros(1, 4, 8)


def multihead(**options):
    return fasterattn.nn.MultiheadAttention(8, 2, batch_first=True)(X, X, X, **options)


ENTRY_POINTS = {
    "attention": lambda mask: fasterattn.attention(X, X, X, mask=mask),
    "bias": lambda mask: fasterattn.attention(X, X, X, bias=mask),
    "weights": lambda mask: fasterattn.attention_weights(X, X, mask=mask),
    "top_k_indices": lambda mask: fasterattn.top_k_indices(X, X, 2, mask=mask),
    "sdpa": lambda mask: fasterattn.scaled_dot_product_attention(X, X, X, mask),
    "masked_self_attention": lambda mask: fasterattn.masked_self_attention(X, X, X, mask),
    "sparse_attention": lambda mask: fasterattn.sparse_attention(X, X, X, mask=mask),
    "from_dense": SparseMask.from_dense,
    "EncoderLayer": lambda mask: fasterattn.layers.EncoderLayer(8, 2, 8)(X, mask),
    "src_mask": lambda mask: fasterattn.layers.DecoderLayer(8, 2, 8)(X, X, src_mask=mask),
    "tgt_mask": lambda mask: fasterattn.layers.DecoderLayer(8, 2, 8)(X, X, tgt_mask=mask),
    "attn_mask": lambda mask: multihead(attn_mask=mask),
    "with is_causal": lambda mask: multihead(attn_mask=mask, is_causal=True, need_weights=False),
    "key_padding_mask": lambda mask: multihead(key_padding_mask=mask),
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_flex_attentions_masks_get_a_pointer(name, block_mask):
    for mask, kind in ((block_mask, "BlockMask"), (causal, "function")):
        with pytest.raises(TypeError, match=f"got {kind}; .*SparseMask.from_mask_mod"):
            ENTRY_POINTS[name](mask)


def test_a_hugging_face_model_points_there_too(block_mask):
    model = fasterattn.convert(tiny_models.build("llama", "eager"))
    with pytest.raises(TypeError, match="attention_mask .*SparseMask.from_mask_mod"):
        model(torch.tensor([[3, 4, 5, 6]]), attention_mask=block_mask)


def test_a_compiled_function_builds_it_outside_the_graph():
    def attend(x):
        mask = SparseMask.from_mask_mod(lambda b, h, row, key: row >= key, None, None, 9, 9)
        return fasterattn.attention(x, x, x, mask=mask)

    x = torch.randn(1, 2, 9, 8)
    with pytest.raises(Exception, match="SparseMask.from_mask_mod` should not be traced"):
        torch.compile(attend, fullgraph=True, backend="eager")(x)
    found = torch.compile(attend, backend="eager")(x)
    assert torch.equal(found, fasterattn.attention(x, x, x, causal=True))


def test_a_score_mod_as_the_bias_is_named():
    with pytest.raises(TypeError, match="bias must be a tensor.*there is no score_mod"):
        fasterattn.attention(*torch.randn(3, 5, 8), bias=lambda score, *_: score)
