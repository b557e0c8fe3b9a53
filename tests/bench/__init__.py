"""The benchmark. tools/bench runs it, and docs/performance.md gives its method."""
