"""The benchmarks: one registry of cases and one runner, with a timer for each kind of device."""
