import io
import json

import pytest
import torch
from matplotlib import pyplot
from matplotlib.figure import Figure

import fasterattn
from fasterattn import plot

pytestmark = pytest.mark.filterwarnings("error")

TOKENS = ["$", "$x^$", "a_b", "\n", r"$\nonsense$"]


@pytest.fixture(autouse=True)
def off_screen():
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


def drawn(figure):
    """The axes that hold data, once the figure has really been rendered."""
    assert isinstance(figure, Figure)
    figure.savefig(io.BytesIO(), dpi=30)
    return [axes for axes in figure.axes if axes.images or axes.lines]


def weights(*leading, queries=5, keys=5, **options):
    query = torch.randn(*leading, queries, 8, requires_grad=True)
    return fasterattn.attention_weights(query, torch.randn(*leading, keys, 8), **options)


def texts(labels):
    return [label.get_text() for label in labels]


def test_one_head_with_tokens_as_plain_text():
    shown = weights().bfloat16()
    (axes,) = drawn(plot.attention_map(shown, TOKENS))
    assert axes.images[0].get_array().tolist() == shown.tolist()
    expected = ["$", "$x^$", "a_b", r"\n", r"$\nonsense$"]
    assert texts(axes.get_xticklabels()) == texts(axes.get_yticklabels()) == expected


def test_a_grid_of_heads():
    grid = drawn(plot.attention_map(weights(1, 6, keys=3), TOKENS, key_tokens=list("abc")))
    assert [axes.get_title() for axes in grid] == [f"head {head}" for head in range(6)]
    assert [bool(axes.get_xticklabels()) for axes in grid] == [False] * 2 + [True] * 4
    assert texts(grid[-1].get_xticklabels()) == ["a", "b", "c"]


def test_dense_beside_top_k_on_one_scale():
    sparse = weights(top_k=2)
    left, right = drawn(plot.attention_map({"dense": weights(), "$k$=2": sparse}, TOKENS))
    assert (left.get_title(), right.get_title()) == ("dense", "$k$=2")
    image = right.images[0]
    assert left.images[0].norm is image.norm
    grey = (image.to_rgba(image.get_array()) == image.cmap.get_under()).all(-1)
    assert grey.tolist() == (sparse == 0).tolist()


def test_a_long_sequence_gets_fewer_labels_in_the_right_places():
    (axes,) = drawn(plot.attention_map(weights(queries=500, keys=500), list(map(str, range(500)))))
    assert 30 < len(axes.get_yticks()) <= 64
    assert texts(axes.get_yticklabels()) == [str(tick) for tick in axes.get_yticks()]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((torch.ones(4, 5), TOKENS), "tokens has 5 labels, but the weights have 4 queries"),
        ((torch.ones(2, 3, 5, 5),), "pick one sample"),
        ((torch.ones(0, 5),), "nothing to draw"),
        ((-torch.ones(5, 5),), "negative entries"),
        (([torch.ones(5, 5), torch.ones(4, 4)],), "one shape"),
        ((None,), "weights must be a tensor"),
        ((torch.ones(5, 5), "hello"), "one string"),
    ],
)
def test_attention_map_errors(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plot.attention_map(*arguments)


def test_positional_encoding():
    encoding = fasterattn.layers.positional_encoding(50, 16)
    (axes,) = drawn(plot.positional_encoding(encoding[None]))
    assert axes.images[0].get_array().tolist() == encoding.tolist()
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("feature", "position")


def record(keys, family="dense", contender="fasterattn", heads=8, queries=None, **fields):
    return {
        "family": family, "contender": contender, "shape": [1, heads, queries or keys, 64],
        "keys": keys, "dtype": "float32", "seconds": keys / 1000, "peak_bytes": None,
    } | fields  # fmt: skip


def test_scaling_joins_only_what_differs_in_length(tmp_path):
    records = [
        record(2048, peak_bytes=2**21),
        record(512, peak_bytes=0),
        record(1024, heads=12),
        record(4096, dtype="bfloat16"),
        record(256, queries=1),
        record(8192, queries=1),
        record(512, contender="sdpa"),
        record(64, family="top-k"),
    ]
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"format_version": 1, "results": records}), encoding="utf-16")
    time, memory, other_family = drawn(plot.scaling(path))
    lengths = [list(line.get_xdata()) for line in time.lines]
    assert lengths == [[512, 2048], [1024], [4096], [256, 8192], [512]]
    assert list(time.lines[0].get_ydata()) == [512, 2048] and time.get_ylabel() == "time (ms)"
    assert [line.get_xydata().tolist() for line in memory.lines] == [[[512, 0], [2048, 2]]]
    assert other_family.get_title() == "top-k"


def test_scaling_joins_batches_that_shrink_to_keep_their_tokens():
    records = [
        record(n, shape=[4096 // n, 8, n, 64], fixed_tokens=4096, device=device)
        for device in ("cuda:0", "cuda:1")
        for n in (1024, 2048)
    ]
    [time] = drawn(plot.scaling({"format_version": 1, "results": records}))
    assert [list(line.get_xdata()) for line in time.lines] == [[1024, 2048]] * 2
    assert "[4096/S, 8, S, 64]" in time.lines[0].get_label()


def test_scaling_opens_the_first_gpu_scripts_files():
    records = [
        {"family": "causal", "shape": [4096 // n, 8, n, 64], "keys": n, "pass": name}
        | {"contender": contender, "seconds": seconds, "peak_bytes": None}
        for n in (1024, 2048)
        for name in ("forward", "backward")
        for contender, seconds in (("fasterattn", n / 1e6), ("sdpa-cudnn", None))
    ]
    panels = drawn(plot.scaling({"format_version": 1, "rehearsal": False, "results": records}))
    assert [axes.get_title() for axes in panels] == ["causal forward", "causal backward"]
    assert [list(line.get_xdata()) for line in panels[1].lines] == [[1024, 2048]]


@pytest.mark.parametrize(
    "results, message",
    [
        ({"format_version": 2, "results": [record(8)]}, "format_version 2, expected 1"),
        ({"format_version": 1, "results": []}, "no measurements"),
        ({"format_version": 1, "results": [{"keys": 8}]}, "result 0 of results lacks family"),
        ({"benchmarks": []}, "no list of results"),
        (__file__, "is not JSON"),
    ],
    ids=["version", "empty", "field", "other-json", "not-json"],
)
def test_scaling_errors(results, message):
    with pytest.raises(ValueError, match=message):
        plot.scaling(results)
