"""The `fasterattn` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

import fasterattn
from fasterattn._bench.errors import CommandError
from fasterattn.cli import bench, check, compare, info, tune


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fasterattn", description=fasterattn.__doc__)
    parser.add_argument("--version", action="version", version=fasterattn.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (info, check, bench, compare, tune):
        summary = (module.__doc__ or "").partition("\n")[0]
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except CommandError as error:
        print(f"fasterattn {arguments.command}:", *str(error).splitlines(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
