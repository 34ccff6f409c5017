#!/usr/bin/env bash
# Installs a wheel into a clean environment with no compiler on its PATH, and runs it from another
# folder. The arguments are a Python and the wheel.
set -euo pipefail
here=$(realpath "$(dirname "$0")")
wheel=$(realpath "$2")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$1" -m venv "$work/clean"
cd "$work"

# Other checks may share the cores, so idle threads must not spin.
cleanly() {
  env -u CC -u CXX -u PYTHONPATH -u LD_LIBRARY_PATH -u LD_PRELOAD -u FASTERATTN_ISA \
    PATH="$work/clean/bin" OMP_WAIT_POLICY=passive "$@" > log 2>&1 || { cat log; exit 1; }
}

echo "checking $(basename "$wheel")"
torch=$(grep '^torch==' "$here/../../requirements-dev.txt")
cleanly pip install --no-compile --only-binary :all: "$torch" "$wheel"
cleanly python -I "$here/inspect_installed.py"
tail -n 1 log
cleanly fasterattn check
tail -n 1 log
