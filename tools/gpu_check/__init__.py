"""Builds, tests and benchmarks the CUDA kernels on a GPU machine, with no network."""
