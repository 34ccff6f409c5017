"""Checks FlashAttention's arguments under its own names, and translates them to ours."""

import math
from typing import Any

import torch
from torch import Tensor

from fasterattn._core import checks, held_numbers, quantised
from fasterattn._core.problem import features_of
from fasterattn._core.settings import Settings
from fasterattn._core.torch_internals import may_autocast
from fasterattn._functional.normalise import autocast

BATCHED = ("batch", "seqlen", "nheads", "headdim")
PACKED = ("total", "nheads", "headdim")
PAGED = ("num_blocks", "page_block_size", "nheads", "headdim")

Layout = tuple[str, ...]

_OPEN = -1


def check_layout(name: str, tensor: Any, layout: Layout, like: Tensor | None = None) -> None:
    """With `like`, which is `q`, also that the device and the dtype suit that."""
    checks.check_tensor(name, tensor, None if like is None else like.device)
    if like is None:
        checks.check_floating(name, tensor)
    elif tensor.dtype is not like.dtype:
        quantised.check_form(name, tensor, like.dtype, "the dtype of q")
    if tensor.dim() != len(layout):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {_shown(layout)}")


def check_keys(q: Tensor, k: Any, v: Any, layout: Layout, names: tuple[str, str]) -> None:
    """All but how the first axis of the keys relates to that of `q`."""
    k_name, v_name = names
    check_layout(k_name, k, layout, q)
    check_layout(v_name, v, layout, q)
    of_q, of_k = q.shape, k.shape
    heads, key_heads = of_q[-2], of_k[-2]
    if k.dtype is torch.uint8:
        quantised.check_length(k_name, k, of_q[-1])
    if features_of(k) != of_q[-1] or not (
        heads == key_heads or (key_heads and heads % key_heads == 0)
    ):
        raise ValueError(
            f"{k_name} has shape {list(of_k)}, expected {_shown(layout)} with the headdim of q, "
            f"{of_q[-1]}, and an nheads that divides that of q, {heads}"
        )
    if v.shape[:-1] != of_k[:-1]:
        raise ValueError(
            f"{v_name} has shape {list(v.shape)}, expected {_shown(layout)} with the first sizes "
            f"of {k_name}, {list(of_k[:-1])}"
        )


def check_batch(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.shape[0] != q.shape[0]:
        raise ValueError(f"{name} has a batch of {tensor.shape[0]}, but q has {q.shape[0]}")


def operands(
    q: Any, k: Any, v: Any, layout: Layout, names: tuple[str, str]
) -> tuple[Tensor, Tensor, Tensor]:
    """Checked, in the dtype that autocast gives them. `names` are those of `k` and `v`."""
    if may_autocast():
        q, k, v = (autocast(x) if isinstance(x, Tensor) else x for x in (q, k, v))
    check_layout("q", q, layout)
    check_keys(q, k, v, layout, names)
    return q, k, v


def unstacked(name: str, stack: Any, count: int, layout: Layout) -> tuple[Tensor, ...]:
    """The `count` operands that `stack` holds along the axis before the heads."""
    layout = (*layout[:-2], str(count), *layout[-2:])
    check_layout(name, stack, layout)
    if stack.shape[-3] != count:
        raise ValueError(f"{name} has shape {list(stack.shape)}, expected {_shown(layout)}")
    return stack.unbind(-3)


def score_options(
    softmax_scale: Any,
    causal: Any,
    window_size: Any,
    softcap: Any,
    alibi_slopes: Any,
    sinks: Any,
    settings: Settings,
) -> dict[str, Any]:
    """Keywords of `attention`, all checked but the slopes and the sinks."""
    if (softcap := checks.finite("softcap", softcap)) < 0:
        raise ValueError(f"softcap must be positive, or 0 for none, got {softcap}")
    return {
        "scale": None if softmax_scale is None else checks.finite("softmax_scale", softmax_scale),
        "causal": checks.flag("causal", causal),
        "window": _window(window_size),
        "softcap": softcap if softcap > 0 else None,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        **settings.checked()._asdict(),
    }


def training_options(dropout_p: Any, deterministic: Any, return_attn_probs: Any) -> dict[str, Any]:
    """More keywords of `attention`."""
    checks.flag("deterministic", deterministic)  # these calls' gradients always are
    dropout_p = checks.probability("dropout_p", dropout_p)
    return_lse = checks.flag("return_attn_probs", return_attn_probs)
    if return_lse and dropout_p > 0:
        raise ValueError(
            "return_attn_probs cannot be combined with dropout_p > 0: the third result would be "
            "S_dmask, which is not computed. fasterattn.attention gives the lse with dropout, and "
            "fasterattn.attention_weights the probabilities"
        )
    return {"dropout_p": dropout_p, "return_lse": return_lse}


def softmax_lse(lse: Tensor) -> Tensor:
    """FlashAttention's is contiguous, and +inf for a row that sees no key."""
    return lse.masked_fill(lse == -math.inf, math.inf).contiguous()


def with_attn_probs(output: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With no dropout, FlashAttention's S_dmask is empty."""
    return output, softmax_lse(lse), output.new_empty(0)


def _window(window_size: Any) -> tuple[int | None, int | None] | None:
    if not checks.is_pair(window_size):
        shown = held_numbers.shown(window_size)
        raise TypeError(f"window_size must be a pair (left, right) of ints, got {shown}")
    left = checks.count("window_size's left side (-1 is unbounded)", window_size[0], _OPEN)
    right = checks.count("window_size's right side (-1 is unbounded)", window_size[1], _OPEN)
    if left == _OPEN and right == _OPEN:
        return None
    return None if left == _OPEN else left, None if right == _OPEN else right


def _shown(layout: Layout) -> str:
    return f"({', '.join(layout)})"
