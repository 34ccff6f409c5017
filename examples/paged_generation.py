"""Continue prompts of unequal length with SmolLM2, in one batch, from a paged KV cache."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fasterattn.flash_attn import flash_attn_with_kvcache

PAGE_SIZE = 16
PROMPTS = [
    "The capital of France is",
    "Water freezes at zero degrees Celsius, and at sea level it boils at",
    "Ada packed a tent, a map, two bottles of water and a loaf of bread. She left the village at "
    "dawn and climbed all day. When the sun went down, she",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--new-tokens", type=int, default=12)
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
llama, config = model.model, model.config
prompts = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in PROMPTS]

# One pool of pages serves all the sequences, and one table all the layers.
room = [prompt.shape[1] + arguments.new_tokens for prompt in prompts]
pages = [-(-tokens // PAGE_SIZE) for tokens in room]
free_pages = list(range(sum(pages)))
shape = (len(free_pages), PAGE_SIZE, config.num_key_value_heads, config.head_dim)
caches = [(torch.empty(shape), torch.empty(shape)) for _ in llama.layers]
block_table = torch.full((len(prompts), max(pages)), -1, dtype=torch.int32)
lengths = torch.zeros(len(prompts), dtype=torch.int32)

# Llama's tables repeat each angle, for the two halves of a head.
tables = llama.rotary_emb(torch.empty(0), torch.arange(max(room))[None])
cos, sin = (table[0, :, : config.head_dim // 2] for table in tables)


@torch.no_grad()
def advance(tokens: torch.Tensor, sequences: slice) -> torch.Tensor:
    """Feeds `tokens [B, n]` to these sequences, and returns the next token of each, `[B, 1]`."""
    table, cached = block_table[sequences], lengths[sequences]
    starts = PAGE_SIZE * torch.arange(table.shape[1])
    for row, entry in ((table < 0) & (starts < cached[:, None] + tokens.shape[1])).nonzero():
        table[row, entry] = free_pages.pop()

    hidden = llama.embed_tokens(tokens)
    for layer, (k_cache, v_cache) in zip(llama.layers, caches, strict=True):
        attention, normed = layer.self_attn, layer.input_layernorm(hidden)
        q, k, v = (
            projection(normed).unflatten(2, (-1, config.head_dim))  # [B, n, heads, features]
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        mixed = flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, cos, sin, cache_seqlens=cached, block_table=table,
            causal=True, rotary_interleaved=False,
        )  # fmt: skip
        hidden = hidden + attention.o_proj(mixed.flatten(2))
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
    cached += tokens.shape[1]
    return model.lm_head(llama.norm(hidden[:, -1:])).argmax(2)


# Each prompt goes in at its own length, with no padding. Then all the sequences step together.
generated = [torch.cat([advance(prompt, slice(n, n + 1)) for n, prompt in enumerate(prompts)])]
while len(generated) < arguments.new_tokens:
    generated.append(advance(generated[-1], slice(None)))

for prompt, tokens, row in zip(PROMPTS, torch.cat(generated, 1), block_table, strict=True):
    print(f"{prompt} -> {tokenizer.decode(tokens)!r}, in pages {row[row >= 0].tolist()}")
