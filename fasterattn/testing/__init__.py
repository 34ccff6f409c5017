"""The tolerance rule, by which the tests, the benchmarks and the command judge a result."""
