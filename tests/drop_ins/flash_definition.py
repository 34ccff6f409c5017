"""What FlashAttention documents, in plain PyTorch for one sequence. It shares no code with ours."""

import math

import torch


def attend(
    q, k, v, *, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    alibi_slopes=None, top_k=None,
):  # fmt: skip
    """The output `[L, H, E]` and the lse `[H, L]`."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihe,jhe->hij", q, k) * (softmax_scale or q.shape[2] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None].to(q.dtype) * ahead.abs()
    left, right = (math.inf if side == -1 else side for side in window_size)
    seen = ((-left <= ahead) & (ahead <= (0 if causal else right))).expand_as(scores)
    if top_k is not None and top_k < len(k):
        seen = seen & (scores >= scores.masked_fill(~seen, -math.inf).topk(top_k)[0][..., -1:])
    is_empty = ~seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen & ~is_empty, -math.inf)
    output = torch.einsum("hij,jhe->ihe", scores.softmax(-1) * ~is_empty, v)
    return output, scores.logsumexp(-1).masked_fill(is_empty[..., 0], math.inf)


def attend_each(qs, ks, vs, alibi_slopes=None, **options):
    """The outputs and the lses of several sequences."""
    slopes = [None] * len(qs) if alibi_slopes is None else alibi_slopes.expand(len(qs), -1)
    each = zip(qs, ks, vs, slopes, strict=True)
    return zip(*[attend(*x, alibi_slopes=own, **options) for *x, own in each], strict=True)


def rotate(x, cos, sin, positions, interleaved):
    """`x [n, H, E]`, with each pair of features as a complex number."""
    pairs = torch.arange(cos.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, len(pairs) + pairs)
    turn = torch.complex(cos.double(), sin.double())[positions, None]
    turned = torch.complex(x[..., real].double(), x[..., imaginary].double()) * turn
    result = x.clone()
    result[..., real], result[..., imaginary] = turned.real.to(x.dtype), turned.imag.to(x.dtype)
    return result
