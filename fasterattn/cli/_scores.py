"""How far one attention's predictions are from another's. Arithmetic is in float32 or wider."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy

from fasterattn._bench.divergence import kl_by_row
from fasterattn.cli._task import IGNORED

_PIECE_ELEMENTS = 2**22  # logits can take gigabytes, so they are widened 16 MB at a time


def prediction(output: Any) -> tuple[Tensor, bool]:
    """The logits, with their classes last, and True; or the last hidden state and False."""
    if "logits" in output:
        logits = output["logits"]
        is_segmentation = logits.dim() == 4 and "Segment" in type(output).__name__
        return logits.movedim(1, -1) if is_segmentation else logits, True
    if "start_logits" in output:
        return torch.stack([output["start_logits"], output["end_logits"]], 1), True
    return output[0], False


def largest(values: Tensor) -> float:
    return float(torch.stack([piece.abs().max() for piece in _pieces(values)]).max())


def error(found: Tensor, own: Tensor) -> float:
    pairs = zip(_pieces(found), _pieces(own), strict=True)
    return float(torch.stack([(a - b).abs_().max() for a, b in pairs]).max())


def agreement(logits: Tensor, own: Tensor, targets: Tensor | None) -> float:
    if logits.max().isnan() or own.max().isnan():
        return math.nan  # argmax would take a NaN for the first choice
    same = logits.argmax(-1) == own.argmax(-1)
    return float((same if targets is None else same[targets != IGNORED]).float().mean())


def perplexity(logits: Tensor, targets: Tensor | None) -> float | None:
    if targets is None:
        return None
    pairs = zip(_pieces(logits), targets.flatten().split(_rows_per_piece(logits)), strict=True)
    sums = [cross_entropy(*pair, ignore_index=IGNORED, reduction="sum") for pair in pairs]
    return float((torch.stack(sums).sum() / (targets != IGNORED).sum()).exp())


def kl_divergence(logits: Tensor, own: Tensor, targets: Tensor | None) -> float | None:
    if logits.shape[-1] == 1:  # a score, and no distribution
        return None
    rows = torch.cat([kl_by_row(*pair) for pair in zip(_pieces(logits), _pieces(own), strict=True)])
    return float((rows if targets is None else rows[targets.flatten() != IGNORED]).mean())


def least_cosine(found: Tensor, own: Tensor) -> float:
    pairs = zip(_pieces(found), _pieces(own), strict=True)
    return float(torch.stack([cosine_similarity(*pair).min() for pair in pairs]).min())


def gradient_error(found: list[Tensor], own: list[Tensor]) -> float:
    """The length of the difference, over all weights, as a share of the length of `own`."""
    apart = [(a.float() - b.float()).norm() for a, b in zip(found, own, strict=True)]
    return float(torch.stack(apart).norm() / torch.stack([b.float().norm() for b in own]).norm())


def _pieces(values: Tensor) -> Iterator[Tensor]:
    rows = values.reshape(-1, values.shape[-1])
    return (piece.float() for piece in rows.split(_rows_per_piece(values)))


def _rows_per_piece(values: Tensor) -> int:
    return max(_PIECE_ELEMENTS // values.shape[-1], 1)
