"""Compares a run with an earlier one.

Times move with whatever else the machine does. Our ratio to a peer that was timed in the same
rounds moves far less, so that is what is judged.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.table import Table

from fasterattn._bench.case import OURS, Case, describe_size
from fasterattn._bench.mkl import AT_ITS_BEST
from fasterattn._bench.report import Result, describe_time
from fasterattn._core import bench_results
from fasterattn._core.bench_results import Record

# Half way, as a ratio, between no change and the 25% that must be caught.
NOTICED_FACTOR = 1.25**0.5
_DOUBTFUL_FACTOR = NOTICED_FACTOR**0.5
SLOWER, FASTER, SAME = JUDGED = "slower", "faster", "same"
_MOVES_RATIOS = ("processor", "gpu", "threads", "torch", "instruction set", "torch instruction set")


class Change(NamedTuple):
    case: str  # as the table prints it
    verdict: str  # SLOWER, FASTER, SAME, or why the case cannot be judged
    peer: str | None = None
    speedup_before: float | None = None
    speedup: float | None = None
    seconds_before: float | None = None
    seconds: float | None = None

    @property
    def is_doubtful(self) -> bool:
        if not (self.speedup_before and self.speedup):
            return False
        return self.verdict != SAME or self.speedup_before / self.speedup > _DOUBTFUL_FACTOR


class Baseline:
    def __init__(self, name: str) -> None:
        """Raises OSError or ValueError if that file is not a benchmark's results."""
        self.name = name
        self._environment, records = bench_results.read(name)
        self.records_mkl = all("mkl" in record for record in records)
        self._cases: dict[str, dict[str, Record]] = defaultdict(dict)
        for record in records:
            if record["contender"] in (case := self._cases[_title(record)]):
                raise ValueError(f"{name} has {_title(record)} twice, for {record['contender']}")
            case[record["contender"]] = record

    def contenders(self, case: Case) -> Iterable[str]:
        return self._cases.get(case.title, {}).keys()

    def had_best_mkl(self, case: Case) -> bool:
        return self._cases.get(case.title, {}).get(OURS, {}).get("mkl") == AT_ITS_BEST

    def not_among(self, cases: Iterable[Case]) -> int:
        return len(self._cases.keys() - {case.title for case in cases})

    def differences(self, environment: Mapping[str, Any]) -> list[str]:
        return [
            f"{fact} was {self._environment[fact]}, and is {environment[fact]}"
            for fact in _MOVES_RATIOS
            if self._environment.get(fact, environment[fact]) != environment[fact]
        ]

    def settle(self, measure: Callable[[], list[Result] | None]) -> list[Result] | None:
        """One case's results. A change, or half a slowdown, is measured again until two runs agree;
        if three all differ, the middle one counts. A run that fails ends it."""
        runs: dict[str, list[Result]] = {}
        while found := measure():
            change = self.change(found)
            if change.verdict in runs or not (runs or change.is_doubtful):
                break
            runs[change.verdict] = found
            if runs.keys() >= set(JUDGED):
                return runs[SAME]
        return found

    def change(self, results: Sequence[Record]) -> Change:
        """`results` are one case's, ours first."""
        ours, title = results[0], _title(results[0])
        before = self._cases.get(title, {})
        if OURS not in before:
            return Change(title, "not in the baseline")
        times = {"seconds_before": before[OURS]["seconds"], "seconds": ours["seconds"]}
        if obstacle := _obstacle(before[OURS], ours):
            return Change(title, obstacle, **times)
        shared = [result for result in results[1:] if result["contender"] in before]
        if not shared:
            return Change(title, "no peer in both runs", **times)
        peer = min(shared, key=_unfitness)
        earlier = before[peer["contender"]]["seconds"] / before[OURS]["seconds"]
        now = peer["seconds"] / ours["seconds"]
        noticed = max(earlier / now, now / earlier) > NOTICED_FACTOR
        verdict = SAME if not noticed else SLOWER if now < earlier else FASTER
        return Change(title, verdict, peer["contender"], earlier, now, **times)


def _title(record: Record) -> str:
    return f"{record['family']} {describe_size(record['shape'], record['keys'])}"


def _obstacle(before: Record, now: Record) -> str | None:
    device = str(before.get("device", "cpu")).partition(":")[0]
    if device != now["device"].partition(":")[0]:
        return f"was on {device}"
    if before["dtype"] != now["dtype"]:
        return f"was in {before['dtype']}"
    if before.get("mkl") not in (None, now["mkl"]):
        return f"MKL was {before['mkl']}"
    return None


def _unfitness(peer: Record) -> tuple[bool, bool, float]:
    """As a yardstick. Our own kernels would slow down along with the case. SDPA shares our threads
    and allocates little, so it is the steadiest."""
    name = peer["contender"]
    return name.startswith(OURS), not name.startswith("sdpa"), peer["seconds"]


def to_table(changes: list[Change]) -> Table:
    table = Table(
        box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, caption_justify="left",
        caption="Change: in our time over the peer's. Times themselves are not judged.",
    )  # fmt: skip
    table.add_column("case [B,H,L,E]", overflow="fold")
    table.add_column("peer", no_wrap=True)
    for heading in ("time\nbefore", "time\nnow", "speed-up\nbefore", "speed-up\nnow", "change"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("verdict")
    for change in changes:
        times = (change.seconds_before, change.seconds)
        cells = [describe_time(seconds) if seconds else "" for seconds in times]
        if (before := change.speedup_before) and (now := change.speedup):
            cells += [f"{before:.2f}x", f"{now:.2f}x", f"{before / now - 1:+.0%}"]
        else:
            cells += [""] * 3
        verdict = "REGRESSION" if change.verdict == SLOWER else change.verdict
        table.add_row(change.case, change.peer or "", *cells, verdict)
    return table
