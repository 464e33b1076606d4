"""The command line, the benchmarks, `verify` and `explain`."""
