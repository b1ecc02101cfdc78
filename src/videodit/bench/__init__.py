"""Benchmarks. Each reports ratios between contenders timed in the same run."""
