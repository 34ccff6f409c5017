#!/usr/bin/env bash
# Installs the last commit from its git URL, and holds it to the wheel that `make wheel` has checked:
# the same files, and an extension that runs. The arguments are a Python with torch, and that wheel.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
wheel=$(realpath "$2")
repository=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
quietly() { "$@" > log 2>&1 || { cat log; exit 1; }; }

echo "checking git+file://$repository"
# The wheel has tested these sources optimised, and optimising is most of a build's time.
CXXFLAGS=-O0 quietly "$python" -m pip install --no-compile --no-deps --target from_git \
  "git+file://$repository"
"$python" -m zipfile --extract "$wheel" from_wheel
diff --recursive --exclude '_C.*.so' from_wheel/fasterattn from_git/fasterattn
for file in METADATA entry_points.txt; do
  diff from_wheel/*.dist-info/$file from_git/*.dist-info/$file
done
PYTHONPATH=$work/from_git quietly "$python" - <<'PYTHON'
import os
import torch
import fasterattn

assert fasterattn._C.__file__.startswith(os.environ["PYTHONPATH"]), fasterattn._C.__file__
inputs = torch.randn(3, 1, 2, 100, 32)
torch.testing.assert_close(
    fasterattn.attention(*inputs, backend="cpu"),
    torch.nn.functional.scaled_dot_product_attention(*inputs),
)
PYTHON
echo "It has the wheel's files, and runs."
