"""Builds the hopper-fmha bundle: `python -m tools.bundle [--pin]`."""
