"""Prints a comparison for people."""

from rich import box
from rich.console import Console
from rich.table import Table

from fasterattn._bench.models.report import Report, Result

LEGEND = """\
Time and peak memory are for the whole model; the peak leaves out its weights.
Speed-up and error are against the first row, and over dense is against the second.
"""


def print_report(report: Report) -> None:
    own, dense, *approximate = report.results
    work = f"generating {report.new_tokens:,} tokens" if report.new_tokens else report.mode
    work += ", without the prompt's time" * (report.mode == "decode")
    print(f"{report.model}: {report.kind}, {report.input_size}, {report.dtype} on {report.device}")
    print(f"Mode: {work}, batch {report.batch}.", *report.notes, sep="\n")
    Console(highlight=False, markup=False).print(_table(report))
    print(f"The first row's largest {report.compared} is {report.largest:.3g}.")
    if report.predicted:
        print(f"Perplexity is that of {report.predicted}.")
    if report.choices:
        print(f"Predictions that the same top-1 rests on: {report.choices:,}.")
    if approximate and own.kl_divergence is not None:
        divergences = (f"{row.setting} {row.kl_divergence:.1e}" for row in approximate)
        print(f"Mean KL divergence from the first row: {', '.join(divergences)}.")
    if report.new_tokens:
        counts = (
            f"{row.setting or row.attention} {row.same_tokens}" for row in (dense, *approximate)
        )
        print(f"Same tokens, of {own.same_tokens} generated: {', '.join(counts)}.")
    if cached := [row for row in approximate if row.cache and row.cache_bytes and own.cache_bytes]:
        sizes = (
            f"{row.cache or 'own'} {(row.cache_bytes or 0) / 2**20:,.1f}" for row in (own, *cached)
        )
        print(f"MB in the cache after the prompt: {', '.join(sizes)}.")
    if report.mode == "train":
        errors = (f"{_name(row)} {row.gradient_error:.1e}" for row in (dense, *approximate))
        print(f"Relative gradient error, with dropout off: {', '.join(errors)}.")
    known = report.attention_share is not None
    share = f"{report.attention_share:.1%}" if known else "unknown"
    best = f"{report.best_speedup:.2f}x" if known else "unknown"
    print(f"\nAttention's share of the time: {share}")
    print(f"Best gain that this allows: {best}")
    print(f"Gain measured: {dense.speedup:.2f}x")


def _table(report: Report) -> Table:
    own, dense, *approximate = report.results
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("attention", no_wrap=True)
    # On two lines, so that the figures fit in 80 columns.
    headings = ["time", "speed-\nup", *["over\ndense"] * bool(approximate), "peak\nMB"]
    headings += [report.compared.replace(" ", "\n") + "\nerror"]
    headings += ["same\ntop-1"] * (own.agreement is not None)
    headings += ["least\ncosine"] * (own.least_cosine is not None)
    for heading in headings + ["perplexity"] * (own.perplexity is not None):
        table.add_column(heading, justify="right", overflow="fold", no_wrap=heading == "time")
    for row in report.results:
        cells = [
            row.setting if row.cache or row.unpad else _name(row),
            f"{row.seconds * 1e3:,.1f} ms",
            f"{row.speedup:.2f}x",
        ]
        if approximate:
            cells.append(f"{dense.seconds / row.seconds:.2f}x" if row.setting else "-")
        cells.append("-" if row.peak_bytes is None else f"{row.peak_bytes / 2**20:,.0f}")
        cells.append("-" if row is own else f"{row.error:.1e}")
        if row.agreement is not None:
            cells.append("-" if row is own else f"{row.agreement:.1%}")
        if row.least_cosine is not None:
            cells.append("-" if row is own else f"{row.least_cosine:.5f}")
        if row.perplexity is not None:
            cells.append(f"{row.perplexity:,.2f}")
        table.add_row(*cells)
    return table


def _name(row: Result) -> str:
    return f"{row.attention} {row.setting}".rstrip()
