"""MPNet does not call transformers' attention interface, so two of its modules get subclasses."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.models.mpnet import modeling_mpnet

from fasterattn._adapters import wrappers
from fasterattn._adapters.unpadded.tokens import can_read
from fasterattn.huggingface._forward import attention_forward


class MPNetSelfAttention(modeling_mpnet.MPNetSelfAttention):
    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_bias: Tensor | None = None,
        output_attentions: bool = False,
        **_: Any,
    ) -> tuple[Tensor | None, ...]:
        heads = *hidden_states.shape[:2], -1, self.attention_head_size
        query, key, value = (
            projection(hidden_states).view(heads).transpose(1, 2)
            for projection in (self.q, self.k, self.v)
        )
        output, weights = attention_forward(
            self, query, key, value, _as_key_padding(attention_mask),
            dropout=self.dropout.p if self.dropout.training else 0.0, is_causal=False,
            position_bias=position_bias, output_attentions=output_attentions,
        )  # fmt: skip
        output = self.o(output.flatten(2))
        return (output, weights) if output_attentions else (output,)


class MPNetEncoder(modeling_mpnet.MPNetEncoder):
    def compute_position_bias(
        self, x: Tensor, position_ids: Any = None, *others: Any, **keywords: Any
    ) -> Tensor:
        """One for the whole batch, where transformers makes a copy for each row."""
        x = x[:1] if position_ids is None else x
        return modeling_mpnet.MPNetEncoder.compute_position_bias(
            self, x, position_ids, *others, **keywords
        )


_OURS = {cls.__mro__[1]: cls for cls in (MPNetSelfAttention, MPNetEncoder)}


def adopt(module: Module) -> None:
    for theirs, ours in _OURS.items():
        if isinstance(module, theirs) and not wrappers.written_subclass(type(module), theirs):
            wrappers.swap_base(module, theirs, ours)


def hand_back(module: Module) -> None:
    for theirs, ours in _OURS.items():
        if isinstance(module, ours):
            wrappers.swap_base(module, ours, theirs)


def _as_key_padding(mask: Any) -> Tensor | None:
    """One row of bools if that says the same, so that it need not be added to the bias.

    In a row of nothing but padding, the additive mask shows every key.
    """
    if not can_read(mask) or mask.requires_grad or not mask.is_floating_point() or mask.dim() != 4:
        return mask
    visible = mask[:, :, :1] == 0
    row = torch.zeros_like(visible, dtype=mask.dtype).masked_fill(
        ~visible, torch.finfo(mask.dtype).min
    )
    return visible if torch.equal(mask, row.expand_as(mask)) and visible.any(-1).all() else mask
