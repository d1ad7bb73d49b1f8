"""The benchmark: `python -m tools.bench` measures, `python -m tools.bench.report` publishes."""
