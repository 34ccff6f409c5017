"""`torch.nn.MultiheadAttention`, on fasterattn's kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fasterattn._adapters import wrappers
from fasterattn._adapters.blocking_masks import mask_and_bias
from fasterattn._adapters.common import attend
from fasterattn._core import checks
from fasterattn._core.torch_internals import has_pre_hook, remove_pre_hook

__all__ = ["MultiheadAttention"]

# torch.fx keeps a module whole, as one node, if the instance's `__module__` is within torch.nn.
_LEAF_FOR_FX = {"__module__": torch.nn.MultiheadAttention.__module__}


class MultiheadAttention(torch.nn.MultiheadAttention):
    """torch's module, with its arguments, parameters and results, plus `top_k`.

    In its masks, bool True means *blocked*. A query that sees no key attends to nothing, where
    torch may give NaN. Pass `need_weights=False` unless you use the weights: they take
    `L x S` memory for each head.

    Args:
        embed_dim: The features of the query and of the output. `num_heads` divides it.
        num_heads: The number of heads.
        dropout: The probability of dropping a weight in training.
        bias: Whether the projections have biases.
        add_bias_kv: Append a learned key and value, which every query sees.
        add_zero_attn: Append a key and value of zeros, which every query sees.
        kdim: The key's features; `embed_dim` by default.
        vdim: The value's features; `embed_dim` by default.
        batch_first: Inputs are `[batch, length, features]`, and not `[length, batch, features]`.
        device: Of the parameters.
        dtype: Of the parameters.
        top_k: Keep each query's k best keys, ties included; None keeps all.
    """

    top_k: int | None
    _was_torchs = True  # `convert` made it. Pickles of 0.1.0 do not say, and count as converted.

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        top_k: int | None = None,
    ) -> None:
        super().__init__(
            embed_dim, num_heads, dropout, bias, add_bias_kv, add_zero_attn,
            kdim, vdim, batch_first, device, dtype,
        )  # fmt: skip
        self.top_k = None if top_k is None else checks.count("top_k", top_k, 1)
        self._was_torchs = False
        _adopt(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, **_LEAF_FOR_FX})

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the weights after dropout unless `need_weights` is False."""
        if isinstance(query, Tensor) and query.is_nested:
            if not (query is key is value and key_padding_mask is None and attn_mask is None):
                raise ValueError("a nested query must also be the key and the value, with no masks")
            return self._forward_nested(query, need_weights, average_attn_weights, is_causal)
        self._check_inputs(query, key, value)
        batched = query.dim() == 3
        query, key, value = (self._split_heads(x) for x in self._project(query, key, value))

        # The hint stands in for the mask exactly where torch lets it.
        causal = bool(is_causal) and (
            attn_mask is None or (key_padding_mask is None and not need_weights)
        )
        scores_shape = (*query.shape[:3], key.shape[2])
        key, value = self._with_extra_keys(key, value)
        mask, bias = mask_and_bias(
            None if causal else attn_mask, key_padding_mask, query, scores_shape, key.shape[2]
        )
        if need_weights and bias is not None and torch.is_grad_enabled():
            bias = bias.clone()  # torch's backward does not read it here, so callers may edit it
        output, weights = attend(
            query, key, value, need_weights, self.dropout if self.training else 0.0,
            mask=mask, bias=bias, causal=causal, query_offset=0, top_k=self.top_k,
        )  # fmt: skip

        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights.squeeze(0)
        tokens = output.transpose(1, 2) if self.batch_first else output.permute(2, 0, 1, 3)
        if not batched:
            tokens = tokens.squeeze(0 if self.batch_first else 1)
        output = functional.linear(tokens.flatten(-2), self.out_proj.weight, self.out_proj.bias)
        return output, weights

    def extra_repr(self) -> str:
        return f"fasterattn, top_k={self.top_k}"

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        inputs = (
            ("query", query, self.embed_dim),
            ("key", key, self.kdim),
            ("value", value, self.vdim),
        )
        batch_axis = 0 if self.batch_first else 1
        for name, x, features in inputs:
            checks.check_tensor(name, x)
            if x.dim() not in (2, 3) or x.shape[-1] != features:
                axes = "batch, length" if self.batch_first else "length, batch"
                raise ValueError(
                    f"{name} has shape {list(x.shape)}, expected [{axes}, {features}] or "
                    f"[length, {features}]"
                )
            if x.dim() != query.dim() or (
                x.dim() == 3 and x.shape[batch_axis] != query.shape[batch_axis]
            ):
                raise ValueError(
                    f"{name} has shape {list(x.shape)}, expected the rank and the batch size of "
                    f"the query, {list(query.shape)} (batch_first is {self.batch_first})"
                )

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        weight, bias = self.in_proj_weight, self.in_proj_bias  # a parametrization runs at each read
        if weight is not None and query is key is value:
            return functional.linear(query, weight, bias).chunk(3, -1)
        weights: tuple[Tensor, ...] = (
            weight.chunk(3)
            if weight is not None
            else (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        )
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        return tuple(map(functional.linear, (query, key, value), weights, biases))

    def _split_heads(self, projected: Tensor) -> Tensor:
        """A `[B, H, length, head_dim]` view."""
        heads = projected.unflatten(-1, (self.num_heads, -1))
        if heads.dim() == 3:
            return heads[None].transpose(1, 2)
        return heads.transpose(1, 2) if self.batch_first else heads.permute(1, 2, 0, 3)

    def _with_extra_keys(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if self.bias_k is not None and self.bias_v is not None:
            shape = (key.shape[0], -1, -1, -1)
            key = torch.cat([key, self._split_heads(self.bias_k).expand(shape)], 2)
            value = torch.cat([value, self._split_heads(self.bias_v).expand(shape)], 2)
        if self.add_zero_attn:
            key, value = functional.pad(key, (0, 0, 0, 1)), functional.pad(value, (0, 0, 0, 1))
        return key, value

    def _forward_nested(
        self, tokens: Tensor, need_weights: bool, average_attn_weights: bool, is_causal: bool
    ) -> tuple[Tensor, Tensor | None]:
        """An unconverted `TransformerEncoder` hands over nested tensors in eval."""
        if not self.batch_first:
            raise ValueError("a nested query needs batch_first=True")
        sequences = tokens.unbind()
        padded = torch.nn.utils.rnn.pad_sequence(list(sequences), batch_first=True)
        lengths = [len(sequence) for sequence in sequences]
        positions = torch.arange(padded.shape[1], device=padded.device)
        padding = positions >= positions.new_tensor(lengths)[:, None]
        output, weights = MultiheadAttention.forward(
            self, padded, padded, padded, padding,
            need_weights, None, average_attn_weights, is_causal,
        )  # fmt: skip
        if weights is not None:
            rows = padding[:, :, None] if average_attn_weights else padding[:, None, :, None]
            weights = weights.masked_fill(rows, 0)
        trimmed = [sequence[:length] for sequence, length in zip(output, lengths, strict=True)]
        return torch.nested.as_nested_tensor(trimmed, layout=tokens.layout), weights


def _adopt(module: torch.nn.Module) -> None:
    """Makes torch's module one of ours in place, so that its parameters and hooks stay."""
    if not isinstance(module, MultiheadAttention):
        wrappers.swap_base(module, torch.nn.MultiheadAttention, MultiheadAttention)
    vars(module).update(_LEAF_FOR_FX)
    if not has_pre_hook(module, _bar_fast_path):
        module.register_forward_pre_hook(_bar_fast_path)


def _hand_back(module: torch.nn.Module) -> None:
    """Undoes `_adopt`."""
    wrappers.swap_base(module, MultiheadAttention, torch.nn.MultiheadAttention)
    remove_pre_hook(module, _bar_fast_path)
    for name in ("top_k", *_LEAF_FOR_FX):
        del vars(module)[name]


def _bar_fast_path(module: torch.nn.Module, inputs: Any) -> None:
    """In eval, `TransformerEncoderLayer` runs its own kernel unless a child has a hook."""
