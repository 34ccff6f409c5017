name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # The CPU build of torch: the runners have no GPU and little disk.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  check:
    name: ${{ matrix.command }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        command:
          - make lint
          - make test
          - make test-slow
          - make compile
          - make simulate
          - make build && .ci/other-tritons
          - make sanitize
          - make clang
          - make emulate
          - make packages
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/install-tools
      - run: ${{ matrix.command }}

  wheel:
    name: wheel ${{ matrix.python }} ${{ matrix.architecture }}
    runs-on: ${{ matrix.architecture == 'aarch64' && 'ubuntu-24.04-arm' || 'ubuntu-latest' }}
    # The same glibc as torch's own wheels need.
    container: quay.io/pypa/manylinux_2_28_${{ matrix.architecture }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
        architecture: [x86_64, aarch64]
    env:
      # auditwheel then refuses a wheel that needs anything newer.
      AUDITWHEEL_PLAT: manylinux_2_28_${{ matrix.architecture }}
    steps:
      - uses: actions/checkout@v4
      # The checkout belongs to the runner's user, and the container runs as root.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: make wheel PYTHON=python${{ matrix.python }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}-${{ matrix.architecture }}
          path: dist/*.whl
          if-no-files-found: error
