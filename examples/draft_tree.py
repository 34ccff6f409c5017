"""Checks a tree of draft tokens against a KV cache in one step, as speculative decoding does.

Each draft token sees the cache and its own ancestors. The two are attended to apart, and weighed by
their lse. A real model would rotate each token for its depth beforehand.
"""

import torch

import fasterattn
from fasterattn.flash_attn import flash_attn_with_kvcache

parents = {1: 0, 2: 0, 3: 1, 4: 2}
ancestors = torch.eye(5, dtype=torch.bool)
for token, parent in parents.items():
    ancestors[token] |= ancestors[parent]

k_cache, v_cache = torch.randn(2, 3, 256, 2, 64)
lengths = torch.tensor([0, 100, 37], dtype=torch.int32)
q, (k, v) = torch.randn(3, 5, 8, 64), torch.randn(2, 3, 5, 2, 64)

past, past_lse = flash_attn_with_kvcache(
    q, k_cache, v_cache, cache_seqlens=lengths, return_softmax_lse=True
)
tree, tree_lse = fasterattn.attention(
    *(x.transpose(1, 2) for x in (q, k, v)), mask=ancestors, return_lse=True
)
past_lse = past_lse.masked_fill(past_lse == torch.inf, -torch.inf)  # an empty cache
share = torch.sigmoid(past_lse - tree_lse).transpose(1, 2)[..., None]
output = share * past + (1 - share) * tree.transpose(1, 2)

# Appending a path, as for the one that is accepted, gives the same results.
for path in ([0, 1, 3], [0, 2, 4]):
    alone = flash_attn_with_kvcache(
        q[:, path], k_cache, v_cache, k[:, path], v[:, path], cache_seqlens=lengths, causal=True
    )
    print(f"path {path} differs by {(output[:, path] - alone).abs().max():.1e}")
