"""The from-scratch Transformer in plain PyTorch. It shares no code with fasterattn."""

import math

import torch
from torch import nn


def masked_scores(query, key, mask=None, bias=0):
    scores = query @ key.transpose(-2, -1) / math.sqrt(query.shape[-1]) + bias
    return scores if mask is None else scores.masked_fill(mask == 0, -math.inf)


def attention(query, key, value, mask=None, top_k=None, bias=0):
    scores = masked_scores(query, key, mask, bias)
    if top_k is not None:
        best, where = scores.topk(top_k)
        scores = torch.full_like(scores, -math.inf).scatter(-1, where, best)
    weights = scores.softmax(-1)
    return weights @ value, weights


class MultiHeadAttention(nn.Module):
    def __init__(self, d_model, num_heads, top_k=None):
        super().__init__()
        self.num_heads, self.top_k = num_heads, top_k
        self.attention = nn.ModuleDict({f"W_{x}": nn.Linear(d_model, d_model) for x in "qkv"})
        self.linear = nn.Linear(d_model, d_model)

    def forward(self, x, mask=None, memory=None):
        sources = (x, x, x) if memory is None else (x, memory, memory)
        heads = [
            torch.stack(project(source).chunk(self.num_heads, -1))  # [H, B, length, d_k]
            for project, source in zip(self.attention.values(), sources, strict=True)
        ]
        if mask is not None and mask.dim() == 4:
            mask = mask.transpose(0, 1)
        return self.linear(torch.cat(list(attention(*heads, mask, self.top_k)[0]), -1))


class LayerNorm(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.gamma, self.beta = (nn.Parameter(torch.randn(features)) for _ in range(2))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        deviation = (centred.square().sum(-1, keepdim=True) / (x.shape[-1] - 1)).sqrt()
        return self.gamma * centred / (deviation + 1e-6) + self.beta


class EncoderLayer(nn.Module):
    def __init__(self, d_model, num_heads, d_ff, top_k=None):
        super().__init__()
        self.self_attn = MultiHeadAttention(d_model, num_heads, top_k)
        self.feed_forward = nn.Sequential()
        self.feed_forward.linear1 = nn.Linear(d_model, d_ff)
        self.feed_forward.relu = nn.ReLU()
        self.feed_forward.linear2 = nn.Linear(d_ff, d_model)
        self.norm1, self.norm2 = LayerNorm(d_model), LayerNorm(d_model)

    def forward(self, x, mask=None):
        x = self.norm1(x + self.self_attn(x, mask))
        return self.norm2(x + self.feed_forward(x))


class DecoderLayer(EncoderLayer):
    def __init__(self, d_model, num_heads, d_ff, top_k=None):
        super().__init__(d_model, num_heads, d_ff, top_k)
        self.cross_attn = MultiHeadAttention(d_model, num_heads, top_k)
        self.norm3 = LayerNorm(d_model)

    def forward(self, x, encoder_output, src_mask=None, tgt_mask=None):
        x = self.norm1(x + self.self_attn(x, tgt_mask))
        x = self.norm2(x + self.cross_attn(x, src_mask, encoder_output))
        return self.norm3(x + self.feed_forward(x))
