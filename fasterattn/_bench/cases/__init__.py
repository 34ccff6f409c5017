"""What is timed. `suites` lists every case."""
