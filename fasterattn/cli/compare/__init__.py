"""Say whether fasterattn would speed up a Hugging Face text, image or sound model."""

import argparse
import contextlib
import json
import math
import sys
from pathlib import Path
from typing import Any

import torch

from fasterattn._bench.errors import CommandError
from fasterattn._bench.models.report import Report
from fasterattn._bench.models.request import AUDIO_SECONDS, MAX_TOKENS, NEW_TOKENS, TEXTS, Request
from fasterattn._core import extras
from fasterattn._core.settings import EXACT, PRECISIONS, TOLERANCES
from fasterattn._core.strict_json import to_json
from fasterattn.cli._arguments import positive_count, use_device
from fasterattn.cli.compare import advice, table
from fasterattn.cli.compare.verdict import verdict

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "With none of --mode, --unpad, --precision and --top-k, it tries all that applies to the "
        "model but top-k, and ends with the code to paste."
    )
    # fmt: off
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add("--mode", choices=("forward", "generate", "decode", "train"),
        help="time a forward pass, greedy generation, its steps alone, or forward and backward")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32",
        help="of the weights (default: float32)")
    add("--batch", type=positive_count, metavar="N",
        help=f"run N copies of the input (default: 1), or with --unpad N texts (default: {TEXTS})")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU, or else cpu)")
    add("--top-k", type=_counts, default=[], metavar="K[,K...]",
        help="also try these k, as in 16,64")
    add("--precision", type=_precisions, metavar="P[,P]",
        help="also try high, low or both")
    add("--repeats", type=positive_count, default=3, metavar="N",
        help="time each variant N times and report the best (default: %(default)s)")
    add("--json", action="store_true", help="print JSON in place of the table")

    add = parser.add_argument_group("for some models or modes").add_argument
    add("--text", metavar="FILE",
        help="UTF-8 or UTF-16 text; - is stdin (default: a built-in story)")
    add("--unpad", action="store_true",
        help="take each line of the text as one of a padded batch, and also try unpad=True")
    add("--max-tokens", type=positive_count, metavar="N",
        help=f"cut the text at N tokens, or where the model must (default: {MAX_TOKENS})")
    add("--image-size", type=positive_count, metavar="N",
        help="a synthetic image of N x N pixels (default: the model's own size)")
    add("--audio-seconds", type=_seconds, metavar="S",
        help=f"a synthetic sound of S seconds (default: {AUDIO_SECONDS:g}, or the model's window)")
    add("--new-tokens", type=positive_count, metavar="N",
        help=f"with --mode generate or decode, make N tokens (default: {NEW_TOKENS})")
    # fmt: on


def run(arguments: argparse.Namespace) -> int:
    request = _request(arguments)
    try:
        extras.require("transformers", "huggingface")
    except ImportError as error:
        raise CommandError(str(error)) from None
    from rich.console import Console

    from fasterattn._bench.models import loading
    from fasterattn.cli.compare import survey

    tried = [EXACT._replace(precision=precision) for precision in arguments.precision or ()]
    tried += [EXACT._replace(top_k=top_k) for top_k in arguments.top_k]
    is_asked = arguments.mode or arguments.unpad or tried or arguments.precision is not None
    with (
        contextlib.redirect_stdout(sys.stderr),  # standard output holds the report alone
        Console(stderr=True).status("loading the model") as status,
        loading.quiet(),
    ):
        checkpoint, rounds = loading.Checkpoint(request), arguments.repeats
        if is_asked:
            reports = [survey.as_asked(checkpoint, request, tried, rounds, status.update)]
        else:
            reports = survey.of_everything(
                checkpoint, request, arguments.batch, rounds, status.update
            )
    if not math.isfinite((first := reports[0]).largest):
        message = f"The model's own attention gives a {first.compared} of {first.largest}."
        print(message, file=sys.stderr)
    if arguments.json:
        content = _as_dict(first) | {"others": [*map(_as_dict, reports[1:])]}
        content["code"] = advice.code(reports)
        print(to_json({"format_version": FORMAT_VERSION, **content}, indent=2))
        return 0
    print(table.LEGEND)
    for report in reports:
        table.print_report(report)
        print(f"Verdict: {verdict(report).text}", end="\n" if is_asked else "\n\n")
    if not is_asked:
        print(_conclusion(reports))
    return 0


def _as_dict(report: Report) -> dict[str, Any]:
    results = [row._asdict() for row in report.results]
    return report._asdict() | {"results": results, "verdict": verdict(report)._asdict()}


def _conclusion(reports: list[Report]) -> str:
    if doubt := advice.doubt(reports):
        return f"There is no code to paste: {doubt}"
    if code := advice.code(reports):
        return f"Code to paste, once `model` is loaded:\n\n{code}"
    return "Nothing helps this model on these inputs: leave it as it is."


def _request(arguments: argparse.Namespace) -> Request:
    mode = arguments.mode or "forward"
    if arguments.new_tokens is not None and mode not in ("generate", "decode"):
        raise CommandError(f"--new-tokens needs --mode generate or decode, and the mode is {mode}")
    if arguments.unpad and mode == "decode":
        raise CommandError("--unpad does nothing in --mode decode, whose steps have no padding")
    if arguments.precision and arguments.mode == "train":
        raise CommandError("--precision does nothing in --mode train, which is always exact")
    return Request(
        arguments.model,
        use_device(arguments.device),
        getattr(torch, arguments.dtype),
        arguments.batch or (TEXTS if arguments.unpad else 1),
        mode,
        text=None if arguments.text is None else read_text(arguments.text),
        max_tokens=arguments.max_tokens,
        image_size=arguments.image_size,
        audio_seconds=arguments.audio_seconds,
        new_tokens=arguments.new_tokens,
        unpad=arguments.unpad,
    )


def read_text(name: str) -> str:
    """The text of the file, or of standard input for "-", with \\n line ends and no outer space."""
    try:
        content = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
        encoding = json.detect_encoding(content)  # an -le or -be is a guess, for want of a mark
        text = content.decode("utf-8" if encoding.endswith(("-le", "-be")) else encoding)
    except OSError as error:
        raise CommandError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise CommandError(f"{name} cannot be read as text ({error}); save it as UTF-8") from None
    if "\0" in text:
        raise CommandError(f"{name} holds binary data or unmarked UTF-16; save it as UTF-8 text")
    if not (text := text.replace("\r\n", "\n").replace("\r", "\n").strip()):
        raise CommandError(f"{name} is empty: there is no text to run the model on")
    return text


def _counts(text: str) -> list[int]:
    return list(dict.fromkeys(positive_count(part) for part in text.split(",")))


def _precisions(text: str) -> list[str]:
    """Without "highest", which is always tried."""
    given = [part.strip() for part in text.split(",")]
    if not set(given) <= set(PRECISIONS):
        raise argparse.ArgumentTypeError(f"expected high, low or high,low, got {text!r}")
    return [precision for precision in TOLERANCES if precision in given]


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")
