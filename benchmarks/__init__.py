"""Measurements of hpc_tune, described in docs/benchmarks.md."""
