"""Attention within a layer whose tokens are packed, under the masks of the padded batch.

If a mask says only what is padding, causal or in a window, the packed kernel needs none. Under any
other, the operands are padded again for this one step.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasterattn._adapters import common
from fasterattn._adapters.unpadded.tokens import Tokens
from fasterattn._core.settings import Settings
from fasterattn._core.strides import unexpanded
from fasterattn._functional.attention import varlen_attention

Window = tuple[int | None, int | None]  # causality is a right side of 0

NO_WINDOW: Window = None, None
CAUSAL: Window = None, 0
# The keywords that `attention` and `varlen_attention` read alike.
SHARED_OPTIONS = (*Settings._fields, "scale", "softcap", "sinks", "dropout_p", "backend")


class Operands(NamedTuple):
    """How a layer's were packed."""

    queries: Tokens
    keys: Tokens | None  # None if they are padded

    def unpack(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self.keys is not None:
            key, value = self.keys.unpack_heads(key), self.keys.unpack_heads(value)
        return self.queries.unpack_heads(query), key, value


class _Layer(threading.local):
    own: Operands | None = None  # for self-attention
    cross: Operands | None = None


layer = _Layer()  # the one that is running


@contextlib.contextmanager
def within(tokens: Tokens, memory: Tokens | None = None) -> Iterator[None]:
    before = layer.own, layer.cross
    layer.own, layer.cross = Operands(tokens, tokens), Operands(tokens, memory)
    try:
        yield
    finally:
        layer.own, layer.cross = before


def attend(
    operands: Operands | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    need_weights: bool,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """`common.attend`, for operands that may be packed. The weights are the padded batch's."""
    if operands is None:
        return common.attend(query, key, value, need_weights, **options)
    output = None if need_weights else attend_packed(operands, query, key, value, options)
    if output is not None:
        return output, None
    output, weights = common.attend(*operands.unpack(query, key, value), need_weights, **options)
    return operands.queries.pack_heads(output), weights


def attend_packed(
    operands: Operands,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: dict[str, Any],
    suggested: Window = CAUSAL,
) -> Tensor | None:
    """`[1, H, T, Ev]` for the `options` of `attention`; None if that needs padded operands.

    `suggested` is what a mask with a row for each query may say beside the padding.
    """
    (queries, keys), mask = operands, options["mask"]
    if keys is None or not keys.are_all_real or options.get("bias") is not None:
        return None
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.shape[1] != 1:
        return None
    has_rows = unexpanded(mask).shape[2] > 1
    in_mask = suggested if has_rows else NO_WINDOW
    window = (in_mask[0], 0) if options["causal"] else in_mask
    if (has_rows or window != NO_WINDOW) and queries is not keys:
        return None
    if (id(mask), in_mask) not in keys.verdicts:
        keys.verdicts[id(mask), in_mask] = mask, _says_more(mask, keys, in_mask)
    if keys.verdicts[id(mask), in_mask][1]:
        return None
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    output = varlen_attention(
        query, key, value, queries.starts.to(query.device), keys.starts.to(query.device),
        max_seqlen_q=queries.longest, max_seqlen_k=keys.longest, window=window,
        **{name: options[name] for name in SHARED_OPTIONS if name in options},
    )  # fmt: skip
    return output.transpose(0, 1)[None]


def _says_more(mask: Tensor, tokens: Tokens, window: Window) -> bool:
    """Than that each real token sees the real ones of its row within `window`."""
    (batch, length), mask = tokens.shape, unexpanded(mask).to(tokens.real.device)
    if len(mask) != batch or mask.shape[2] not in (1, length) or mask.shape[3] != length:
        return True
    if mask.shape[2] == 1:
        return not torch.equal(mask[:, 0, 0], tokens.real)
    if window not in (NO_WINDOW, CAUSAL) and tokens.has_holes:  # packing would close them
        return True
    expected, (left, right) = tokens.real[tokens.rows], window
    columns = torch.arange(length, device=mask.device)
    if left is not None:
        expected &= columns >= tokens.positions[:, None] - left
    if right is not None:
        expected &= columns <= tokens.positions[:, None] + right
    return not torch.equal(tokens.pack(mask[:, 0])[0], expected)
