"""Compiles the kernels of named cases for a chip, and prints what each uses as a line of JSON.

python tests/gpu/compile_cases.py sm_90 plain/bfloat16/128 top_64/float16/64:_screen
"""

import json
import sys
from unittest import mock

import torch
from stand_in_driver import StandInDriver, interior_loop, resources

from fasterattn import SparseMask
from fasterattn._core.cache_step import Step
from fasterattn._core.quantised import stored_as
from fasterattn._functional.normalise import Cache, describe
from fasterattn.kernels import attention, cache_step
from fasterattn.kernels.arguments import Spec
from fasterattn.kernels.program import Launch, forget_programs
from fasterattn.testing import _verify

LOOPING = ("_attend", "query_grad", "key_grad", "listed_grad")


def _everything(length):
    return {
        "mask": torch.ones(length, length, dtype=torch.bool),
        "bias": torch.empty(1, 4, length, length),
        "window": (100, 0),
        "softcap": 30.0,
        "alibi_slopes": torch.empty(4),
        "sinks": torch.empty(4),
        "dropout_p": 0.1,
        "top_k": 8,
    }


def _indices(length, heads=4):
    return {"indices": torch.empty(2, heads, length, 64, dtype=torch.int32)}


def _cache(entries):
    table, ranges = (torch.empty(2, width, dtype=torch.int32) for width in (entries, 2))
    return {"cache": Cache(table, ranges), "causal": True}


# Causal and window attention run the same compiled kernels as plain attention.
OPTIONS = {
    "plain": lambda length: {},
    "causal": lambda length: {"causal": True},
    "padding": lambda length: {"mask": torch.ones(2, 1, 1, length, dtype=torch.bool)},
    "row_mask": lambda length: {"mask": torch.ones(length, 1, dtype=torch.bool)},
    "mask": lambda length: {"mask": torch.ones(length, length, dtype=torch.bool)},
    "sparse": lambda length: {"mask": SparseMask.longformer(length, 64)},
    "bias": lambda length: {"bias": torch.empty(1, 4, length, length).bfloat16()},
    "row_bias": lambda length: {"bias": torch.empty(2, 1, 1, length)},
    "packed": lambda length: {"cu_seqlens": (torch.tensor([0, 9, length]),) * 2, "causal": True},
    "top_k": lambda length: {"top_k": 8},
    "top_64": lambda length: {"top_k": 64},
    "top_128": lambda length: {"top_k": 128},
    "large_k": lambda length: {"top_k": 129},
    "indices": _indices,
    "shared_indices": lambda length: _indices(length, heads=2) | {"index_block_size": 16},
    "everything": _everything,
    "indices_everything": lambda length: _everything(length) | _indices(length),
    "top_k_indices": lambda length: {"top_k": 64},
    "weights": _everything,
    "decode": lambda length: {"causal": True, "query_offset": length - 1},
    "decode_everything": lambda length: _everything(length) | {"query_offset": length - 1},
    "packed_slopes": lambda length: OPTIONS["packed"](length) | {"alibi_slopes": torch.empty(2, 4)},
    "cache": lambda length: _cache(1),
    "paged": lambda length: _cache(length // 16),
    "paged_top_k": lambda length: _cache(length // 16) | {"top_k": 64},
    "paged_by_48": lambda length: _cache(length // 48),
    "decode_paged": lambda length: _cache(length // 16),
    "decode_step": lambda length: _cache(length // 16),
    "decode_paged_top_k": lambda length: _cache(length // 16) | {"top_k": 64},
}


def run(case, length=1024):
    """Launches the kernels of `options/dtype/head size`, on tensors that are never touched."""
    name, dtypes, head_size = case.split("/")
    dtype, _, stored = dtypes.partition("+")  # the second is that of a narrower cache
    options, decoding = OPTIONS[name](length), name.startswith("decode")
    batch = 1 if "cu_seqlens" in options else 2
    query = torch.empty(batch, 4, length, int(head_size), dtype=getattr(torch, dtype))
    key = torch.empty_like(query[:, :2])
    if decoding:
        query = query[:, :, :1].contiguous()
        options |= {n: options[n][..., :1, :] for n in ("mask", "bias") if n in options}
    if "cache" in options:
        entries = options["cache"].page_table.shape[1]
        pages = query.new_empty(2 * entries, length // entries, 2, query.shape[3]).transpose(1, 2)
        pages = stored_as(pages.transpose(1, 2), getattr(torch, stored or dtype)).transpose(1, 2)
        if name == "decode_step":
            prepare_step(query.transpose(1, 2), pages.transpose(1, 2), *options["cache"][:2])
        else:
            attention.forward(describe(query, pages, pages, **options))
        return
    problem = _verify._describe({"query": query, "key": key, "value": key, **options})
    if name == "weights":
        attention.weights(problem._replace(seed=None))
        return
    if name == "top_k_indices":
        attention.top_k_indices(problem)
        return
    _, saved = attention.forward(problem, for_backward=not decoding)
    if saved is not None:
        lse_grad = saved.statistics[:, :, 0] if "sinks" in options else None
        attention.backward(problem, saved, query, lse_grad, "bias" in options)


def prepare_step(query, pages, table, ranges):
    new, angles = query[:, :, :2], query[0, 0, :, ::2]
    step = Step(
        *pages.shape[:2],
        table,
        ranges[:, 0],
        None,
        0,
        pages,
        pages,
        new,
        new,
        query,
        angles,
        angles,
    )
    cache_step.prepare(step, ranges.new_empty(2, 3), query)


def starting_only(names):
    """Other kernels are neither launched nor compiled, unless there are no names.

    One that overflows shared memory is an error here, where a user's call takes fewer stages.
    """
    start = Launch.start_through_triton

    def start_if_named(launch, arguments):
        if not names or launch.kernel.fn.__name__ in names:
            start(launch, arguments)
            stages = launch.compiled.metadata.num_stages
            assert stages == launch.stages, f"{launch.kernel} fits only with {stages} stages"

    return mock.patch.object(Launch, "start_through_triton", start_if_named)


def spec_of(kernel):
    return Spec(*(field.value for field in kernel.src.constants[(2,)]))


def per_score(kernel):
    """What a wholly visible tile costs."""
    rows, keys = spec_of(kernel)[:2]
    loop, scores_each = interior_loop(kernel), rows * keys / (32 * kernel.metadata.num_warps)
    return {
        "tile": f"{rows} x {keys}",
        "instructions": round(len(loop) / scores_each, 2),
        "barriers": loop.count("BAR"),
        "blocking_loads": loop.count("LDG"),
        "copies": loop.count("LDGSTS"),
        "exponentials": round(loop.count("MUFU") / scores_each, 2),
    }


def main(chip, *cases):
    """A case may end in `/length`, and then in `:kernel` for each kernel that is wanted."""
    driver = StandInDriver(chip)
    for case in cases:
        driver.launched.clear()
        call, *wanted = case.split(":")
        name, dtype, head_size, *length = call.split("/")
        forget_programs()
        with starting_only(wanted):
            run(f"{name}/{dtype}/{head_size}", *map(int, length))
        for kernel in dict.fromkeys(driver.launched):
            found = {"case": case, "hash": kernel.hash[:12]} | resources(kernel)
            found["gathers"] = kernel.name in LOOPING and spec_of(kernel).listed > 0
            if kernel.name in LOOPING and chip.startswith(("sm_8", "sm_9", "sm_12")):
                found |= per_score(kernel)
            print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
