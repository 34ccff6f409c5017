"""In csrc/, includes point down only."""

import graphlib
import re
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "csrc"
# What each folder or loose file may include, besides itself. Only the folders that are compiled for
# each instruction set may include simd/.
BELOW = {
    "python": {"dispatch", "runtime", "problem"},
    "dispatch": {"kernel/entry_points.h", "plan", "runtime", "problem"},
    "screen": {"rounded", "kernel", "simd"},
    "rounded": {"kernel", "simd", "plan"},
    "kernel": {"simd", "plan", "runtime", "problem"},
    "plan": {"runtime", "problem"},
    "simd": {"problem"},
    "runtime": {"problem"},
    "problem": set(),
}
INCLUDES = {
    path.relative_to(SOURCES).as_posix(): re.findall(r'#include "(.*)"', path.read_text())
    for path in SOURCES.rglob("*")
    if path.suffix in (".h", ".cpp")
}


def layer(name):
    return re.split(r"[/.]", name)[0]


def test_every_file_is_in_a_layer():
    assert {layer(name) for name in INCLUDES} == set(BELOW)


def test_includes_point_down():
    upward = [
        (name, header)
        for name, headers in INCLUDES.items()
        for header in headers
        if not {header, layer(header)} & {layer(name), *BELOW[layer(name)]}
    ]
    assert upward == []


def test_includes_name_their_folder_and_form_no_cycle():
    assert set(graphlib.TopologicalSorter(INCLUDES).static_order()) == set(INCLUDES)
