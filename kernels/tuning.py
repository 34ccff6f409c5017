"""What is known of the GPU in use, and its table of tile sizes.

`tiles.json` has a table for each architecture: kernel, then operand width, then one
`[rows, keys, warps, stages]` for each of HEAD_SIZES. `benchmarks/gpu/tune.py` rewrites it.
"""

import functools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import triton

from fasterattn._problem import TILE

TABLE_PATH = Path(__file__).with_name("tiles.json")
HEAD_SIZES = (64, 128, 256)  # a head uses the entry of the first that holds it
INTERPRETED = bool(triton.knobs.runtime.interpret)


class Entry(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


class Architecture(NamedTuple):
    name: str  # of its table
    processors: int
    exact_products: str  # the fastest `input_precision` that keeps float32's accuracy
    fast_products: str  # the one to use if torch allows TF32
    rows_ranked_together: int = 1


# The interpreter pays for each operation and not for each element, so it ranks many rows at once.
_INTERPRETER = Architecture("sm_90", 2, "tf32x3", "tf32", rows_ranked_together=128)


def architecture() -> Architecture:
    """Of the current device."""
    if INTERPRETED:
        return _INTERPRETER
    return _architecture_of(triton.runtime.driver.active.get_current_device())


@functools.cache
def _architecture_of(device: Any) -> Architecture:
    driver = triton.runtime.driver.active
    target, properties = driver.get_current_target(), driver.utils.get_device_properties(device)
    processors = properties["multiprocessor_count"]
    if target.backend == "hip":
        fast = "tf32" if target.arch == "gfx942" else "ieee"  # Triton refuses it on the others
        return Architecture("gfx942", processors, "ieee", fast)
    # sm_86 has the least shared memory of the NVIDIA tables, so it serves the unlisted chips.
    name = f"sm_{target.arch}" if f"sm_{target.arch}" in tables() else "sm_86"
    return Architecture(name, processors, "tf32x3", "tf32")


@functools.cache
def tables() -> dict[str, dict[str, dict[str, list[list[int]]]]]:
    return json.loads(TABLE_PATH.read_text())


def write_tables(path: Path) -> None:
    """Saves `tables()`, with a line for each kernel and operand width."""
    text = json.dumps(tables(), indent=2)
    path.write_text(re.sub(r"\[[\d\s,\[\]]*\]", lambda row: str(json.loads(row[0])), text) + "\n")


def suits(kernel: str, entry: Entry) -> bool:
    """Whether `kernel` is right with these tiles. They may still be too large for the chip."""
    # A mask's lists and the selection's words each cover TILE lanes, written 32 keys at a time.
    most = 256 if kernel in ("forward", "query_grad", "key_grad") else TILE
    least_keys = 32 if kernel in ("scores", "decode") else 16
    fits = 16 <= entry.rows <= most and least_keys <= entry.keys <= most
    return fits and 2 <= entry.warps <= 16 and entry.stages >= 1


def entry(kernel: str, element_bytes: int, head_size: int) -> Entry:
    column = sum(head_size > size for size in HEAD_SIZES)
    return Entry(*tables()[architecture().name][kernel][f"{8 * element_bytes}-bit"][column])
