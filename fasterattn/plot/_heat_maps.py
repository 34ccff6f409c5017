"""Matrices drawn as images: attention weights and positional encodings."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import torch
from matplotlib import pyplot
from matplotlib.axis import Axis
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

_GRID_COLUMNS = 4
_MOST_LABELS = 64  # on one axis; longer sequences get every n-th token
_INCHES_PER_LABEL = 0.15  # fits one line of _LABEL_POINTS
_LABEL_POINTS = 8
_LONGEST_LABEL = 24
_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def attention_map(
    weights: Any, tokens: Sequence[str] | None = None, *, key_tokens: Sequence[str] | None = None
) -> Figure:
    """Draws weights with a row for each query and a column for each key. Exact zeros are grey.

    Args:
        weights: `[L, S]` for one head, or `[H, L, S]` or `[1, H, L, S]` for a grid. A dict or a
            list of these is drawn side by side, as in `{"dense": ..., "top-4": ...}`.
        tokens: The `L` labels of the queries, drawn as plain text.
        key_tokens: The `S` labels of the keys; `tokens` by default, if `L == S`.
    """
    panels, columns = _panels(weights)
    queries, keys = panels[0][1].shape
    query_labels = _labels("tokens", tokens, queries, "queries")
    key_labels = _labels("key_tokens", key_tokens, keys, "keys")
    if key_labels is None and queries == keys:
        key_labels = query_labels

    rows = math.ceil(len(panels) / columns)
    size = columns * _inches(key_labels) + 2, rows * (_inches(query_labels) + 0.3) + 1
    figure, grid = pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")
    largest = max(float(matrix.nan_to_num(0, 0, 0).max()) for _, matrix in panels)
    # A square-root scale, or one dominant key would leave all the others black.
    norm = PowerNorm(0.5, 0, largest or 1)
    colours = matplotlib.colormaps["viridis"].with_extremes(under="0.88", bad="red")
    for index, (title, matrix) in enumerate(panels):
        axes = grid.flat[index]
        shown = matrix.masked_fill(matrix == 0, -1).numpy()
        image = axes.imshow(shown, cmap=colours, norm=norm, aspect="auto")
        axes.set_title(title, fontsize=10, **_PLAIN_TEXT)
        _label(axes.xaxis, key_labels, "key", index + columns >= len(panels), rotation=90)
        _label(axes.yaxis, query_labels, "query", index % columns == 0, rotation=0)
    for axes in grid.flat[len(panels) :]:
        axes.remove()
    figure.colorbar(image, ax=figure.axes, label="weight (grey: exactly 0)", aspect=20 * rows)
    return figure


def positional_encoding(encoding: Any) -> Figure:
    """Draws `encoding`, `[positions, d_model]` or `[1, positions, d_model]`."""
    matrix = _tensor("encoding", encoding)
    matrix = matrix.squeeze(0) if matrix.dim() == 3 else matrix
    if matrix.dim() != 2:
        raise ValueError(f"encoding has shape {list(matrix.shape)}, expected [positions, d_model]")
    figure, axes = pyplot.subplots(figsize=(8, 5), layout="constrained")
    limit = float(matrix.nan_to_num(0, 0, 0).abs().max()) or 1
    image = axes.imshow(matrix.numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    axes.set_title("Positional encoding")
    _label(axes.xaxis, None, "feature", True, rotation=0)
    _label(axes.yaxis, None, "position", True, rotation=0)
    figure.colorbar(image, label="value")
    return figure


def _panels(weights: Any) -> tuple[list[tuple[str, Tensor]], int]:
    """Each picture's title and `[L, S]` matrix in reading order, and how many go in a row."""
    if isinstance(weights, Mapping):
        named = [(str(name), _heads(each)) for name, each in weights.items()]
    elif isinstance(weights, list | tuple) and all(getattr(w, "ndim", 0) > 1 for w in weights):
        named = [(f"weights[{index}]", _heads(each)) for index, each in enumerate(weights)]
    else:
        named = [("", _heads(weights))]
    shapes = [list(heads.shape) for _, heads in named]
    if not named or any(shape != shapes[0] for shape in shapes):
        raise ValueError(f"weights must hold one or more tensors of one shape, got {shapes}")
    count = shapes[0][0]
    panels = [
        (", ".join(filter(None, [name, f"head {head}" if count > 1 else ""])), heads[head])
        for head in range(count)
        for name, heads in named
    ]
    return panels, min(len(panels), max(1, _GRID_COLUMNS // len(named)) * len(named))


def _heads(weights: Any) -> Tensor:
    """`[H, L, S]`."""
    given = _tensor("weights", weights)
    if given.dim() < 2 or any(size != 1 for size in given.shape[:-3]):
        raise ValueError(
            f"weights has shape {list(given.shape)}, expected [L, S], [heads, L, S] or "
            "[1, heads, L, S]: pick one sample of a batch"
        )
    if (given < 0).any():
        raise ValueError("weights has negative entries; expected the weights after the softmax")
    return given.reshape(-1, *given.shape[-2:])


def _tensor(name: str, values: Any) -> Tensor:
    try:
        tensor = torch.as_tensor(values).detach().to("cpu", torch.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor or array, got {type(values).__name__}") from error
    if tensor.numel() == 0:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, so there is nothing to draw")
    return tensor


def _labels(name: str, tokens: Sequence[str] | None, count: int, what: str) -> list[str] | None:
    if tokens is None:
        return None
    if isinstance(tokens, str):
        raise TypeError(f"{name} must be a list with one label for each token, got one string")
    if len(tokens) != count:
        raise ValueError(f"{name} has {len(tokens)} labels, but the weights have {count} {what}")
    escaped = ["".join(c if c.isprintable() else repr(c)[1:-1] for c in str(t)) for t in tokens]
    return [t if len(t) <= _LONGEST_LABEL else t[: _LONGEST_LABEL - 1] + "…" for t in escaped]


def _inches(labels: list[str] | None) -> float:
    return max(3, _INCHES_PER_LABEL * min(len(labels or ()), _MOST_LABELS))


def _label(axis: Axis, labels: list[str] | None, title: str, outer: bool, rotation: int) -> None:
    if not outer:
        axis.set_ticks([])
        return
    axis.set_label_text(title)
    if labels is None:
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        return
    step = math.ceil(len(labels) / _MOST_LABELS)
    axis.set_ticks(
        range(0, len(labels), step), labels[::step],
        rotation=rotation, fontsize=_LABEL_POINTS, **_PLAIN_TEXT,
    )  # fmt: skip
