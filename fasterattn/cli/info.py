"""Show versions, backends, the instruction set, the thread count and the GPU's tiles."""

import argparse

from fasterattn._bench.harness.environment import environment
from fasterattn._core.strict_json import to_json

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of the list")


def run(arguments: argparse.Namespace) -> int:
    facts = environment()
    if arguments.json:
        print(to_json({"format_version": FORMAT_VERSION, "environment": facts}, indent=2))
        return 0
    width = max(map(len, facts))
    for name, fact in facts.items():
        print(f"{name:{width}}  {'none' if fact is None else fact}")
    return 0
