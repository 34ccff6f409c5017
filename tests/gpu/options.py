"""Options that between them take each way of walking the keys."""

import torch
from support.inputs import offsets


def options_of(name, queries, keys):
    return {
        "window": {"window": (21, 3), "query_offset": keys - queries, "dropout_p": 0.2},
        "mask": {"mask": torch.rand(queries, keys) < 0.5, "bias": torch.randn(queries, keys)},
        "padding": {"mask": torch.arange(keys) < 50, "bias": torch.randn(keys)},
        "packed": {"cu_seqlens": (offsets(30, 0, queries - 33), offsets(7, 5, keys - 13))},
    }[name]
