"""The other implementations, each given its best form of a problem.

A peer takes the arguments of `fasterattn.attention`, does any preparation that a user could do
once, and returns the call to time.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout, scaled_dot_product_attention

from fasterattn._bench.harness.case import OWN_DENSE, OWN_EXACT, OWN_INFINITE
from fasterattn._core.sparse_mask import SparseMask
from fasterattn._functional.attention import attention

Call = Callable[[], Tensor]
Options = dict[str, Any]
Peer = Callable[[Tensor, Tensor, Tensor, Options], Call]

SDPA_BACKENDS = {
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def forced_backend(name: str) -> contextlib.AbstractContextManager[object]:
    return sdpa_kernel(SDPA_BACKENDS[name]) if name in SDPA_BACKENDS else contextlib.nullcontext()


def keywords(options: Options) -> Options:
    """Those that `attention` takes."""
    return {name: option for name, option in options.items() if name not in ("rule", "fixed_bias")}


def visible(query: Tensor, key: Tensor, options: Options) -> Tensor | None:
    """The bool mask that the options amount to."""
    mask = options.get("mask")
    mask = mask.to_dense() if isinstance(mask, SparseMask) else mask
    if not options.get("causal") and "window" not in options:
        return mask
    first, last = _band(key, options)
    band = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool).tril_(last).triu_(first)
    return band if mask is None else mask & band


def _band(key: Tensor, options: Options) -> tuple[int, int]:
    """The first and last key that the first query sees, were there keys without end."""
    left, right = options.get("window", (key.shape[2], 0))
    position = options.get("query_offset", 0)
    return position - left, position + (0 if options.get("causal") else right)


def sdpa_arguments(
    query: Tensor, key: Tensor, value: Tensor, options: Options
) -> tuple[list[Tensor], Tensor | None, bool]:
    """The operands, mask and `is_causal` that cost SDPA the least."""
    by_key: Options = {name: options[name] for name in ("mask", "bias") if name in options}
    if "query_offset" in options:  # the queries come last, so the oldest keys may be of no use
        start = max(_band(key, options)[0], 0)
        key, value = key[:, :, start:], value[:, :, start:]
        by_key = {name: x[..., start:].contiguous() for name, x in by_key.items()}
        shifted = options | by_key | {"query_offset": options["query_offset"] - start}
        options = shifted if query.shape[2] > 1 else by_key
    elif options.get("causal") and "window" not in options and not by_key:
        return [query, key, value], None, True
    mask, bias = visible(query, key, options), by_key.get("bias")
    if bias is not None:
        mask = bias if mask is None else torch.where(mask, bias, -math.inf)
    return [query, key, value], mask, False


def with_sdpas_signature(function: Callable[..., Tensor]) -> Peer:
    """It gets a keyword only where that differs from SDPA's default."""

    def peer(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Call:
        operands, mask, causal = sdpa_arguments(query, key, value, options)
        flags = {"is_causal": causal, "enable_gqa": key.shape[1] != query.shape[1]}
        keywords: Options = {name: True for name, is_set in flags.items() if is_set}
        keywords |= {} if mask is None else {"attn_mask": mask}
        return functools.partial(function, *operands, **keywords)

    return peer


def own(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Call:
    function: Callable[..., Tensor] = attention
    return functools.partial(function, query, key, value, **keywords(options))


def sdpa(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Call:
    """Dense, whatever `top_k` says."""
    (query, key, value), mask, causal = sdpa_arguments(query, key, value, options)
    dropout_p, grouped = options.get("dropout_p", 0.0), key.shape[1] != query.shape[1]
    return lambda: scaled_dot_product_attention(
        query, key, value, mask, dropout_p, causal, enable_gqa=grouped
    )


def sdpa_in_bfloat16(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Call:
    """torch's way to give up digits, on operands that were rounded beforehand."""
    return sdpa(query.bfloat16(), key.bfloat16(), value.bfloat16(), options)


def folded_sdpa(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Call:
    """With each group of heads folded into the query axis, so that they share the keys' reads."""
    (_, key, value), mask, causal = sdpa_arguments(query, key, value, options)
    if causal or mask is not None:
        raise ValueError("folded queries lose their positions, so they cannot take a mask")
    call = sdpa(query.view(*key.shape[:2], -1, query.shape[3]), key, value, {})
    return lambda: call().reshape(query.shape)


def textbook_from_scores(
    scores: Tensor, value: Tensor, hidden: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    """The output and the weights: full scores, torch.topk, softmax, product."""
    if "bias" in options:
        scores = scores + options["bias"]
    if hidden is not None:
        scores = scores.masked_fill(hidden, -math.inf)
    if "top_k" in options:
        best, keys = scores.topk(options["top_k"], sorted=False)
        weights = torch.zeros_like(scores).scatter_(-1, keys, best.softmax(-1))
    else:
        weights = scores.softmax(-1)
    return dropout(weights, options.get("dropout_p", 0.0)) @ value, weights


def textbook(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Call:
    mask, root = visible(query, key, options), math.sqrt(query.shape[3])
    hidden = None if mask is None else ~mask
    group = query.shape[1] // key.shape[1]

    def call() -> Tensor:
        keys, values = (x if group == 1 else x.repeat_interleave(group, 1) for x in (key, value))
        return textbook_from_scores(query / root @ keys.mT, values, hidden, options)[0]

    return call


def compiled_textbook(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Call:
    return _compile(textbook(query, key, value, options))


def own_dense(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Call:
    """fasterattn with every key kept, which shows what the selection costs."""
    return own(query, key, value, options | {"top_k": None, "indices": None, "index_block_size": 1})


def own_exact(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Call:
    return own(query, key, value, options | {"precision": "highest"})


def own_infinite(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Call:
    """fasterattn with the same additive mask written with -inf."""
    bias = options["bias"]
    return own(query, key, value, options | {"bias": torch.where(bias < 0, -math.inf, 0.0)})


def _compile(function: Callable[..., Any]) -> Callable[..., Tensor]:
    torch.compiler.reset()  # or earlier cases would count towards the limit on recompiling
    return torch.compile(function, dynamic=False)


def flex(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Call:
    """Compiled FlexAttention, with a block mask built beforehand. It has no CPU backward pass."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    rule, block_mask = options.get("rule"), None
    if rule is not None:
        sizes = None, None, query.shape[2], key.shape[2]
        block_mask = create_block_mask(lambda batch, head, i, j: rule(i, j), *sizes, query.device)
    compiled = _compile(flex_attention)
    return lambda: compiled(query, key, value, block_mask=block_mask)


PEERS: dict[str, Peer] = {
    "sdpa": sdpa,
    **dict.fromkeys(SDPA_BACKENDS, sdpa),
    "sdpa-bfloat16": sdpa_in_bfloat16,
    "sdpa-folded": folded_sdpa,
    "textbook": textbook,
    "textbook-compiled": compiled_textbook,
    OWN_DENSE: own_dense,
    OWN_EXACT: own_exact,
    OWN_INFINITE: own_infinite,
    "flex": flex,
}
