#!/usr/bin/env bash
# Installs the committed tree three ways (sdist, wheel, git URL) into a clean environment, and runs
# `fasterattn check` from another folder each time. The argument is a Python with `build` installed.
set -euo pipefail
python=$(realpath --no-symlinks "$1")
repository=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$repository" source
CXXFLAGS=-Werror "$python" -m build --outdir dist source > build.log 2>&1 || { cat build.log; exit 1; }
rm -rf source
"$python" -m zipfile --list dist/*.whl > contents
for wanted in fasterattn/py.typed 'fasterattn/kernels/.*\.py' 'fasterattn/_C\..*so'; do
  grep -q "^$wanted" contents || { echo "the wheel lacks $wanted"; exit 1; }
done

"$python" -m venv clean
clean/bin/pip install --quiet "$(grep '^torch==' "$repository/requirements-dev.txt")"
for package in dist/*.whl dist/*.tar.gz "git+file://$repository"; do
  echo "installing $package"
  clean/bin/pip install --quiet "$package"
  clean/bin/fasterattn check > check.log 2>&1 || { cat check.log; exit 1; }
  tail -n 1 check.log
  clean/bin/python -c "import fasterattn.backends.triton"
  clean/bin/pip uninstall --quiet --yes fasterattn
done
