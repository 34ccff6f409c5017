#!/usr/bin/env bash
# Builds in place, checks and benchmarks the Triton kernels within 8 minutes, with no network.
#
#   benchmarks/run_gpu.sh OUTDIR [SECTION...]
#
# Sections, most important first:
#   build check dense masks decode top_k indices variants compiled tests
# `tune` runs only when named. It leaves its tiles in OUTDIR, and later sections use them.
# PYTHON picks the interpreter, and TOTAL_SECONDS another budget.
set -uo pipefail
shopt -s extglob

[ $# -ge 1 ] || { echo "usage: $0 OUTDIR [SECTION...]" >&2; exit 2; }
mkdir -p "$1" && out=$(cd "$1" && pwd) || exit 2
shift
cd "$(dirname "$0")/.." || exit 2

python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 COLUMNS=100
export FASTERATTN_CACHE_DIR=$out
# Compiling takes most of the tests' time, and uses one core in each process.
pytest=("$python" -m pytest -q --numprocesses auto --maxprocesses 12)

total_seconds=${TOTAL_SECONDS:-470}
[[ $total_seconds =~ ^[1-9][0-9]*$ ]] ||
  { echo "TOTAL_SECONDS must be a positive whole number, got '$total_seconds'" >&2; exit 2; }
# The sections still to run divide the time that is left in these proportions. So a section gains
# what an earlier one did not use, and no choice of sections can overrun the budget.
declare -A shares=(
  [build]=40 [check]=100 [dense]=65 [masks]=60 [decode]=25 [top_k]=45 [indices]=30 [variants]=45
  [compiled]=40 [tests]=20 [tune]=400
)
sections=("$@")
[ $# -gt 0 ] || sections=(build check dense masks decode top_k indices variants compiled tests)
shares_left=0
for section in "${sections[@]}"; do
  [ -n "$section" ] && [ -n "${shares[$section]:-}" ] ||
    { echo "no section is called '$section'; there are: ${!shares[*]}" >&2; exit 2; }
  shares_left=$((shares_left + shares[$section]))
done

# Interrupted, pytest and fasterattn still report what they have.
within() {
  [ "$1" -gt 0 ] || return 124
  timeout --signal INT --kill-after 10 "$@"
}

run_section() {
  local left=$((total_seconds - SECONDS))
  local limit=$((left * shares[$1] / shares_left))
  case $1 in
    # Nothing else can run without it, so it may take more than its share.
    build) within "$left" "$python" setup.py --quiet build_ext --inplace ;;
    check) HF_HUB_OFFLINE=1 within "$limit" "${pytest[@]}" tests/gpu/test_real_@(sizes|model).py ;;
    tests) HF_HUB_OFFLINE=1 within "$limit" "${pytest[@]}" -k triton tests/numerics tests/gpu ;;
    tune) within "$limit" "$python" -m fasterattn tune ;;
    *)
      rm -f "$out/$1.json"
      within "$limit" "$python" -m fasterattn bench --device cuda --suite "gpu-${1//_/-}" \
        --seconds 0.3 --json "$out/$1.json" ;;
  esac
}

failed=0 summary=
for section in "${sections[@]}"; do
  started=$SECONDS
  echo "== $section" | tee -a "$out/log.txt"
  run_section "$section" 2>&1 | tee -a "$out/log.txt"
  case $? in
    0) outcome=ok ;;
    124 | 137) outcome="OUT-OF-TIME" failed=1 ;;
    *) outcome=FAILED failed=1 ;;
  esac
  shares_left=$((shares_left - shares[$section]))
  summary+="$section $outcome $((SECONDS - started)) s"$'\n'
done
printf '== summary\n%s' "$summary" | tee -a "$out/log.txt"
exit $failed
