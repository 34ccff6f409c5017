"""Show versions, backends, the instruction set, the thread count and the GPU's tiles."""

import argparse
import json

from fasterattn._bench.environment import environment

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of the list")


def run(arguments: argparse.Namespace) -> int:
    facts = environment()
    if arguments.json:
        print(json.dumps({"format_version": FORMAT_VERSION, "environment": facts}, indent=2))
        return 0
    width = max(map(len, facts))
    for name, fact in facts.items():
        print(f"{name:{width}}  {'none' if fact is None else fact}")
    return 0
