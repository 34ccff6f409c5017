"""`torch.nn.MultiheadAttention`, on fasterattn's kernels."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from fasterattn._adapters import multi_head, witness, wrappers
from fasterattn._adapters.unpadded import attention as unpadded
from fasterattn._adapters.unpadded.tokens import Tokens
from fasterattn._core.recomputation import as_in_first_run
from fasterattn._core.settings import EXACT, Precision, Settings
from fasterattn._core.torch_internals import may_depend_on_values, pre_hooks, remove_hooks

__all__ = ["MultiheadAttention"]

# torch.fx keeps a module whole, as one node, if the instance's `__module__` is within torch.nn.
_LEAF_FOR_FX = {"__module__": torch.nn.MultiheadAttention.__module__}
_IN_WEIGHTS = ("in_proj_weight", "q_proj_weight")


class MultiheadAttention(torch.nn.MultiheadAttention):
    """torch's module, with its arguments, parameters and results, plus `top_k` and `precision`.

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
        precision: `"high"` or `"low"` lets inference round, as in `fasterattn.attention`.
    """

    top_k: int | None
    precision: Precision = "highest"  # for a pickle that does not say
    _was_torchs = True  # `convert` made it. A pickle that does not say counts as converted.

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
        precision: Precision = "highest",
    ) -> None:
        super().__init__(
            embed_dim, num_heads, dropout, bias, add_bias_kv, add_zero_attn,
            kdim, vdim, batch_first, device, dtype,
        )  # fmt: skip
        vars(self).update(Settings(top_k, precision).checked()._asdict())
        self._was_torchs = False
        _adopt(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, **_LEAF_FOR_FX})

    def __getattr__(self, name: str) -> Any:
        if name in _IN_WEIGHTS:
            witness.reads_weights(self)
        return super().__getattr__(name)

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            "torch.jit.script cannot compile fasterattn's MultiheadAttention; use torch.compile, "
            "torch.export or torch.jit.trace, or call fasterattn.revert(model) first"
        )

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
        witness.attends(self)
        stacked = self.in_proj_weight
        in_weights = (
            (stacked,)
            if stacked is not None
            else (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        )
        settings, operands = as_in_first_run(self, (Settings.of(self), unpadded.layer.own))
        layer = multi_head.Layer(
            self.num_heads, in_weights, self.in_proj_bias, self.out_proj.weight, self.out_proj.bias,
            self.bias_k, self.bias_v, self.add_zero_attn, self.dropout if self.training else 0.0,
            settings, self.batch_first, operands,
        )  # fmt: skip
        return multi_head.forward(
            layer, query, key, value, key_padding_mask,
            need_weights, attn_mask, average_attn_weights, is_causal,
        )  # fmt: skip

    def merge_masks(self, *arguments: Any, **keywords: Any) -> tuple[Tensor | None, int | None]:
        """As torch's. `TransformerEncoderLayer` calls it on the way to its own kernel."""
        if (settings := Settings.of(self)) != EXACT and _bar_fast_path not in pre_hooks(self):
            raise ValueError(
                "this MultiheadAttention's forward pre-hook was removed, so torch's fast path "
                "would ignore its settings; call "
                f"fasterattn.convert(model, {settings.as_keywords()}) again"
            )
        return super().merge_masks(*arguments, **keywords)

    def extra_repr(self) -> str:
        return f"fasterattn, {Settings.of(self).as_keywords()}"

    def _forward_nested(
        self, nested: Tensor, need_weights: bool, average_attn_weights: bool, is_causal: bool
    ) -> tuple[Tensor, Tensor | None]:
        """In eval, a `TransformerEncoder` leaves its padding out in this way."""
        if not self.batch_first:
            raise ValueError("a nested query needs batch_first=True")
        if not may_depend_on_values():
            raise ValueError(
                "a graph would keep the lengths of this nested query; pad it, or call "
                "fasterattn.convert on the TransformerEncoder that made it"
            )
        sequences = nested.unbind()
        lengths = [len(sequence) for sequence in sequences]
        positions = torch.arange(max(lengths), device=nested.device)
        real = positions < positions.new_tensor(lengths)[:, None]
        packed = torch.cat(sequences)[None]
        with unpadded.within(Tokens(real, real)):
            output, weights = MultiheadAttention.forward(
                self, packed, packed, packed, None,
                need_weights, None, average_attn_weights, is_causal,
            )  # fmt: skip
        if weights is not None:
            rows = real[:, :, None] if average_attn_weights else real[:, None, :, None]
            weights = weights.masked_fill(~rows, 0)
        trimmed = list(output[0].split(lengths))
        return torch.nested.as_nested_tensor(trimmed, layout=nested.layout), weights


def _adopt(module: torch.nn.Module) -> None:
    """Makes torch's module one of ours in place, so that its parameters and hooks stay."""
    if not isinstance(module, MultiheadAttention):
        wrappers.swap_base(module, torch.nn.MultiheadAttention, MultiheadAttention)
    vars(module).update(_LEAF_FOR_FX)
    if _bar_fast_path not in pre_hooks(module):
        module.register_forward_pre_hook(_bar_fast_path)


def _hand_back(module: torch.nn.Module) -> None:
    """Undoes `_adopt`."""
    wrappers.swap_base(module, MultiheadAttention, torch.nn.MultiheadAttention)
    remove_hooks(module, _bar_fast_path)
    for name in (*Settings._fields, *_LEAF_FOR_FX):
        vars(module).pop(name, None)


def _bar_fast_path(module: torch.nn.Module, inputs: Any) -> None:
    """In eval, `TransformerEncoderLayer` runs its own kernel unless a child has a hook."""
