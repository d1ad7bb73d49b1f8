"""The cubin that writes a cache. Its dtypes and widths are run-time parameters."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cubin_dispatch.selectors._own.write_cache_abi import KERNEL, SOURCE, THREADS


@dataclass(frozen=True)
class WriteCacheVariant:
    name: str  # of the file
    arch: str
    key: int  # in its family's index

    source = SOURCE

    @property
    def macros(self) -> dict[str, object]:
        return {"THREADS": THREADS}

    def index_rows(self) -> Iterator[dict[str, Any]]:
        yield {
            "name": KERNEL,
            "file": f"{self.name}.cubin",
            "arch": self.arch,
            "key": self.key,
            "threads": THREADS,
            "shared_bytes": 0,
        }
