"""How far one attention's predictions are from another's. Arithmetic is in float32 or wider."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, cross_entropy, kl_div

from fasterattn._bench.models.heads import Head
from fasterattn._bench.models.task import IGNORED

_PIECE_ELEMENTS = 2**19  # logits can take gigabytes, so they are widened a few MB at a time


def prediction(output: Any, real: Tensor | None = None) -> Tensor:
    """The logits, with their classes last; or else the first output.

    With `real`, results for each token are those of the real ones, in one row.
    """
    if "start_logits" in output:
        logits = torch.stack([output["start_logits"], output["end_logits"]], 1)
        return logits if real is None else logits.where(real[:, None], logits.mT[real].min())
    found = output["logits"] if "logits" in output else output[0]
    if found.dim() == 4 and "Segment" in type(output).__name__:
        found = found.movedim(1, -1)
    return at_real_tokens(found, real) if found.dim() == 3 else found


def quality(head: Head, found: Tensor, own: Tensor, targets: Tensor | None) -> dict[str, Any]:
    """The fields of a `Result` that suit the head."""
    figures: dict[str, Any] = {"error": error(found, own)}
    if head == "hidden state":
        figures["least_cosine"] = least_cosine(found, own)
    elif head == "choice":
        figures["agreement"] = agreement(found, own, targets)
        figures["perplexity"] = perplexity(found, targets)
        figures["kl_divergence"] = 0.0 if found is own else kl_divergence(found, own, targets)
    return figures


def choices(logits: Tensor, targets: Tensor | None) -> int:
    return logits.shape[:-1].numel() if targets is None else int((targets != IGNORED).sum())


def at_real_tokens(by_token: Any, real: Tensor | None) -> Any:
    return by_token if by_token is None or real is None else by_token[real][None]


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


def kl_divergence(logits: Tensor, own: Tensor, targets: Tensor | None) -> float:
    rows = torch.cat(
        [_kl_by_row(*pair) for pair in zip(_pieces(logits), _pieces(own), strict=True)]
    )
    return float((rows if targets is None else rows[targets.flatten() != IGNORED]).mean())


def _kl_by_row(logits: Tensor, exact: Tensor) -> Tensor:
    """KL(exact || logits) over the last axis, in nats. float32 would not resolve 1e-7."""
    found, expected = (x.double().log_softmax(-1) for x in (logits, exact))
    terms = kl_div(found, expected, reduction="none", log_target=True)
    return terms.masked_fill_(expected.isneginf(), 0).sum(-1)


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
