"""Cases for `fasterattn.flash_attn`: paged decoding, and the cost of FlashAttention's interface."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import fasterattn
from fasterattn._bench import peers
from fasterattn._bench.harness.case import OURS, Case, Contest, errors_if_right
from fasterattn._bench.peers import Call
from fasterattn.flash_attn import flash_attn_func, flash_attn_with_kvcache
from fasterattn.testing import _verify

_PAGE_SIZE = 16
_GROUP = 4  # query heads for each key head


@dataclass(frozen=True)
class LayoutCase(Case):
    """`flash_attn_func` on [B, L, H, E], against `attention` on the same memory."""

    def prepare(self, device: torch.device, backend: str) -> Contest:
        batch, heads, length, size = self.shape
        operands = torch.randn(3, batch, length, heads, size, dtype=self.dtype, device=device)
        q, k, v = operands
        query, key, value = operands.transpose(2, 3)
        calls: dict[str, Call] = {
            OURS: partial(flash_attn_func, q, k, v),
            "attention": partial(fasterattn.attention, query, key, value),
        }

        def check() -> dict[str, float]:
            outputs = {OURS: calls[OURS]().transpose(1, 2), "attention": calls["attention"]()}
            rows = self.checked_rows
            found = _verify.check_rows(outputs, rows, query=query, key=key, value=value)
            return errors_if_right(found)

        flops = 4 * batch * heads * length**2 * size
        return Contest({**calls}, check, operands.normal_, flops, bytes=4 * q.nbytes)


@dataclass(frozen=True)
class PagedCase(Case):
    """A step of decoding from shuffled pages, with no append.

    With equal lengths, its peers are a cache with no pages, `attention` on keys [B, Hkv, S, E], and
    SDPA after a gather. With lengths from S / 32 to S, it is equal ones that have the same sum.
    """

    is_uneven: bool = False
    is_paged: bool = True  # or else ours is the cache with no pages

    def prepare(self, device: torch.device, backend: str) -> Contest:
        batch, heads, queries, size = self.shape
        longest, key_heads = self.key_count, max(heads // _GROUP, 1)
        pages = batch * math.ceil(longest / _PAGE_SIZE)
        q = torch.randn(batch, queries, heads, size, dtype=self.dtype, device=device)
        k_cache, v_cache = q.new_empty(2, pages, _PAGE_SIZE, key_heads, size).normal_()
        table = torch.randperm(pages, dtype=torch.int32, device=device).view(batch, -1)
        shortest = max(longest // 32, 1) if self.is_uneven else longest
        lengths = torch.linspace(shortest, longest, batch).int()
        keys, lengths = int(lengths.sum()), lengths.to(device)
        paged = partial(flash_attn_with_kvcache, q, k_cache, v_cache, block_table=table)
        query = q.transpose(1, 2)

        def gathered(cache: Tensor) -> Tensor:
            return cache.index_select(0, table.flatten()).view(batch, -1, key_heads, size)

        def for_torch(cache: Tensor) -> Tensor:
            return gathered(cache)[:, :longest].transpose(1, 2)

        calls: dict[str, Call] = {OURS: partial(paged, cache_seqlens=lengths)}
        if self.is_uneven:
            mean = torch.full_like(lengths, round(keys / batch))
            calls["equal-lengths"] = partial(paged, cache_seqlens=mean)
        else:
            rows = gathered(k_cache), gathered(v_cache)
            key, value = for_torch(k_cache).contiguous(), for_torch(v_cache).contiguous()
            calls |= {
                "contiguous": partial(flash_attn_with_kvcache, q, *rows, cache_seqlens=lengths),
                "attention": lambda: fasterattn.attention(query, key, value).transpose(1, 2),
                "sdpa-gathered": lambda: peers.folded_sdpa(
                    query, for_torch(k_cache), for_torch(v_cache), {}
                )().transpose(1, 2),
            }
        if not self.is_paged:
            calls = {OURS: calls["contiguous"], "attention": calls["attention"]}

        def check() -> dict[str, float]:
            outputs = {n: f().transpose(1, 2) for n, f in calls.items() if n != "equal-lengths"}
            mask = torch.arange(longest, device=device) < lengths.view(-1, 1, 1, 1)
            found = _verify.check_rows(
                outputs, torch.arange(queries), query=query, key=for_torch(k_cache),
                value=for_torch(v_cache), mask=mask,
            )  # fmt: skip
            return errors_if_right(found)

        read = 2 * keys * key_heads * size * q.element_size()
        return Contest({**calls}, check, q.normal_, 4 * heads * queries * keys * size, read)


_ON_PAGES = {"contiguous": 0.85, "attention": 0.8, "sdpa-gathered": 3}
# fmt: off
CASES: list[Case] = [
    PagedCase("paged decode", (4, 16, 1, 128), _ON_PAGES, keys=4096),
    PagedCase("paged decode", (1, 32, 1, 128), _ON_PAGES, keys=32_768),
    PagedCase("paged decode, uneven", (8, 16, 1, 128), {"equal-lengths": 0.83}, keys=4096,
              is_uneven=True),
    *(PagedCase("decode with no pages", shape, {"attention": 0.8}, keys=keys, is_paged=False)
      for shape, keys in (((4, 16, 1, 128), 4096), ((1, 32, 1, 128), 32_768),
                          ((8, 32, 1, 64), 4096))),
    LayoutCase("flash_attn_func", (4, 12, 512, 64), {"attention": 0.95}),
]
# fmt: on
