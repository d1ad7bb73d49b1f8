"""The cubins of hopper-fmha."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from cubin_dispatch.selectors._own.abi import WRITE_CACHE_KEY
from tools.bundle.variants.decode import DECODE_VARIANTS
from tools.bundle.variants.merge import MERGE_VARIANTS
from tools.bundle.variants.mla import MLA_VARIANTS
from tools.bundle.variants.prefill import PREFILL_VARIANTS
from tools.bundle.variants.write_cache import WriteCacheVariant


class Variant(Protocol):
    """One compilation of `source`, a file in cubin_dispatch/kernels; for sm_90a, or its `arch`."""

    @property
    def source(self) -> str: ...

    @property
    def name(self) -> str: ...

    @property
    def macros(self) -> Mapping[str, object]: ...

    def index_rows(self) -> Iterator[dict[str, Any]]:
        """One for each key that the cubin serves."""
        ...


VARIANTS: list[Variant] = [
    *DECODE_VARIANTS,
    *MERGE_VARIANTS,
    *MLA_VARIANTS,
    *PREFILL_VARIANTS,
    WriteCacheVariant("write_cache", "sm_90a", WRITE_CACHE_KEY),
]
