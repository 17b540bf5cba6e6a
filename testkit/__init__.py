"""What the tests and the benchmarks share: trace builders, data sets, and the programs that they start."""
