"""Exits with 1 unless the installed fasterattn is whole and runs on torch's OpenMP runtime."""

import importlib
import re
from pathlib import Path

# Before torch, as a user may: the package itself must see that torch's runtime is loaded first.
fasterattn = importlib.import_module("fasterattn")
torch = importlib.import_module("torch")

importlib.import_module("fasterattn.backends.triton")  # needs kernels/, which is behind a link
if not Path(fasterattn.__file__).with_name("py.typed").exists():
    raise SystemExit("the package lacks py.typed")
if not fasterattn._C.OPENMP:
    raise SystemExit("the extension was built without OpenMP")

fasterattn.attention(*torch.randn(3, 1, 4, 256, 64), backend="cpu")
# GNU's, LLVM's and Intel's, with or without the hash that auditwheel adds to a copy's name.
runtimes = set(re.findall(r"/.*/lib[gi]?omp[^/\n]*$", Path("/proc/self/maps").read_text(), re.M))
torch_folder = Path(torch.__file__).resolve().parent
if [Path(runtime).is_relative_to(torch_folder) for runtime in runtimes] != [True]:
    raise SystemExit(f"expected one OpenMP runtime, in {torch_folder}; found {sorted(runtimes)}")
print(f"One OpenMP runtime is loaded: {Path(*runtimes).relative_to(torch_folder.parent)}")
