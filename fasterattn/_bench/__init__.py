"""The CPU benchmarks: one registry of cases, for `fasterattn bench` and for `make bench`."""
