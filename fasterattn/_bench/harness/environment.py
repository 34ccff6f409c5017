"""The versions and hardware that a bug report or a benchmark result needs."""

import platform
from importlib import metadata

import torch

import fasterattn
from fasterattn._bench.harness import mkl, processor
from fasterattn._core.extension import extension
from fasterattn._core.messages import first_line


def environment() -> dict[str, str | int | None]:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    triton = _version("triton")
    return {
        "fasterattn": fasterattn.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton,
        "transformers": _version("transformers"),
        "system": f"{platform.system()} {platform.machine()}",
        "processor": processor.name(),
        "gpu": gpu,
        "gpu tiles": _gpu_tiles() if gpu and triton else None,
        "backends": "cpu, triton, reference" if gpu and triton else "cpu, reference",
        "instruction set": extension.instruction_set(),
        "instruction sets": ", ".join(extension.instruction_sets()),
        "top-k screen": "8-bit" if extension.has_screen() else None,
        "torch instruction set": torch.backends.cpu.get_cpu_capability(),
        "torch mkl": mkl.state(),
        "amx": "unused: torch may win in bfloat16" if processor.has_amx() else None,
        "compiler": extension.COMPILER,
        "openmp": "yes" if extension.OPENMP else "no: the kernels use their own thread pool",
        "threads": torch.get_num_threads(),
    }


def _gpu_tiles() -> str:
    try:
        from fasterattn.kernels import tuning

        return tuning.describe_entries()
    except Exception as error:  # a report is needed most where Triton cannot start
        return f"unknown, as Triton cannot start: {first_line(error)}"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
