"""What the benchmarks share: sizes, contenders, the interleaved timing and the report."""
