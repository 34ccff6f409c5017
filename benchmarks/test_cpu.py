"""The registry's CPU cases under pytest-benchmark. A wrong result fails; a slow one never does.

pytest-benchmark times fasterattn. Before each of its rounds every contender is timed in turn, so
that they see the same machine; those times give the ratios, and are stored in `extra_info`.
"""

import pytest

from fasterattn._bench.cases.suites import SUITES
from fasterattn._bench.harness.case import OURS
from fasterattn._bench.harness.runner import Trial

SECONDS_EACH = {"sweep": 2, "scaling": 2, "mkl": 5}  # or else 3

# Whole models are left to the command. Under pytest's deep stack, their calls cross the end of a
# chunk of CPython's frames, which is mapped and freed each time: up to 40% of a decoding step.
CASES = [
    pytest.param(suite, case, id=f"{suite}-{case.name}")
    for suite, cases in SUITES.items()
    if suite != "quick" and not suite.endswith("models")
    for case in cases
    if not case.for_gpu
]


@pytest.mark.parametrize(("suite", "case"), CASES)
def test_case(benchmark, results, suite, case):
    trial = Trial(case)
    benchmark.group = suite
    rounds = trial.rounds_within(SECONDS_EACH.get(suite, 3))
    benchmark.pedantic(trial.contest.contenders[OURS], setup=trial.run_round, rounds=rounds)
    benchmark.extra_info["contenders"] = trial.results()
    results += trial.results()
