"""Pure functions from a problem, a device description and a kernel index to launches.

They read no file, environment or GPU. Nothing here is public API; `dry_run` shows their results.
"""

__all__: list[str] = []
