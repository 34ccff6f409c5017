"""What a reader must know before trusting a run of `fasterattn bench`."""

from fasterattn._bench.cases.calls import CallCase
from fasterattn._bench.harness import mkl, processor
from fasterattn._bench.harness.baseline import Baseline
from fasterattn._bench.harness.case import Case
from fasterattn._bench.harness.environment import environment
from fasterattn._bench.harness.load import MOST_LOAD
from fasterattn._bench.harness.report import Result
from fasterattn._bench.peers.optional import missing_package


def on_run(cases: list[Case], results: list[Result], baseline: Baseline | None) -> list[str]:
    on_cpu = [result for result in results if result["device"] == "cpu"]
    found = _on_processor(cases, on_cpu) if on_cpu else []
    return found + (_on_baseline(cases, on_cpu, baseline) if baseline else [])


def _on_processor(cases: list[Case], results: list[Result]) -> list[str]:
    found = []
    states = {result["mkl"] for result in results}
    if mkl.HELD_BACK in states:
        rows = "Except in the MKL rows, torch" if mkl.AT_ITS_BEST in states else "torch"
        found.append(
            f"{rows} is as installed. On AMD that holds its MKL back, which flatters fasterattn: "
            "torch at its best is missing here. Add --best-mkl to time it."
        )
    elif mkl.AT_ITS_BEST in states and processor.is_amd():
        found.append("torch's MKL is at its best, which on AMD is faster than torch as installed.")
    if (load := max(result["load"] or 0 for result in results)) > MOST_LOAD:
        found.append(
            f"Other processes took up to {load:.0%} of the cores, which moves ratios: measure "
            "again when the machine is quiet."
        )
    if processor.has_amx():
        found.append("This processor has AMX, which fasterattn lacks: torch may win in bfloat16.")
    wanted = {name for case in cases if isinstance(case, CallCase) for name in case.peers}
    if missing := sorted(filter(None, map(missing_package, wanted))):
        found.append(f"Some peers took no part, as these are not installed: {', '.join(missing)}.")
    return found


def _on_baseline(cases: list[Case], on_cpu: list[Result], baseline: Baseline) -> list[str]:
    found = []
    if differences := baseline.differences(environment()):
        found.append(f"Ratios also move for these reasons: {'; '.join(differences)}.")
    if on_cpu and processor.is_amd() and mkl.state() and not baseline.records_mkl:
        found.append("The baseline does not say whether MKL was at its best, which moves ratios.")
    if count := baseline.not_among(cases):
        found.append(f"Cases of the baseline that were not run: {count}.")
    return found
