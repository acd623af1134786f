"""Plain-torch twins of the ops: the tests' oracle and the benchmarks' baseline, never a fallback."""
