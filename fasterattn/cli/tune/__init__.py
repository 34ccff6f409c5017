"""Time tile sizes on this GPU, and store the fastest that give right results."""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from fasterattn._bench.errors import CommandError
from fasterattn._bench.harness.environment import environment
from fasterattn._bench.harness.timers import Timer, timer_for
from fasterattn._core.messages import first_line
from fasterattn._core.strict_json import to_json
from fasterattn.cli._arguments import positive_count, use_device
from fasterattn.cli._progress import progress_bar

if TYPE_CHECKING:  # the other commands must start without Triton
    from fasterattn.kernels.tuning import Slot

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cuda", help="cuda or cuda:N (default: cuda)")
    parser.add_argument(
        "--kernels", nargs="+", metavar="NAME",
        help="rows of the table of tiles, such as forward or decode (default: all)",
    )  # fmt: skip
    parser.add_argument(
        "--widths", nargs="+", default=["16-bit"], metavar="WIDTH",
        help="of the operands: 16-bit, 32-bit or both (default: 16-bit)",
    )  # fmt: skip
    parser.add_argument(
        "--head-sizes", nargs="+", type=int, default=[128, 64], metavar="N",
        help="of 64, 128 and 256; each serves the sizes up to it (default: 128 64)",
    )  # fmt: skip
    parser.add_argument(
        "--tries", type=positive_count, default=12, metavar="N",
        help="the most choices to try for one entry (default: %(default)s)",
    )  # fmt: skip
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(arguments: argparse.Namespace) -> int:
    timer = timer_for(use_device(arguments.device))
    if timer.backend != "triton":
        raise CommandError("--device must be a GPU: the CPU kernels have no tiles to tune")
    slots, path = _chosen_slots(arguments), _writable_path()
    results: list[dict[str, Any]] = []
    try:
        with progress_bar(len(slots)) as show:
            for done, slot in enumerate(slots):
                results.append(_tune(slot, timer, arguments.tries, functools.partial(show, done)))
    finally:
        if arguments.json:
            report = {"environment": environment(), "file": str(path), "results": results}
            print(to_json({"format_version": FORMAT_VERSION, **report}, indent=2))
        else:
            _print_table(results, path)
    return 0 if all(result["entry"] for result in results) else 1


def _chosen_slots(arguments: argparse.Namespace) -> list["Slot"]:
    """Those with no stored entry come first, so that a rerun goes on where the last run stopped."""
    from fasterattn.kernels import tuning

    slots = tuning.slots()
    wanted = {
        "--kernels": arguments.kernels,
        "--widths": arguments.widths,
        "--head-sizes": arguments.head_sizes,
    }
    for (flag, values), column in zip(wanted.items(), zip(*slots, strict=True), strict=True):
        for value in values or ():
            if value not in column:
                known = ", ".join(map(str, dict.fromkeys(column)))
                raise CommandError(f"{flag} takes {known}; got {value!r}")
    chosen = [
        slot
        for slot in slots
        if all(
            part in (values or [part]) for part, values in zip(slot, wanted.values(), strict=True)
        )
    ]
    return sorted(chosen, key=tuning.tuned_entries().__contains__)


def _writable_path() -> Path:
    """Tried now, so that a bad folder costs no run."""
    from fasterattn.kernels import tuning, tuning_file

    if tuning.architecture().card is None:
        raise CommandError("Triton's interpreter cannot time tiles; unset TRITON_INTERPRET")
    path = tuning.stored_path()
    try:
        with tuning_file.lock(path):
            return path
    except OSError as error:
        raise _cannot_store(path, error) from None


def _cannot_store(path: Path, error: OSError) -> CommandError:
    return CommandError(
        f"cannot store tiles in {path}: {error.strerror}; FASTERATTN_CACHE_DIR names another folder"
    )


def _tune(slot: "Slot", timer: Timer, tries: int, show: Callable[[str], None]) -> dict[str, Any]:
    from fasterattn.cli.tune.search import Outcome, Search
    from fasterattn.kernels import tuning

    try:
        outcome = Search(slot, timer).run(tries, lambda entry: show(f"{slot} {list(entry)}"))
        failure = "; ".join(dict.fromkeys(outcome.rejected.values()))
    except torch.OutOfMemoryError as error:
        outcome, failure = Outcome(None, None, {}), first_line(error)
    if outcome.winner is None:
        print(f"{slot} was not tuned: {failure}", file=sys.stderr)
    else:
        try:
            tuning.store_entry(slot, outcome.winner)
        except OSError as error:
            raise _cannot_store(tuning.stored_path(), error) from None
    return {
        **slot._asdict(),
        "shipped": tuning.shipped_entry(slot),
        "entry": outcome.winner,
        "speedup": outcome.speedup,
        "rejected": [{"entry": entry, "reason": why} for entry, why in outcome.rejected.items()],
    }


def _print_table(results: list[dict[str, Any]], path: Path) -> None:
    table = Table(
        "kernel", "width", "head size", "rows, keys, warps, stages", "speed-up", "rejected",
        box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, caption_justify="left",
        caption="Speed-up: of a whole call, over the tiles that were in use. "
        "Rejected: choices that were wrong or did not compile.",
    )  # fmt: skip
    for result in results:
        table.add_row(
            *(str(result[field]) for field in ("kernel", "width", "head_size")),
            ", ".join(map(str, result["entry"] or ["not tuned"])),
            f"{result['speedup']:.2f}x" if result["speedup"] else "",
            str(len(result["rejected"])),
        )
    Console(highlight=False).print(table)
    if stored := sum(result["entry"] is not None for result in results):
        print(f"Stored {stored} of {len(results)} in {path}")
