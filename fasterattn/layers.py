"""The modules of the from-scratch Transformer, with their usual names and `state_dict` keys.

Inputs are `[B, L, d_model]`. Masks have any dtype: 0 hides a key and anything else attends. A 2-D
mask is `[L, S]`, a 3-D mask is `[B, L, S]` and a 4-D mask is `[B, H, L, S]`; any size may be 1.
"""

from typing import Any

import torch
from torch import Tensor, nn

from fasterattn._adapters import witness
from fasterattn._adapters.common import require
from fasterattn._adapters.textbook import visible_keys
from fasterattn._adapters.unpadded import attention as unpadded
from fasterattn._core import checks
from fasterattn._core.fx import leaf
from fasterattn._core.recomputation import as_in_first_run
from fasterattn._core.settings import Precision, Settings
from fasterattn._core.sparse_mask import SparseMask

__all__ = [
    "DecoderLayer",
    "EncoderLayer",
    "FeedForward",
    "LayerNorm",
    "MultiHeadAttention",
    "SelfAttention",
    "positional_encoding",
]

Mask = Tensor | SparseMask | None

torch.fx.wrap("visible_keys")


class SelfAttention(nn.Module):
    """Projects its input to queries, keys and values. `MultiHeadAttention` does the attending.

    Args:
        d_model: The features of each token.
        num_heads: The number of heads, which divides `d_model`.
    """

    def __init__(self, d_model: int, num_heads: int) -> None:
        super().__init__()
        self.d_model = checks.integer("d_model", d_model, 1)
        self.num_heads = checks.integer("num_heads", num_heads, 1)
        if d_model % num_heads != 0:
            raise ValueError(f"num_heads must divide d_model, {d_model}, got {num_heads}")
        self.d_k = d_model // num_heads
        self.W_q = nn.Linear(d_model, d_model)
        self.W_k = nn.Linear(d_model, d_model)
        self.W_v = nn.Linear(d_model, d_model)

    def forward(self, x: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Q, K and V as `[B, H, length, d_k]`. K and V come from `memory` if it is given."""
        source = _source(x, memory, self.d_model)
        return (
            self._heads(self.W_q(x)),
            self._heads(self.W_k(source)),
            self._heads(self.W_v(source)),
        )

    def _heads(self, projected: Tensor) -> Tensor:
        batch, length, _ = projected.shape  # the TorchScript exporter fixes these in `unflatten`
        return projected.view(batch, length, self.num_heads, self.d_k).transpose(1, 2)


class MultiHeadAttention(nn.Module):
    """Projection, attention and output projection. The weights get no dropout.

    Args:
        d_model: The features of each token.
        num_heads: The number of heads, which divides `d_model`.
        top_k: Keep each query's k best keys, ties included; None keeps all.
        precision: `"high"` or `"low"` lets inference round, as in `fasterattn.attention`.
        backend: That of `fasterattn.attention`.
        causal: Hide later tokens in self-attention. It does not apply to calls with `memory`.
    """

    top_k: int | None
    precision: Precision = "highest"  # for a pickle that does not say

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        *,
        top_k: int | None = None,
        precision: Precision = "highest",
        backend: str | None = None,
        causal: bool = False,
    ) -> None:
        super().__init__()
        self.attention = SelfAttention(d_model, num_heads)
        self.linear = nn.Linear(d_model, d_model)
        vars(self).update(Settings(top_k, precision).checked()._asdict())
        self.backend = backend
        self.causal = checks.flag("causal", causal)

    def forward(self, x: Tensor, mask: Mask = None, *, memory: Tensor | None = None) -> Tensor:
        """`memory`, `[B, S, d_model]`, supplies the keys and values in place of `x`."""
        query, key, value = self.attention(x, memory)
        witness.attends(self)
        operands = unpadded.layer.own if memory is None else unpadded.layer.cross
        settings, operands = as_in_first_run(self, (Settings.of(self), operands))
        output = _attend(
            query, key, value, mask, memory, self.causal,
            backend=self.backend, operands=operands, **settings._asdict(),
        )  # fmt: skip
        return self.linear(output.transpose(1, 2).flatten(2))

    def extra_repr(self) -> str:
        return f"{Settings.of(self).as_keywords()}, causal={self.causal}"


class FeedForward(nn.Module):
    """Two linear layers with a ReLU between them.

    Args:
        d_model: The features of each token.
        d_ff: The width of the feed-forward network's hidden layer.
    """

    def __init__(self, d_model: int, d_ff: int) -> None:
        super().__init__()
        self.linear1 = nn.Linear(d_model, d_ff)
        self.relu = nn.ReLU()
        self.linear2 = nn.Linear(d_ff, d_model)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.relu(self.linear1(x)))


class LayerNorm(nn.Module):
    """Divides by the unbiased standard deviation plus `eps`.

    That is not `torch.nn.LayerNorm`, but it is what existing checkpoints were trained with.

    Args:
        features: The size of the last axis, along which it normalises.
        eps: Added to the standard deviation.
    """

    def __init__(self, features: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(features))
        self.beta = nn.Parameter(torch.zeros(features))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        return self.gamma * centred / (x.std(-1, keepdim=True) + self.eps) + self.beta


class _Layer(nn.Module):
    """The children that encoder and decoder layers have in common, in their customary order."""

    has_cross_attention: bool

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        d_ff: int,
        dropout: float = 0.1,
        *,
        top_k: int | None = None,
        precision: Precision = "highest",
        backend: str | None = None,
        causal: bool = False,
    ) -> None:
        super().__init__()
        options: dict[str, Any] = Settings(top_k, precision)._asdict() | {"backend": backend}
        self.self_attn = MultiHeadAttention(d_model, num_heads, causal=causal, **options)
        if self.has_cross_attention:
            self.cross_attn = MultiHeadAttention(d_model, num_heads, **options)
        self.feed_forward = FeedForward(d_model, d_ff)
        self.norm1 = LayerNorm(d_model)
        self.norm2 = LayerNorm(d_model)
        if self.has_cross_attention:
            self.norm3 = LayerNorm(d_model)
        self.dropout = nn.Dropout(dropout)


class EncoderLayer(_Layer):
    """Self-attention, then feed-forward; each is `norm(x + dropout(sublayer(x)))`.

    Args:
        d_model: The features of each token.
        num_heads: The number of heads, which divides `d_model`.
        d_ff: The width of the feed-forward network's hidden layer.
        dropout: The probability of dropping a feature of each sublayer's output in training.
        top_k: Keep each query's k best keys, ties included; None keeps all.
        precision: `"high"` or `"low"` lets inference round, as in `fasterattn.attention`.
        backend: That of `fasterattn.attention`.
        causal: Hide later tokens.
    """

    has_cross_attention = False

    def forward(self, x: Tensor, mask: Mask = None) -> Tensor:
        x = self.norm1(x + self.dropout(self.self_attn(x, mask)))
        return self.norm2(x + self.dropout(self.feed_forward(x)))


class DecoderLayer(_Layer):
    """Self-attention, attention to the encoder's output, then feed-forward.

    Args:
        d_model: The features of each token.
        num_heads: The number of heads, which divides `d_model`.
        d_ff: The width of the feed-forward network's hidden layer.
        dropout: The probability of dropping a feature of each sublayer's output in training.
        top_k: Keep each query's k best keys, ties included, in both attentions.
        precision: `"high"` or `"low"` lets inference round, as in `fasterattn.attention`.
        backend: That of `fasterattn.attention`.
        causal: Does the work of a triangular `tgt_mask`.
    """

    has_cross_attention = True

    def forward(
        self, x: Tensor, encoder_output: Tensor, src_mask: Mask = None, tgt_mask: Mask = None
    ) -> Tensor:
        """`tgt_mask` hides positions of `x`, and `src_mask` those of `encoder_output`."""
        x = self.norm1(x + self.dropout(self.self_attn(x, visible_keys("tgt_mask", tgt_mask))))
        src_mask = _for_queries(visible_keys("src_mask", src_mask), x, encoder_output)
        x = self.norm2(x + self.dropout(self.cross_attn(x, src_mask, memory=encoder_output)))
        return self.norm3(x + self.dropout(self.feed_forward(x)))


@leaf
def positional_encoding(max_seq_len: int, d_model: int) -> Tensor:
    """`[max_seq_len, d_model]`: sines in the even columns, cosines in the odd, base 10000."""
    # In float64, as a float32 angle at position 10,000 is off by 1e-3.
    positions = torch.arange(checks.integer("max_seq_len", max_seq_len, 0), device="cpu").double()
    columns = torch.arange(checks.integer("d_model", d_model, 1), device="cpu").double()
    angles = positions[:, None] / 10000 ** ((columns - columns % 2) / d_model)
    encoding = torch.where(columns % 2 == 0, angles.sin(), angles.cos())
    return torch.empty(max_seq_len, d_model).copy_(encoding)


@torch.fx.wrap
def _source(x: Tensor, memory: Tensor | None, d_model: int) -> Tensor:
    """Where keys and values come from."""
    source = x if memory is None else memory
    for name, tokens in (("x", x), ("memory", source)):
        checks.check_tensor(name, tokens)
        if tokens.dim() != 3 or tokens.shape[2] != d_model:
            raise ValueError(
                f"{name} has shape {list(tokens.shape)}, expected [batch, length, {d_model}]"
            )
    return source


@torch.fx.wrap
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Mask,
    memory: Tensor | None,
    causal: bool,
    top_k: int | None,  # pickled fx graphs pass these two by position
    backend: str | None,
    precision: Precision = "highest",
    operands: unpadded.Operands | None = None,
) -> Tensor:
    mask = visible_keys("mask", mask)
    if isinstance(mask, Tensor) and mask.dim() == 3:
        mask = mask[:, None]
    causal = causal and memory is None
    options = {"mask": mask, "causal": causal, "top_k": top_k, "precision": precision}
    return unpadded.attend(operands, query, key, value, False, backend=backend, **options)[0]


@torch.fx.wrap
def _for_queries(src_mask: Mask, x: Tensor, encoder_output: Tensor) -> Mask:
    """Callers pass the encoder's own `[B, S, S]` mask, which serves if it is key padding."""
    checks.check_tensor("encoder_output", encoder_output)
    if not isinstance(src_mask, Tensor) or src_mask.dim() < 2 or encoder_output.dim() != 3:
        return src_mask
    rows, keys = src_mask.shape[-2], encoder_output.shape[1]
    if rows == 1 or rows == x.shape[1]:
        return src_mask
    expected = "expected [batch, target length, source length] or [batch, 1, source length]"
    if not torch.compiler.is_compiling():  # a size in a message would be fixed in the graph
        expected += f", here {[len(x), x.shape[1], keys]} or {[len(x), 1, keys]}"
    if rows != keys:
        raise ValueError(f"src_mask has shape {list(src_mask.shape)}, {expected}")
    padding = src_mask[..., :1, :]
    require(
        src_mask == padding,
        f"src_mask has a row for each source position, and the rows differ; {expected}",
    )
    return padding
