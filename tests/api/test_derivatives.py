"""Second and higher derivatives and forward mode, against autograd on the reference."""

import copy

import pytest
import torch
from support.inputs import offsets, operands, some_indices
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fasterattn
from fasterattn import attention
from fasterattn._functional.normalise import describe
from fasterattn._operators import blocks

ROWS, KEYS = 13, 17


@pytest.fixture
def small_blocks(monkeypatch):
    """Several blocks along the batch, the heads and the rows."""
    monkeypatch.setattr(blocks, "_SCORES_ON_CPU", 1)
    monkeypatch.setattr(blocks, "_SCORES_ON_GPU", 1)
    monkeypatch.setattr(blocks, "_FEWEST_ROWS", 7)


def like(tensors, seed):
    generator = torch.Generator().manual_seed(seed)
    return tuple(torch.randn(x.shape, generator=generator).to(x) for x in tensors)


def loss_of(function):
    def loss(*inputs):
        results = [x.masked_fill(x == -torch.inf, 0) for x in function(*inputs)]
        return sum((x.sin() * w).sum() for x, w in zip(results, like(results, 1), strict=True))

    return loss


def leaves(tensors):
    return [x.detach().requires_grad_() for x in tensors]


def penalty(function, inputs):
    inputs = leaves(inputs)
    slopes = torch.autograd.grad(loss_of(function)(*inputs), inputs, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in slopes), inputs)


def tangents(function, inputs):
    return jvp(function, tuple(inputs), like(inputs, 2))[1]


def forward_over_reverse(function, inputs):
    return tangents(grad(loss_of(function), tuple(range(len(inputs)))), inputs)


def reverse_over_forward(function, inputs):
    inputs = leaves(inputs)
    return torch.autograd.grad(loss_of(lambda *x: tangents(function, x))(*inputs), inputs)


def forward_over_forward(function, inputs):
    return tangents(lambda *x: tangents(function, x), inputs)


def third_in_reverse(function, inputs):
    return penalty(grad(loss_of(function), tuple(range(len(inputs)))), inputs)


def third_in_turns(function, inputs):
    return tangents(lambda *x: forward_over_reverse(function, x), inputs)


def duals(function, inputs):
    with forward_ad.dual_level(), torch.no_grad():
        results = function(*map(forward_ad.make_dual, inputs, like(inputs, 2)))
        return [forward_ad.unpack_dual(x).tangent for x in results]


SECOND = [penalty, tangents, forward_over_reverse, reverse_over_forward]
EVERY = [*SECOND, forward_over_forward, third_in_reverse, third_in_turns, duals]


def with_empty_row(mask):
    mask[..., 3, :] = False
    return mask


OPTIONS = {
    "plain": dict,
    "causal": lambda: {"causal": True, "query_offset": -8},
    "window": lambda: {"window": (3, 1), "query_offset": 9, "alibi_slopes": torch.rand(4)},
    "slopes": lambda: {"query_offset": 2, "alibi_slopes": torch.rand(2, 4)},
    "mask": lambda: {"mask": with_empty_row(torch.rand(2, 1, ROWS, KEYS) < 0.7), "scale": -0.4},
    "sparse": lambda: {"mask": fasterattn.SparseMask.from_dense(torch.rand(4, ROWS, KEYS) < 0.5)},
    "softcap": lambda: {"bias": torch.randn(4, ROWS, KEYS), "softcap": 1.5},
    "bias": lambda: {"bias": torch.randn(2, 1, ROWS, KEYS), "dropout_p": 0.2},
    "hiding-bias": lambda: {"bias": with_empty_row(torch.rand(ROWS, KEYS) < 0.7).float().log()},
    "row-bias": lambda: {"bias": torch.randn(2, 1, ROWS, 1), "sinks": torch.randn(4)},
    "sinks": lambda: {"sinks": torch.randn(4), "causal": True, "query_offset": -8},
    "top-k": lambda: {"top_k": 3, "bias": torch.randn(KEYS), "window": (6, 2), "query_offset": 2},
    "dropout": lambda: {"dropout_p": 0.3, "window": (4, 4), "query_offset": 3},
    "indices": lambda: {"indices": some_indices(2, 2, ROWS, 4, blocks=9), "index_block_size": 2},
    "everything": lambda: {
        "bias": torch.randn(2, 4, ROWS, KEYS), "sinks": torch.randn(4), "softcap": 2.0, "top_k": 5,
        "mask": torch.rand(ROWS, KEYS) < 0.9, "dropout_p": 0.2, "causal": True, "query_offset": 4,
    },
}  # fmt: skip


def agree(derivative, call, inputs, options, backend="cpu", **tolerance):
    """`call(*inputs, **options)`, differentiated by its inputs and its bias and sinks."""
    learned = {name: options[name].to(inputs[0]) for name in ("bias", "sinks") if name in options}

    def on(backend):
        def function(*given):
            torch.manual_seed(3)
            chosen = options | dict(zip(learned, given[len(inputs) :], strict=True))
            results = call(*given[: len(inputs)], **chosen, backend=backend)
            return results if isinstance(results, tuple) else (results,)

        return derivative(function, [*inputs, *learned.values()])

    assert_close(on(backend), on("reference"), **tolerance)


def grouped(dtype=torch.float64):
    return operands(ROWS, KEYS, batch=2, heads=4, key_heads=2, size=4, value_size=3, dtype=dtype)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("derivative", SECOND)
def test_each_option(name, derivative, small_blocks, kernel_calls):
    agree(derivative, attention, grouped(), OPTIONS[name]())
    assert kernel_calls


@pytest.mark.parametrize("name", ["mask", "row-bias", "everything"])
@pytest.mark.parametrize("derivative", EVERY)
def test_each_order_with_the_lse(name, derivative):
    agree(derivative, attention, grouped(), OPTIONS[name]() | {"return_lse": True})


@pytest.mark.parametrize("derivative", EVERY)
@pytest.mark.parametrize("rows", [None, [2, 0]])
def test_the_weights(derivative, rows):
    options = OPTIONS["everything"]() | {"rows": rows}
    del options["dropout_p"]
    agree(derivative, fasterattn.attention_weights, grouped()[:2], options)


@pytest.mark.parametrize("derivative", SECOND)
@pytest.mark.parametrize("more", [{}, {"top_k": 2, "dropout_p": 0.2, "causal": True}], ids=str)
def test_packed_sequences(derivative, more, small_blocks):
    """One has no queries, one no keys, and tokens are left over."""
    starts = {"cu_seqlens_q": offsets(8, 0, 1, 2), "cu_seqlens_k": offsets(9, 2, 0, 4)}
    options = {"sinks": torch.randn(4), "alibi_slopes": torch.rand(4, 4), **starts, **more}
    inputs = [x[0].transpose(0, 1) for x in grouped()]
    agree(derivative, fasterattn.varlen_attention, inputs, options)


@pytest.mark.parametrize("derivative", SECOND)
def test_keys_that_are_chosen_on_the_way(derivative):
    def call(query, key, value, backend):
        chosen = fasterattn.top_k_indices(query, key, 3, backend=backend)
        return attention(query, key, value, indices=chosen, backend=backend)

    agree(derivative, call, grouped(), {})


@pytest.mark.parametrize("derivative", [penalty, tangents])
def test_each_target(target, derivative):
    inputs = target.place(operands(9, heads=1, size=4))
    options = {"top_k": 4, "dropout_p": 0.2, "causal": True}
    agree(derivative, attention, inputs, options, target.backend, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("derivative", [penalty, tangents])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_operands_are_recomputed_in_float32(derivative, dtype):
    tolerance = 8 * torch.finfo(dtype).eps
    with torch.autocast("cpu", dtype):
        agree(derivative, attention, grouped(dtype), {}, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("derivative", [penalty, tangents])
@pytest.mark.parametrize("empty", ["queries", "keys", "batch", "heads"])
def test_empty_problems(derivative, empty):
    inputs = operands(**{"queries": 3, "keys": 4, empty: 0}, dtype=torch.float64)
    agree(derivative, attention, inputs, {"return_lse": True})


@pytest.mark.parametrize("rows", [2, 70])
def test_the_keys_that_the_kernel_kept_stay_kept(target, rows):
    """All scores are within rounding of each other. Values of one-hot rows show the weights."""
    query, key, _ = target.place(operands(rows, 40, heads=1, size=32))
    key = key[:, :, :1] * (1 + 1e-7 * torch.randn_like(key))
    value = torch.eye(40, device=key.device)[None, None]
    output, tangent = jvp(
        lambda value: attention(query, key, value, top_k=5, backend=target.backend),
        (value,),
        (value,),
    )
    assert_close(tangent, output)


def test_against_finite_differences():
    inputs = operands(3, 4, key_heads=1, size=2, dtype=torch.float64)
    inputs = leaves([*inputs, torch.randn(3, 4).double(), torch.randn(2).double()])

    def function(query, key, value, bias, sinks):
        options = {"bias": bias, "sinks": sinks, "top_k": 3, "softcap": 2.0}
        weights = fasterattn.attention_weights(query, key, **options)
        return *attention(query, key, value, **options, return_lse=True), weights

    checks = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **checks)
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **checks
    )


BATCHED = {
    "hessian": hessian,
    "jacfwd-jacfwd": lambda f: jacfwd(jacfwd(f)),
    "jacrev-jacrev": lambda f: jacrev(jacrev(f)),
    "jacrev-jacfwd": lambda f: jacrev(jacfwd(f)),
    "vmap-hessian": lambda f: lambda x: vmap(hessian(f))(torch.stack([x, -x.flip(-1)])),
    "vectorized": lambda f: lambda x: torch.autograd.functional.hessian(f, x, vectorize=True),
    "hvp": lambda f: lambda x: torch.autograd.functional.hvp(f, x, x)[1],
    "linearize": lambda f: lambda x: torch.func.linearize(f, x)[1](x),
}


@pytest.mark.parametrize("name", BATCHED)
@pytest.mark.parametrize("top_k", [None, 2])
def test_whole_matrices_of_derivatives(name, top_k):
    def on(backend):
        def loss(x):
            options = {"bias": x[0, :, :, :1] * x[0, :, :, 1:].mT, "sinks": x[0, :, 0, 0]}
            return attention(x, x, x, **options, top_k=top_k, backend=backend).sin().sum()

        return BATCHED[name](loss)(x)

    x = torch.randn(1, 2, 3, 2, dtype=torch.float64)
    assert_close(on("cpu"), on("reference"))


def test_vmap_over_masks():
    query, key, value = grouped()

    def on(backend, mask):
        return jvp(
            lambda x: attention(x, key, value, mask=mask, backend=backend), (query,), (query,)
        )

    masks = torch.rand(2, ROWS, KEYS) < 0.5
    assert_close(vmap(on, (None, 0))("cpu", masks), vmap(on, (None, 0))("reference", masks))


def test_a_tangent_of_the_slopes_is_refused():
    with pytest.raises(ValueError, match="alibi_slopes"):
        tangents(lambda slopes: attention(*operands(4), alibi_slopes=slopes), [torch.rand(2)])


def test_under_checkpointing_and_offloading():
    def call(*inputs, **options):
        return checkpoint(attention, *inputs, **options, use_reentrant=False)

    with torch.autograd.graph.save_on_cpu():
        agree(penalty, call, grouped(), OPTIONS["everything"]())


@pytest.mark.parametrize("derivative", [tangents, forward_over_reverse])
def test_inside_a_compiled_function(derivative):
    def on(backend, x):
        def function(x):
            return attention(x, x, x, causal=True, top_k=3, backend=backend).sin().sum()

        return jvp(function if derivative is tangents else grad(function), (x,), (x.cos(),))

    torch.compiler.reset()
    x = torch.randn(1, 2, 6, 4, dtype=torch.float64)
    compiled = torch.compile(on, fullgraph=True, backend="aot_eager")
    assert_close(compiled("cpu", x), on("reference", x))


@pytest.mark.parametrize("derivative", [penalty, duals])
def test_an_exported_program(derivative):
    layer, x = fasterattn.layers.MultiHeadAttention(8, 2, top_k=3), torch.randn(2, 5, 8)
    exported = torch.export.export(layer, (x,)).module()
    layer.backend = "reference"
    assert_close(derivative(lambda x: [exported(x)], [x]), derivative(lambda x: [layer(x)], [x]))


@pytest.mark.parametrize("derivative", [*SECOND, duals])
@pytest.mark.parametrize("switch", ["convert", "activate"])
def test_a_switched_model(derivative, switch, kernel_calls):
    stock = torch.nn.TransformerDecoderLayer(8, 2, 8, 0.0).double()
    inputs, mask = [torch.randn(5, 2, 8).double() for _ in "tm"], torch.ones(5, 5).triu(1).bool()
    with sdpa_kernel(SDPBackend.MATH):
        expected = derivative(lambda *x: (stock(*x, mask),), inputs)
    model = fasterattn.convert(copy.deepcopy(stock)) if switch == "convert" else stock
    try:
        if switch == "activate":
            fasterattn.activate()
        assert_close(derivative(lambda *x: (model(*x, mask),), inputs), expected)
    finally:
        fasterattn.deactivate()
    assert kernel_calls


def test_no_graph_holds_a_matrix_of_scores():
    inputs, sizes = operands(64, heads=1, size=2), []
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x, torch.clone
    )
    with hooks, forward_ad.dual_level():
        output = attention(*map(forward_ad.make_dual, leaves(inputs), inputs))
        tangent = forward_ad.unpack_dual(output).tangent
    assert tangent.requires_grad and 0 < max(sizes) < 64 * 64


def banded(length):
    return (torch.arange(length)[:, None] + torch.tensor([0, 1, 2, length // 2])) % length


SPARSE = {
    "indices": lambda n: {"indices": banded(n), "top_k": 3},
    "blocks": lambda n: {"indices": banded(n // 5).repeat_interleave(5, 0), "index_block_size": 5},
    "tiles": lambda n: {"mask": fasterattn.SparseMask.longformer(n, 9, [n - 1]), "causal": True},
    "tiles-top-k": lambda n: {"mask": fasterattn.SparseMask.documents([n // 5] * 5), "top_k": 3},
    "by-place": lambda n: {
        "indices": banded(n), "window": (None, n // 3), "alibi_slopes": torch.tensor([0.01, 0.3]),
        "bias": torch.randn(n, requires_grad=True), "dropout_p": 0.3,
    },
}  # fmt: skip


def penalty_gradients(length, options):
    torch.manual_seed(1)
    learned = [x.requires_grad_() for x in operands(length, size=8, dtype=torch.float64)]
    output = attention(*learned, **options)
    learned += [options["bias"]] if "bias" in options else []
    (slope,) = torch.autograd.grad(output.square().sum(), learned[0], create_graph=True)
    return torch.autograd.grad(slope.square().sum(), learned)


@pytest.mark.parametrize("name", SPARSE)
def test_gathered_keys_give_the_same_second_derivative(name):
    options = SPARSE[name](600)
    assert_close(
        penalty_gradients(600, options), penalty_gradients(600, options | {"backend": "reference"})
    )


@pytest.mark.parametrize("name", ["indices", "blocks", "tiles", "by-place"])
def test_the_scores_of_a_sparse_pattern_grow_linearly(name):
    def scores(length):
        problem = describe(*operands(length), **SPARSE[name](length))
        parts = [blocks.part_of(problem, block) for block in blocks.blocks(problem, 1)]
        return sum(part.query.shape[:3].numel() * part.key.shape[2] for part in parts)

    assert scores(4000) < 5 * scores(1000)
