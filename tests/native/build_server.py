"""Builds server.cpp into the folder given, with the compiler and flags of the environment."""

import runpy
import sys
from pathlib import Path

here, folder = Path(__file__).resolve().parent, Path(sys.argv[1])
plan = runpy.run_path(str(here.parents[1] / "csrc" / "build_plan.py"))
plan["build"](main=here / "server.cpp", output=folder / "server", folder=folder)
