"""Answers "will this help my model?" in one line, from the figures of a report."""

import math
from typing import NamedTuple

from fasterattn._bench.models.report import Report, Result

_LEAST_NOISE = 0.05  # identical runs differ by this much, even when their own rounds agree


class Verdict(NamedTuple):
    outcome: str  # of dense fasterattn: faster, slower, same or unknown
    noise: float | None  # the relative change that does not count; None after one round
    text: str


def verdict(report: Report) -> Verdict:
    own, dense, *others = report.results
    approximate = [row for row in others if not (row.unpad or row.cache)]
    gain = f"{dense.speedup:.2f}x"
    if not math.isfinite(dense.error):
        return Verdict("unknown", None, f"cannot tell: some {report.compared}s are not finite.")
    if len(own.round_seconds) < 2:
        text = f"cannot tell: one round gave {gain}, but shows no noise; use --repeats 3 or more."
        return Verdict("unknown", None, text)

    outcome, noise = _change(own, dense), _noise(own, dense)
    text = {
        "faster": f"yes, fasterattn makes this {gain} as fast",
        "slower": f"no, fasterattn makes this slower ({gain})",
        "same": f"no real gain: {gain} is within the noise of {noise:.0%}",
    }[outcome]
    if outcome != "faster" and len(approximate) < len(others):
        text = f"from attention alone, {text}"
    if outcome == "same" and noise > 2 * _LEAST_NOISE:
        text += ", which is wide, so measure again on an idle machine"
    if outcome == "faster" and dense.speedup > (report.best_speedup or math.inf) * (1 + noise):
        text += ", which is more than attention's share explains, so measure again"
    if report.is_off(dense):
        text += f", and {_difference(report, dense)}"
    for row in (row for row in others if row.unpad):
        is_gain = helps(report, row)
        text += f"; unpad=True {f'gives {row.speedup:.2f}x' if is_gain else 'adds no real gain'}"
        if report.is_off(row):
            text += f", but {_difference(report, row)}"
    for row in (row for row in others if row.cache):
        if helps(report, row):
            dtype = "" if row.cache == report.dtype else f", torch.{row.cache}"
            text += f"; Cache(config{dtype}) gives {row.speedup:.2f}x"
            text += f", {cost(report, row)}" if dtype else ""
    for kind, rows in (
        ("rounding", [row for row in approximate if row.top_k is None]),
        ("top-k", [row for row in approximate if row.top_k is not None]),
    ):
        gaining = [row for row in rows if helps(report, row)]
        if gaining:
            best = min(gaining, key=lambda row: row.seconds)
            setting = best.setting if best.top_k else f'precision="{best.precision}"'
            text += f"; {setting} gives {best.speedup:.2f}x, {cost(report, best)}"
        elif rows:
            text += f"; {kind} adds no real gain"
    return Verdict(outcome, noise, text + ".")


def is_unclear(report: Report, row: Result) -> bool:
    """Whether it shows a gain that only wide noise keeps from counting."""
    own = report.results[0]
    return _change(own, row) == "same" and row.speedup > 1 + 2 * _LEAST_NOISE


def helps(report: Report, row: Result) -> bool:
    """Whether it beats, beyond the noise, each exact row that asks less of the user."""
    own, dense, *others = report.results
    rivals = [own] if row is own or row is dense else [own, dense]
    if row.cache and not report.is_exact(row):
        rivals += [other for other in others if other.cache == report.dtype]
    return all(_change(rival, row) == "faster" for rival in rivals)


def _difference(report: Report, row: Result) -> str:
    text = f"its {report.compared}s differ by up to {row.error:.2g}"
    if row.gradient_error is None:
        return text
    return f"{text} and its gradients by {row.gradient_error:.2g} of their norm"


def _noise(*results: Result) -> float:
    """The widest spread of rounds. The slowest quarter is left out, or more would mean wider."""
    rounds = [sorted(result.round_seconds) for result in results]
    return max(_LEAST_NOISE, *(each[-1 - len(each) // 4] / each[0] - 1 for each in rounds))


def _change(before: Result, after: Result) -> str:
    margin = 1 + _noise(before, after)
    if before.seconds > after.seconds * margin:
        return "faster"
    return "slower" if after.seconds > before.seconds * margin else "same"


def cost(report: Report, row: Result) -> str:
    """What an approximation does to the results."""
    if report.synthetic:
        return "at a cost in quality that synthetic input cannot show"
    costs = []
    if row.agreement is not None and report.choices:
        changed = round((1 - row.agreement) * report.choices)
        costs.append(f"{changed:,} of {report.choices:,} first choices changed")
    if row.perplexity is not None:
        costs.append(f"perplexity {row.perplexity:,.2f} for {report.results[0].perplexity:,.2f}")
    elif row.least_cosine is not None:
        costs.append(f"a least cosine of {row.least_cosine:.5f}")
    else:
        costs.append(f"{report.compared}s off by up to {row.error:.2g} in {report.largest:.3g}")
    return "with " + " and ".join(costs)
