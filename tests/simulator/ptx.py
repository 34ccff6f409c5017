"""Reads the PTX of one kernel into statements whose operands are all numbered registers."""

import re
from pathlib import Path
from typing import NamedTuple

from simulator._machine import SHARED_BASE, Fault

# In the order in which the machine and the driver set them. The kernel's parameters follow.
SPECIAL_REGISTERS = ("%tid.x", "%ctaid.x", "%ctaid.y", "%nctaid.x", "%nctaid.y")
_UNSET = 0x7FF8DEAD_7FC07FC0  # NaN in every floating type, and far from any address
_NO_GUARD = -1

_ENTRY = re.compile(r"\.entry \w+\((?P<parameters>.*?)\).*?\{(?P<body>.*?)// -- End function", re.S)
_PIECE = re.compile(
    r"""[\s{}]* (?:  # the braces of a scope mean nothing here: no name is used in two at once
        //.*
      | \.loc \s+ (?P<file>\d+) \s+ (?P<line>\d+) .*
      | \.(?:reg|pragma) \s [^;]* ;
      | (?P<label>\$\w+) :
      | (?P<instruction>
            (?: @ (?P<negated>!?) (?P<guard>\S+) \s+ )? (?P<name>[^\s;]+) (?P<operands>[^;]*) ;
        )
    )""",
    re.X,
)
_OPERAND = re.compile(r"\[\s*([^\s+\]]+)\s*(?:\+\s*(\S+?)\s*)?\]|([^\s,{}|]+)")


class Statement(NamedTuple):
    name: str
    operands: list[int]  # a vector gives its elements, and an address its base and its offset
    guard: int
    is_guard_negated: bool
    origin: str  # the line of Python that it came from, and its own text


class Listing(NamedTuple):
    statements: list[Statement]
    parameters: int
    values: list[int]  # each register's at the start; the special ones and parameters are unset


def parse(text):
    files = {n: Path(path).name for n, path in re.findall(r'\.file\s+(\d+)\s+"(.*?)"', text)}
    entry = _ENTRY.search(text)
    parameters = re.findall(r"\w+_param_\d+", entry["parameters"])
    numbers = {name: n for n, name in enumerate((*SPECIAL_REGISTERS, *parameters))}
    known = dict.fromkeys(numbers, _UNSET) | {"global_smem": SHARED_BASE}

    def number(word):
        return numbers.setdefault(word, len(numbers))

    statements, place = [], "no line"
    for piece in _PIECE.finditer(entry["body"]):
        if piece["line"]:
            place = f"{files[piece['file']]}:{piece['line']}"
        elif piece["label"]:
            known[piece["label"]] = len(statements)
        elif piece["instruction"]:
            name, operands = piece["name"].replace("::cta", ""), piece["operands"]  # the default
            if name.startswith("mov.") and "{" in operands:
                name += ".unpack" if operands.lstrip().startswith("{") else ".pack"
            guard = number(piece["guard"]) if piece["guard"] else _NO_GUARD
            origin = f"{place}: {piece['instruction']}"
            numbered = [*map(number, _words(operands))]
            statements.append(Statement(name, numbered, guard, bool(piece["negated"]), origin))
    values = [known[word] if word in known else _first_value(word) for word in numbers]
    return Listing(statements, len(parameters), values)


def _words(operands):
    for base, offset, plain in _OPERAND.findall(operands):
        yield from (plain,) if plain else (base, offset or "0")


def _first_value(word):
    if re.fullmatch(r"0[fd][0-9A-F]+", word):  # the bits of a float or a double
        return int(word[2:], 16)
    if re.fullmatch(r"-?(0x[0-9A-Fa-f]+|\d+)U?", word):
        return int(word.removesuffix("U"), 0) % 2**64
    if re.fullmatch(r"%(p|rs|r|rd)\d+|tmp|_", word):
        return _UNSET
    raise Fault(f"unknown operand {word}")
