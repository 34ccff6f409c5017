"""The lines of code that the reports call for. An approximation is left for the user to choose."""

from fasterattn._bench.models.report import Report, Result
from fasterattn.cli.compare.verdict import cost, helps, is_unclear, verdict


def code(reports: list[Report]) -> str | None:
    """None if nothing helps, or if the reports cannot be trusted."""
    if doubt(reports):
        return None
    gains = [(report, row) for report in reports for row in report.results if helps(report, row)]
    exact = [(report, row) for report, row in gains if report.is_exact(row)]
    approximate = [(report, row) for report, row in gains if not report.is_exact(row)]
    if not gains:
        return None
    unpad = any(row.unpad for _, row in exact)
    lines = ["import torch"] * any(row.cache for _, row in approximate) + ["import fasterattn", ""]
    if exact:
        lines += [f"# {_gain(report, _converted(report, unpad))}" for report in reports]
        lines.append(_call(None, unpad))
    for report, row in (pair for pair in exact if pair[1].cache):
        lines += [f"# {_gain(report, row)}, on a new cache for each call", _generate("")]
    if approximate:
        opening = "Faster still" if exact else "Nothing exact helps. These do"
        lines += [*[""] * bool(exact), f"# {opening}, at a cost in quality:"]
    for report, row in approximate:
        calls = [_call(row, unpad)] * (not row.cache or not exact)
        calls += [_generate(f", torch.{row.cache}")] * bool(row.cache)
        lines += [f"# {_gain(report, row)}, {cost(report, row)}", *(f"#   {x}" for x in calls)]
    return "\n".join(lines)


def doubt(reports: list[Report]) -> str | None:
    """Why there can be no advice."""
    for report in reports:
        if (answer := verdict(report)).outcome == "unknown":
            return answer.text
        if any(report.is_off(row) for row in report.results if report.is_exact(row)):
            return f"its {report.compared}s differ from the model's own by more than rounding."
    rows = [(report, row) for report in reports for row in report.results]
    if any(is_unclear(*each) for each in rows) and not any(helps(*each) for each in rows):
        return "cannot tell: the gains are within wide noise, so measure again on an idle machine."
    return None


def _converted(report: Report, unpad: bool) -> Result:
    return next((row for row in report.results if row.unpad and unpad), report.results[1])


def _gain(report: Report, row: Result) -> str:
    work = f"generating {report.new_tokens:,} tokens after" if report.new_tokens else "on"
    is_noise = verdict(report).outcome == "same" and not helps(report, row)
    return f"{'No real change' if is_noise else f'{row.speedup:.2f}x'} {work} {report.input_size}"


def _call(row: Result | None, unpad: bool) -> str:
    keywords = ["unpad=True"] * unpad
    if row and row.precision != "highest":
        keywords.append(f'precision="{row.precision}"')
    if row and row.top_k:
        keywords.append(f"top_k={row.top_k}")
    return f"fasterattn.convert({', '.join(['model', *keywords])})"


def _generate(dtype: str) -> str:
    from transformers import GenerationMixin

    from fasterattn._bench.models.modes import cache_keyword

    keyword = cache_keyword(GenerationMixin.prepare_inputs_for_generation)
    cache = f"fasterattn.huggingface.Cache(model.config{dtype})"
    return f"output = model.generate(**inputs, {keyword}={cache})"
