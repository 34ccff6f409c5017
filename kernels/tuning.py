"""What is known of the GPU in use, and its table of tile sizes.

`tiles.json` has a table for each architecture: kernel, then operand width, then one
`[rows, keys, warps, stages]` for each of HEAD_SIZES. Entries that `fasterattn tune` has stored
for the card take the place of the table's.
"""

import functools
import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from fasterattn._core.problem import TILE
from fasterattn.kernels import tuning_file

TABLE_PATH = Path(__file__).with_name("tiles.json")
HEAD_SIZES = (64, 128, 256)  # a head uses the entry of the first that holds it
_MOST_STAGES = 8  # a launch that overflows shared memory compiles each shallower pipeline in turn
# A table, the major compute capabilities that multiply as its chip does, and the shared memory that
# one program may use there.
_NVIDIA_TABLES = (
    ("sm_100", (10, 11), 227 * 1024),  # tcgen05
    ("sm_90", (9,), 227 * 1024),  # wgmma
    ("sm_80", (8, 12), 163 * 1024),  # mma.sync
)
INTERPRETED = bool(triton.knobs.runtime.interpret)


class Entry(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


class Slot(NamedTuple):
    """The place of one entry in a table."""

    kernel: str
    width: str  # "16-bit" or "32-bit"
    head_size: int  # one of HEAD_SIZES

    def __str__(self) -> str:
        return "/".join(map(str, self))


class Architecture(NamedTuple):
    name: str  # of its table
    processors: int
    exact_products: str  # the fastest `input_precision` that keeps float32's accuracy
    fast_products: str  # the one to use if torch allows TF32
    rows_ranked_together: int = 1
    listed_keys_factor: int = 1  # times the table's key lanes, in a tile of listed keys
    has_warp_products: bool = False  # NVIDIA's mma.sync, in which each warp multiplies alone
    card: str | None = None  # the product's name; None if there is no real one


# The interpreter pays for each operation and not for each element, so it takes many at once.
_INTERPRETER = Architecture(
    "sm_90", 2, "tf32x3", "tf32", rows_ranked_together=128, listed_keys_factor=8
)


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
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    if target.backend == "hip":
        fast = "tf32" if target.arch == "gfx942" else "ieee"  # Triton refuses it on the others
        return Architecture("gfx942", processors, "ieee", fast, card=card)
    name = _nvidia_table(target.arch // 10, properties["max_shared_mem"])
    by_warp = name in ("sm_80", "sm_86")
    return Architecture(name, processors, "tf32x3", "tf32", has_warp_products=by_warp, card=card)


def _nvidia_table(major: int, shared_bytes: int) -> str:
    """The first that was made for this chip's matrix instructions, and for no more memory."""
    for name, majors, least_bytes in _NVIDIA_TABLES:
        if major in majors and shared_bytes >= least_bytes:
            return name
    return "sm_86"  # the smallest tiles, and products that every chip has


@functools.cache
def tables() -> dict[str, dict[str, dict[str, list[list[int]]]]]:
    return json.loads(TABLE_PATH.read_text())


def slots() -> list[Slot]:
    """Those of the current device's table."""
    table = tables()[architecture().name]
    return [Slot(row, width, size) for row in table for width in table[row] for size in HEAD_SIZES]


def suits(kernel: str, entry: Entry) -> bool:
    """Whether `kernel` is right with these tiles. They may still be too large for the chip."""
    # A mask's lists and the selection's words each cover TILE lanes, written 32 keys at a time.
    most = 256 if kernel in ("forward", "query_grad", "key_grad") else TILE
    least_keys = 32 if kernel in ("scores", "screen", "decode") else 16
    fits = 16 <= entry.rows <= most and least_keys <= entry.keys <= most
    if kernel.startswith("listed_"):  # each row needs a key lane of its own
        fits = 16 <= entry.rows <= TILE and entry.rows <= entry.keys <= 256
    powers_of_two = all(number.bit_count() == 1 for number in entry[:3])
    return fits and powers_of_two and 2 <= entry.warps <= 16 and 1 <= entry.stages <= _MOST_STAGES


def entry(kernel: str, element_bytes: int, head_size: int) -> Entry:
    column = sum(head_size > size for size in HEAD_SIZES)
    slot = Slot(kernel, f"{8 * element_bytes}-bit", HEAD_SIZES[column])
    return tuned_entries().get(slot) or shipped_entry(slot)


def shipped_entry(slot: Slot) -> Entry:
    row = tables()[architecture().name][slot.kernel][slot.width]
    return Entry(*row[HEAD_SIZES.index(slot.head_size)])


_tuned: dict[str | None, Mapping[Slot, Entry]] = {}  # by card
after_each_change: list[Callable[[], None]] = []  # for what keeps answers of `entry`


def tuned_entries() -> Mapping[Slot, Entry]:
    """Those in force on the current device. Its file is read before the first lookup, once."""
    card = architecture().card
    if card not in _tuned:
        _tuned[card] = {} if card is None else _stored_entries(card)
    return _tuned[card]


def use_entries(entries: Mapping[Slot, Entry]) -> None:
    """Replaces `tuned_entries()`. Nothing else changes what `entry` has once answered."""
    _tuned[architecture().card] = dict(entries)
    for forget in after_each_change:
        forget()


def store_entry(slot: Slot, winner: Entry) -> None:
    """Puts `winner` in force, in this process and in later ones."""
    tuning_file.add(stored_path(), str(slot), list(winner), _can_use)
    use_entries({**tuned_entries(), slot: winner})


def stored_path() -> Path:
    card = architecture().card
    if card is None:
        raise RuntimeError("tiles are stored for a real GPU, and Triton is not running on one")
    return tuning_file.path_for(card)


def describe_entries() -> str:
    if tuned := tuned_entries():
        return f"{len(tuned)} of {len(slots())} entries tuned, from {stored_path()}"
    return f"as shipped for {architecture().name}; `fasterattn tune` times them on this card"


def _stored_entries(card: str) -> dict[Slot, Entry]:
    path = tuning_file.path_for(card)
    try:
        stored = tuning_file.read(path, _can_use)
    except (tuning_file.UnusableFile, OSError) as error:
        warnings.warn(
            f"fasterattn ignores the tuned tiles in {path} and uses its shipped ones: {error}. "
            "Run `fasterattn tune` again, or remove the file",
            stacklevel=2,
        )
        return {}
    return {slot: Entry(*stored[str(slot)]) for slot in slots() if str(slot) in stored}


def _can_use(name: str, numbers: list[int]) -> bool:
    slot = next((slot for slot in slots() if str(slot) == name), None)
    complete = len(numbers) == len(Entry._fields)
    return slot is not None and complete and suits(slot.kernel, Entry(*numbers))
