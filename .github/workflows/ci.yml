name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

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
          - make compile
          - make build && .ci/triton-3.6
          - make sanitize
          - make clang
          - make emulate
          - make packages
    env:
      # The CPU build of torch: the runners have no GPU and little disk.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/install-tools
      - run: ${{ matrix.command }}
