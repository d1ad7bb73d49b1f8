"""The prefill benchmark: `python -m tools.bench.prefill`."""
