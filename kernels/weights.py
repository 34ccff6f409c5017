"""The weights themselves, from the statistics of a forward pass."""

import triton
import triton.language as tl

from fasterattn.kernels import softmax
from fasterattn.kernels.arguments import Call, Region, View, decode_region
from fasterattn.kernels.blocks import own_rows
from fasterattn.kernels.memory import line_pointers, load_tile, store
from fasterattn.kernels.scores import score
from fasterattn.kernels.walk import key_walks, own_share, tile_at


@triton.jit
def write_weights(call: Call, encoded: Region, spec: tl.constexpr, result: View) -> None:
    """Writes the tiles that are not skipped. Rows of `result` are contiguous."""
    region = decode_region(encoded)
    area, rows = own_rows(call, region, spec)
    query = load_tile(call.query, rows)
    normaliser, _row_sum = softmax.restore(call, region, rows, spec)
    lines = line_pointers(result, rows.batch, rows.heads, rows.index)

    walk = own_share(key_walks(call, region, area, rows, True, spec)[1])
    for step in range(walk.first, walk.stop):
        tile = tile_at(call, region, area, rows, walk, step, spec)
        keys = tile.keys
        scores, _ = score(call, region, tile, (query, load_tile(call.key, keys)), True, spec)
        inside = rows.valid[:, None] & (keys.index < result.width)[None, :]
        weights = softmax.weights_of(call, scores, normaliser, spec)
        store(lines[:, None] + keys.index[None, :], weights, inside, False)
