"""The benchmarks: `cases` says what to time, against which `peers`, and `harness` times it."""
