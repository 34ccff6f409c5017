"""Builds the C++ extension with ninja. It links no part of torch, so the build needs none.

CXX, CXXFLAGS, LDFLAGS and FASTERATTN_OPENMP are honoured. See csrc/build_plan.py for what is
compiled, and how.
"""

import runpy
import sys
import sysconfig
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

plan = runpy.run_path(str(Path(__file__).parent / "csrc" / "build_plan.py"))


class BuildWithNinja(build_ext):
    def build_extension(self, extension: Extension) -> None:
        includes = [pybind11.get_include(), sysconfig.get_path("include")]
        folder = Path(self.build_temp)
        if self.editable_mode:
            # pip's folder is temporary. In this one, `make build` finds the objects up to date.
            folder = Path(f"build/temp.{sysconfig.get_platform()}-{sys.implementation.cache_tag}")
        plan["build"](
            main=Path(extension.sources[0]),
            output=Path(self.get_ext_fullpath(extension.name)),
            folder=folder,
            # Without NDEBUG, pybind11 checks for the GIL at each count of a reference.
            main_flags=["-DNDEBUG", *(f"-isystem{path}" for path in includes)],
            link_flags=[
                "-shared",
                *(["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")),
            ],
        )


setup(
    license="MIT",
    ext_modules=[Extension("fasterattn._C", sources=["csrc/python/binding.cpp"])],
    cmdclass={"build_ext": BuildWithNinja},
)
