"""Random combinations of shapes, strides, dtypes and options, against the reference.

FUZZ_CASES and FUZZ_SEED set the size and the seed of a run; `make fuzz` makes a long one.
"""

import math
import os
import random

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from support.inputs import DTYPES, offsets, operands, some_indices, with_gaps

from fasterattn import SparseMask
from fasterattn._core.quantised import stored_as, widens_to
from fasterattn.backends import reference
from fasterattn.testing import _rule, _verify

CASES = int(os.environ.get("FUZZ_CASES", "60"))
EMULATED_SHARE = 5  # with no GPU, Triton runs one case for this many on the CPU
# The tolerance rule compares largest errors. Over a result of a few elements those are a matter of
# luck, so one that fails is judged on several draws of its values taken together. A larger result
# must pass on each draw, as another's allowance could excuse a real failure.
FEW_ELEMENTS, MOST_DRAWS = 128, 16

LAYOUTS = {
    "contiguous": lambda x: x,
    "heads-inside": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "last-two-swapped": lambda x: x.mT.contiguous().mT,
    "heads-fastest": lambda x: x.movedim(1, 3).contiguous().movedim(3, 1),
    "row-gaps": lambda x: with_gaps(x, 2) if x.is_floating_point() else x,
    "gaps": lambda x: (
        with_gaps(x) if x.is_floating_point() else x.repeat_interleave(2, 3)[..., ::2]
    ),
    "expanded": lambda x: x[:1, :1].expand_as(x),
}
layouts = st.sampled_from(list(LAYOUTS))


def maybe(strategy):
    return st.one_of(st.none(), strategy)


def lengths(most):
    edges = [n for n in (1, 2, 4, 8, 9, 63, 64, 65, 128, 129) if n <= most]
    return st.one_of(st.sampled_from(edges), st.integers(0, most), st.integers(most // 3, most))


@st.composite
def structures(draw, target):
    """Everything about a problem but its random values."""
    most = 70 if target.emulated else 200
    sizes = st.one_of(st.integers(1, 40), st.sampled_from([16, 64, 72, 128]))
    plan = {
        "batch": draw(st.integers(1, 2 if target.emulated else 3)),
        "key_heads": draw(st.integers(1, 1 if target.emulated else 2)),
        "group": draw(st.integers(1, 2 if target.emulated else 3)),
        "queries": draw(lengths(most)),
        "keys": draw(st.one_of(lengths(most), lengths(2 * most if target.emulated else 700))),
        "size": draw(sizes),
        "value_size": draw(sizes),
        "dtype": draw(st.sampled_from(DTYPES if target.backend == "cpu" else DTYPES[:3])),
        "layouts": draw(st.tuples(layouts, layouts, layouts)),
        "top_k": draw(maybe(st.one_of(st.integers(1, 12), st.integers(1, 300)))),
        "causal": draw(st.booleans()),
        "through_lse": draw(st.booleans()),
        "window": draw(maybe(st.tuples(maybe(st.integers(0, 150)), maybe(st.integers(0, 150))))),
        "scale": draw(maybe(st.sampled_from([0.125, -0.25, 0.0, 0.5]))),
        "softcap": draw(maybe(st.sampled_from([2.0, 30.0]))),
        "alibi": draw(st.booleans()),
        "sinks": draw(st.booleans()),
        "dropout_p": draw(st.sampled_from([0.0, 0.0, 0.1, 0.7])),
        "seed": draw(st.integers(0, 2**31)),
        "stored": draw(maybe(maybe(st.tuples(*[st.sampled_from([*DTYPES[:3], torch.uint8])] * 2)))),
    }
    if draw(st.integers(0, 4)) == 4:
        pairs = st.tuples(lengths(most // 2), lengths(most // 2))
        return plan | {"sequences": draw(st.lists(pairs, max_size=4))}
    axes = st.tuples(*[st.sampled_from([True, True, False])] * 4)
    patterns = st.sampled_from(["random", "blocks", "prefix"])
    listings = st.fixed_dictionaries(
        {
            "shared_by_batch": st.booleans(),
            "heads": st.sampled_from([1, plan["key_heads"], plan["key_heads"] * plan["group"]]),
            "entries": st.one_of(st.integers(0, 9), st.integers(0, 80)),
            "block_size": st.sampled_from([1, 1, 1, 3, 16, 64]),
            "dtype": st.sampled_from([torch.int32, torch.int64]),
            "layout": layouts,
        }
    )
    return plan | {
        "query_offset": draw(
            st.one_of(st.just(plan["keys"] - plan["queries"]), st.integers(-70, 200))
        ),
        "mask": draw(maybe(st.tuples(axes, patterns, layouts, st.booleans()))),
        "bias": draw(maybe(st.tuples(axes, maybe(patterns), layouts, st.sampled_from(DTYPES)))),
        "indices": draw(maybe(maybe(listings))),
    }


def visible(shape, pattern):
    if pattern == "random":
        return torch.rand(shape) < random.choice([0.02, 0.5, 0.98])
    if pattern == "prefix":
        return (torch.arange(shape[3]) < torch.rand(*shape[:2], 1, 1) * shape[3]).expand(shape)
    tiles = torch.rand(*shape[:2], shape[2] // 64 + 1, shape[3] // 64 + 1) < 0.5
    return tiles[:, :, torch.arange(shape[2]) // 64][..., torch.arange(shape[3]) // 64]


def fill_in(plan):
    """The arguments of `_verify.compare`. Top-k gets exact scores, so that every row is judged."""
    exact = plan["top_k"] is not None
    draw = (lambda *shape: torch.randint(-3, 4, shape).double()) if exact else torch.randn
    batch, queries, keys = plan["batch"], plan["queries"], plan["keys"]
    heads = plan["key_heads"] * plan["group"]
    given = {
        name: plan[name]
        for name in ("top_k", "causal", "window", "scale", "softcap", "dropout_p", "through_lse")
    }
    if "sequences" in plan:
        starts = tuple(offsets(*(pair[side] for pair in plan["sequences"])) for side in (0, 1))
        batch, queries, keys, given["cu_seqlens"] = (
            1,
            int(starts[0][-1]),
            int(starts[1][-1]),
            starts,
        )
    else:
        given["query_offset"] = plan["query_offset"]
    operands = {
        "query": draw(batch, heads, queries, plan["size"]),
        "key": draw(batch, plan["key_heads"], keys, plan["size"]),
        "value": torch.randn(batch, plan["key_heads"], keys, plan["value_size"]),
    }
    for (name, operand), layout in zip(operands.items(), plan["layouts"], strict=True):
        given[name] = LAYOUTS[layout](operand.to(plan["dtype"]))

    for name, dtype in zip(("key", "value"), plan["stored"] or (), strict=False):
        if widens_to(dtype, plan["dtype"]):
            # A largest element of 127 / 8 gives rows whose codes stand for their numbers exactly.
            given[name] = given[name].clone()
            given[name][..., 0] = 127 / 8 if exact else given[name][..., 0]
            given[name] = LAYOUTS[plan["layouts"][1]](stored_as(given[name], dtype))
            given["gradients"] = False

    def shape_of(axes):
        return [
            n if full else 1 for n, full in zip((batch, heads, queries, keys), axes, strict=True)
        ]

    if plan.get("mask"):
        axes, pattern, layout, sparse = plan["mask"]
        mask = LAYOUTS[layout](visible(shape_of(axes), pattern))
        given["mask"] = (
            SparseMask.from_dense(mask.expand(-1, -1, queries, keys)) if sparse else mask
        )
    if plan.get("bias"):
        axes, pattern, layout, dtype = plan["bias"]
        bias = draw(*shape_of(axes)) * random.choice([0, 1, 1])
        if pattern:
            bias = bias.masked_fill(~visible(bias.shape, pattern), -math.inf)
        given["bias"] = LAYOUTS[layout](bias.to(dtype))
    if listing := plan.get("indices"):
        shape = 1 if listing["shared_by_batch"] else batch, listing["heads"], queries
        blocks = math.ceil(keys / listing["block_size"])
        indices = some_indices(*shape, listing["entries"], blocks=blocks, dtype=listing["dtype"])
        given["indices"] = LAYOUTS[listing["layout"]](indices)
        given["index_block_size"] = listing["block_size"]
    if plan["alibi"]:
        given["alibi_slopes"] = 2.0 ** -torch.randint(3, 9, (heads,))
    if plan["sinks"]:
        given["sinks"] = torch.randn(heads, dtype=plan["dtype"])
    given["output_grad"] = torch.randn(batch, heads, queries, plan["value_size"]).to(plan["dtype"])
    if exact:
        # The cap keeps distinct scores apart only before it saturates, and nothing may be added.
        capped = plan["softcap"] and not plan["alibi"] and not plan.get("bias")
        given |= {"softcap": 30.0 if capped else None, "exact_scores": True}
        given["scale"] = 0.0625 if plan["scale"] is None or capped else plan["scale"]
    return given


def may_be_luck(found, arguments):
    """Whether only a few roundings decide the error. That of one score scales whole rows."""
    of_the_check = "through_lse", "exact_scores", "gradients", "output_grad"
    given = {name: x for name, x in arguments.items() if name not in of_the_check}
    visible_scores = int((reference.scores(_verify._describe(given)) != -math.inf).sum())
    return math.isfinite(found.error) and min(found.large_elements, visible_scores) <= FEW_ELEMENTS


def failures(draw_arguments, compare):
    """The deviations that break the tolerance rule."""
    errors, allowed = {}, {}
    for _ in range(MOST_DRAWS):
        arguments = draw_arguments()
        for found in compare(arguments):
            if not found.passes and not may_be_luck(found, arguments):
                return [found]
            errors[found.name] = max(found.error, errors.get(found.name, 0))
            allowed[found.name] = max(found.allowed, allowed.get(found.name, 0))
        pooled = [_rule.Deviation(name, errors[name], allowed[name]) for name in errors]
        if not (failing := [found for found in pooled if not found.passes]):
            break
    return failing


@pytest.mark.parametrize(
    ("elements", "keys", "excused"), [(128, 99, True), (129, 99, False), (999, 1, True)]
)
def test_another_draw_excuses_only_a_small_result(elements, keys, excused):
    arguments = dict(zip(("query", "key", "value"), operands(9, keys), strict=True))
    exact = torch.ones(elements)
    unlucky = _rule.deviation("output", exact + 1e-3, exact, exact)
    lucky = _rule.deviation("output", exact, exact + 1e-3, exact)
    draws = iter([[unlucky], [lucky]])
    assert (failures(lambda: arguments, lambda _: next(draws)) == []) == excused


def test_any_combination(target):
    @seed(int(os.environ.get("FUZZ_SEED", "0")))
    @settings(
        max_examples=CASES // EMULATED_SHARE if target.emulated else CASES,
        deadline=None,
        database=None,
        phases=[Phase.generate] if target.emulated else list(Phase),
        suppress_health_check=list(HealthCheck),
    )
    @given(structures(target))
    def run(plan):
        random.seed(plan["seed"])
        torch.manual_seed(plan["seed"])
        assert not failures(
            lambda: {name: target.place(x) for name, x in fill_in(plan).items()},
            lambda arguments: _verify.compare(**arguments, backend=target.backend),
        )

    run()
