"""The MLA benchmark: `python -m tools.bench.mla`."""
