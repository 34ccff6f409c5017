"""Run a Hugging Face text model on its own attention and on fasterattn, dense and top-k."""

import argparse
import contextlib
import math
import sys
from importlib import resources
from typing import TYPE_CHECKING

from fasterattn._core import extras
from fasterattn._core.strict_json import to_json
from fasterattn.cli._arguments import positive_count, use_device
from fasterattn.cli._text_file import read_text
from fasterattn.cli.errors import CommandError

if TYPE_CHECKING:
    from fasterattn.cli._comparison import Report

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder"
    )
    parser.add_argument(
        "--text",
        metavar="FILE",
        help="UTF-8 or UTF-16 text; - is stdin (default: a built-in story)",
    )
    parser.add_argument(
        "--top-k",
        type=_counts,
        default=[],
        metavar="K[,K...]",
        help="also try these k, as in 16,64",
    )
    parser.add_argument(
        "--max-tokens", type=positive_count, default=1024, metavar="N",
        help="cut the text at N tokens, or where the model must (default: %(default)s)",
    )  # fmt: skip
    parser.add_argument(
        "--repeats", type=positive_count, default=3, metavar="N",
        help="time each variant N times and report the best (default: %(default)s)",
    )  # fmt: skip
    parser.add_argument(
        "--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU, or else cpu)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def run(arguments: argparse.Namespace) -> int:
    device = use_device(arguments.device)
    if arguments.text is None:
        text = (resources.files("fasterattn.cli") / "story.txt").read_text("utf-8").strip()
    else:
        text = read_text(arguments.text)
    try:
        extras.require("transformers", "huggingface")
    except ImportError as error:
        raise CommandError(str(error)) from None
    from rich.console import Console

    from fasterattn.cli import _comparison, _text_models

    with (
        contextlib.redirect_stdout(sys.stderr),  # standard output holds the report alone
        Console(stderr=True).status("loading the model") as status,
    ):
        task = _text_models.load(arguments.model, text, arguments.max_tokens, device)
        report = _comparison.compare(task, arguments.top_k, arguments.repeats, status.update)
    if not math.isfinite(report.largest):
        print(
            f"The model's own attention gives a {report.compared} of {report.largest}.",
            file=sys.stderr,
        )
    if arguments.json:
        content = report._asdict() | {"results": [row._asdict() for row in report.results]}
        print(to_json({"format_version": FORMAT_VERSION, **content}, indent=2))
    else:
        _print_table(report)
    return 0


def _print_table(report: "Report") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    print(f"{report.model}: {report.kind}, {report.tokens:,} tokens, float32 on {report.device}")
    if report.tokens < report.text_tokens:
        print(f"The text has {report.text_tokens:,} tokens and was cut to {report.tokens:,}.")
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("attention", no_wrap=True)
    own, dense, *sparse = report.results
    # On two lines, so that the figures fit in 80 columns.
    headings = ["time", "speed-up", *["over\ndense"] * bool(sparse), f"{report.compared}\nerror"]
    headings += ["same\ntop-1"] * (own.agreement is not None)
    for heading in headings + ["perplexity"] * (own.perplexity is not None):
        table.add_column(heading, justify="right", overflow="fold")
    for row in report.results:
        cells = [
            row.attention + ("" if row.top_k is None else f" k={row.top_k}"),
            f"{row.seconds * 1e3:,.1f} ms",
            f"{own.seconds / row.seconds:.2f}x",
        ]
        if sparse:
            cells.append("-" if row.top_k is None else f"{dense.seconds / row.seconds:.2f}x")
        cells.append("-" if row is own else f"{row.error:.1e}")
        if row.agreement is not None:
            cells.append("-" if row is own else f"{row.agreement:.1%}")
        if row.perplexity is not None:
            cells.append(f"{row.perplexity:,.2f}")
        table.add_row(*cells)
    Console(highlight=False, markup=False).print(table)
    print(
        f"Time is for the whole model. The error is the largest difference from the first row,\n"
        f"whose largest {report.compared} is {report.largest:.3g}."
        + (f" Perplexity is that of {report.predicted}." if report.predicted else "")
        + ("\nOver dense: the speed-up over fasterattn with no top-k." if sparse else "")
    )


def _counts(text: str) -> list[int]:
    return list(dict.fromkeys(positive_count(part) for part in text.split(",")))
