"""Compares a run with an earlier one.

Times move with whatever else the machine does. A speed-up over a control that was timed in the same
rounds moves far less, so that is what is judged, and only where the noise cannot explain it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.table import Table

from fasterattn._bench.harness.case import OURS, Case, describe_size, is_users
from fasterattn._bench.harness.load import MOST_LOAD
from fasterattn._bench.harness.mkl import AT_ITS_BEST
from fasterattn._bench.harness.report import Result, control_among, describe_time
from fasterattn._core import bench_results
from fasterattn._core.bench_results import Record

_CAUGHT_FACTOR = 1.25  # a slowdown that must not pass
NOTICED_FACTOR = _CAUGHT_FACTOR**0.5  # half way there
_DOUBTFUL_FACTOR = NOTICED_FACTOR**0.5
SLOWER, FASTER, SAME = JUDGED = "slower", "faster", "same"
TOO_NOISY = "too noisy to tell"
_MOST_RUNS = 3
_BEYOND_LOAD_FACTOR = 2.0  # a busy process on one core of two moved speed-ups by up to 1.4 times
_MOVES_RATIOS = ("processor", "gpu", "threads", "torch", "instruction set", "torch instruction set")


class Change(NamedTuple):
    case: str  # as the table prints it
    verdict: str  # SLOWER, FASTER, SAME, TOO_NOISY, or why the case cannot be judged
    peer: str | None = None  # the control
    speedup_before: float | None = None
    speedup: float | None = None
    seconds_before: float | None = None
    seconds: float | None = None
    contender: str = OURS  # what is judged
    reason: str | None = None  # why it is too noisy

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

    def settle(
        self, measure: Callable[[], list[Result] | None]
    ) -> tuple[list[Result] | None, Change | None]:
        """One case. A doubtful change is measured again until two runs agree, or one fails."""
        verdicts: list[str] = []
        while found := measure():
            change = self._change(found)
            if change.verdict in verdicts or not (verdicts or change.is_doubtful):
                return found, change
            verdicts.append(change.verdict)
            if len(verdicts) == _MOST_RUNS:
                return found, change._replace(verdict=TOO_NOISY, reason="three runs disagreed")
        return found, None

    def _change(self, results: Sequence[Record]) -> Change:
        """`results` are one case's, ours first. A user's function is judged in place of ours."""
        now = {result["contender"]: result for result in results}
        title, name = _title(results[0]), next(filter(is_users, now), OURS)
        before = self._cases.get(title, {})
        if name == OURS and (function := next(filter(is_users, before), None)):
            return Change(title, f"the baseline is of --function {function}")
        if not {name, OURS} <= before.keys():
            return Change(title, "not in the baseline", contender=name)
        timed = Change(
            title, "", None, None, None, before[name]["seconds"], now[name]["seconds"], name
        )
        if obstacle := _obstacle(before[OURS], now[OURS]):
            return timed._replace(verdict=obstacle)
        control = control_among([x for x in results if x["contender"] in before])
        if control is None:
            return timed._replace(verdict="no peer in both runs")
        peer = control["contender"]
        earlier, later = (run[peer]["seconds"] / run[name]["seconds"] for run in (before, now))
        factor = max(earlier / later, later / earlier)
        verdict = SAME if factor <= NOTICED_FACTOR else SLOWER if later < earlier else FASTER
        reason = _noisiness(before, now, name, peer, factor)
        return timed._replace(
            verdict=TOO_NOISY if reason else verdict, peer=peer, speedup_before=earlier,
            speedup=later, reason=reason,
        )  # fmt: skip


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


def _noisiness(
    before: Mapping[str, Record], now: Mapping[str, Record], name: str, peer: str, factor: float
) -> str | None:
    """Why a change by `factor` in the speed-up of `name` over `peer` proves nothing, if so."""
    is_noticed = factor > NOTICED_FACTOR
    for run, records in (("the baseline", before), ("this run", now)):
        if (load := records[OURS].get("load") or 0) > MOST_LOAD and factor < _BEYOND_LOAD_FACTOR:
            return f"other processes took {load:.0%} of the cores in {run}"
        noise = max(records[each].get("noise") or 0 for each in (name, peer))
        if 1 + noise > (factor / _DOUBTFUL_FACTOR if is_noticed else _CAUGHT_FACTOR / factor):
            return f"a best time stood {noise:.0%} apart from the next ones in {run}"
    # Load that the system does not show, as from another guest on the same core, shows here.
    drift = now[peer]["seconds"] / before[peer]["seconds"]
    if is_noticed and factor < max(drift, 1 / drift) ** 0.5:
        return f"the control itself took {drift:.2f} times as long as before"
    return None


def to_table(changes: list[Change]) -> Table:
    table = Table(
        box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, caption_justify="left",
        caption="Speed-up: over the control. Change: that now over that before. Times themselves "
        "are not judged.",
    )  # fmt: skip
    table.add_column("case [B,H,L,E]", overflow="fold")
    table.add_column("control", no_wrap=True)
    for heading in ("time\nbefore", "time\nnow", "speed-up\nbefore", "speed-up\nnow", "change"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("verdict")
    for change in changes:
        times = (change.seconds_before, change.seconds)
        cells = [describe_time(seconds) if seconds else "" for seconds in times]
        if (before := change.speedup_before) and (now := change.speedup):
            cells += [f"{before:.2f}x", f"{now:.2f}x", f"{now / before:.2f}x"]
        else:
            cells += [""] * 3
        title = change.case + ("" if change.contender == OURS else f"\n{change.contender}")
        verdict = "REGRESSION" if change.verdict == SLOWER else change.verdict
        table.add_row(title, change.peer or "", *cells, verdict)
    return table
