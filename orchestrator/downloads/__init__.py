"""Getting the benchmarks."""
