#!/usr/bin/env bash
# Builds in place, checks and benchmarks the Triton kernels within 8 minutes, with no network.
#
#   benchmarks/run_gpu.sh OUTDIR [SECTION...]
#
# Sections, most important first: build check dense masks top_k decode compiled tests.
# `tune` runs only when named, and leaves a new tile table in OUTDIR.
# PYTHON picks the interpreter. REHEARSE=1 runs tiny sizes on the CPU, and times nothing real.
set -uo pipefail

[ $# -ge 1 ] || { echo "usage: $0 OUTDIR [SECTION...]" >&2; exit 2; }
mkdir -p "$1" && out=$(cd "$1" && pwd) || exit 2
shift
cd "$(dirname "$0")/.." || exit 2

python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
# Compiling takes most of the tests' time, and uses one core in each process.
pytest=("$python" -m pytest -q --numprocesses auto --maxprocesses 12)
flags=()
if [ -n "${REHEARSE:-}" ]; then
  export TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=
  pytest=("$python" -m pytest -q --collect-only)
  flags=(--rehearse)
fi

total_seconds=470
sections=("$@")
[ $# -gt 0 ] || sections=(build check dense masks top_k decode compiled tests)

# Runs a command for at most its share of the time; or, if sections were named, for all that is left.
# Interrupted, pytest still reports the failures so far.
within() {
  local share=$1 left=$((total_seconds - SECONDS))
  shift
  if [ "$named" -gt 0 ] || [ "$share" -gt "$left" ]; then share=$left; fi
  [ "$share" -gt 0 ] || return 124
  timeout --signal INT --kill-after 10 "$share" "$@"
}

run_section() {
  case $1 in
    build) within 90 "$python" setup.py --quiet build_ext --inplace ;;
    check) within 100 "${pytest[@]}" tests/gpu/test_real_sizes.py ;;
    dense | masks | top_k | decode | compiled)
      within 80 "$python" benchmarks/gpu/bench.py "$1" "$out/$1.json" "${flags[@]}" ;;
    tests) within "$total_seconds" "${pytest[@]}" -k triton tests/numerics tests/gpu ;;
    tune) within "$total_seconds" "$python" benchmarks/gpu/tune.py --output "$out/tiles.json" "${flags[@]}" ;;
    *) echo "no section is called $1"; return 2 ;;
  esac
}

named=$# failed=0 summary=
for section in "${sections[@]}"; do
  started=$SECONDS
  echo "== $section" | tee -a "$out/log.txt"
  run_section "$section" 2>&1 | tee -a "$out/log.txt"
  case $? in
    0) outcome=ok ;;
    124 | 137) outcome="OUT-OF-TIME" failed=1 ;;
    *) outcome=FAILED failed=1 ;;
  esac
  summary+="$section $outcome $((SECONDS - started)) s"$'\n'
done
printf '== summary\n%s' "$summary" | tee -a "$out/log.txt"
exit $failed
