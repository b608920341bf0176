"""The benchmark harness. Run `python -m benchmarks`; docs/benchmarks.md gives the method."""
