"""Compiles the kernels once for each instruction set and precision, and links them to one file."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import ninja

SOURCES = Path(__file__).resolve().parent

# No -ffast-math and no contraction: top-k needs a score's bits to be the same wherever it is made.
COMMON_FLAGS = (
    "-std=c++17 -O3 -fPIC -fvisibility=hidden -ffp-contract=off -fno-math-errno -Wall -Wextra "
    "-Wno-psabi"  # vectors never cross between builds, so their calling convention cannot matter
)
_AVX2 = "-mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt"
_AVX512 = f"{_AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
_VNNI = f"{_AVX512} -mavx512vnni"
_DOT_PRODUCTS = "-march=armv8.2-a+dotprod"
# Plainest first: of two copies of a shared inline function, the linker keeps the earlier one.
BUILDS = {
    "": {"portable_float32": "", "portable_float64": ""},
    "x86_64": {
        "avx2_float32": _AVX2,
        "avx2_float64": _AVX2,
        "avx2_screen": _AVX2,
        "avx2_rounded": _AVX2,
        "avx512_float32": _AVX512,
        "avx512_float64": _AVX512,
        "avx512_rounded": _AVX512,
        "avx512_screen": _VNNI,
        "avx512_vnni_rounded": _VNNI,
        "avx512_bfloat16": f"{_AVX512} -mavx512bf16",
    },
    "aarch64": {
        "neon_float32": "",
        "neon_float64": "",
        "neon_screen": _DOT_PRODUCTS,
        "neon_rounded": _DOT_PRODUCTS,
    },
}


def build(
    main: Path,
    output: Path,
    folder: Path,
    main_flags: Sequence[str] = (),
    link_flags: Sequence[str] = (),
) -> None:
    """Links `main` and the kernels into `output`, keeping objects in `folder`.

    Threads are OpenMP's, unless the compiler lacks it or FASTERATTN_OPENMP is 0. Only one small
    object depends on which, so building the other kind in the same folder takes seconds.
    """
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    if shutil.which(compiler[0]) is None:
        raise SystemExit(
            f"fasterattn needs a C++17 compiler (g++ or clang++), and {compiler[0]!r} was not "
            "found: install one, or name it in CXX"
        )
    folder.mkdir(parents=True, exist_ok=True)
    output.parent.mkdir(parents=True, exist_ok=True)
    driver = shlex.join([*compiler, "-pthread"])
    user_flags = os.environ.get("CXXFLAGS", "")

    units = {"main": (main.resolve(), shlex.join(main_flags))}
    for pattern in ("*.cpp", "plan/*.cpp", "runtime/*.cpp"):
        units |= {source.stem: (source, "") for source in sorted(SOURCES.glob(pattern))}
    if _uses_openmp(compiler, folder):
        del units["threads_pool"]
        units["threads_openmp"] = SOURCES / "runtime/threads_openmp.cpp", "-fopenmp"
        link_flags = [*link_flags, "-fopenmp"]
    else:
        del units["threads_openmp"]
    for name, flags in (BUILDS[""] | BUILDS.get(_architecture(compiler), {})).items():
        macros = [f"-DFASTERATTN_{part}" for part in name.upper().split("_")]
        kind = name.rpartition("_")[2]
        units[name] = (
            SOURCES / (kind if kind in ("screen", "rounded") else "kernel") / "build.cpp",
            f"{flags} -DFASTERATTN_BUILD={name} {' '.join(macros)}",
        )

    with open(folder / "build.ninja", "w") as file:
        writer = ninja.Writer(file, width=10_000)
        compile_flags = f"{COMMON_FLAGS} {shlex.quote(f'-I{SOURCES}')} {user_flags}"
        writer.rule(
            "compile",
            ninja.escape(f"{driver} {compile_flags}") + " $flags -MD -MF $out.d -c $in -o $out",
            description="compiling $out",
            depfile="$out.d",
            deps="gcc",
        )
        linker_flags = f"{shlex.join(link_flags)} {user_flags} {os.environ.get('LDFLAGS', '')}"
        writer.rule(
            "link",
            f"{ninja.escape(driver)} $in {ninja.escape(linker_flags)} -o $out",
            description="linking",
        )
        for name, (source, flags) in units.items():
            writer.build(
                f"{name}.o", "compile", str(source), variables={"flags": ninja.escape(flags)}
            )
        writer.build(str(output.resolve()), "link", [f"{name}.o" for name in units])
    program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    subprocess.run([program, "-C", str(folder)], check=True)


def _architecture(compiler: Sequence[str]) -> str:
    target = subprocess.run([*compiler, "-dumpmachine"], capture_output=True, text=True, check=True)
    return target.stdout.split("-")[0].replace("arm64", "aarch64").replace("amd64", "x86_64")


def _uses_openmp(compiler: Sequence[str], folder: Path) -> bool:
    setting = os.environ.get("FASTERATTN_OPENMP", "")
    if setting not in ("", "0", "1"):
        raise SystemExit(f"FASTERATTN_OPENMP is {setting!r}, expected 0 or 1")
    if setting == "0":
        return False
    probe = subprocess.run(
        [*compiler, "-fopenmp", "-xc++", "-", "-o", str(folder / "openmp_probe")],
        input="#include <omp.h>\nint main() { return omp_get_max_threads(); }",
        capture_output=True,
        text=True,
    )
    if probe.returncode == 0:
        return True
    if setting == "1":
        raise SystemExit(f"FASTERATTN_OPENMP is 1, but the compiler has no OpenMP:\n{probe.stderr}")
    print("the compiler has no OpenMP, so fasterattn's kernels will use their own thread pool")
    return False
