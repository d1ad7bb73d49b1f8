"""The MLA cubins, and the key that each one serves."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cubin_dispatch._problem import DType
from cubin_dispatch.selectors import _hopper_mla as mla

from ..params_header import enumerator

_THREADS = 384
_RING_BYTES = 220 << 10  # of an SM's 227
_MAX_STAGES = 5


@dataclass(frozen=True)
class MlaVariant:
    """Heads, query tokens, page size and cluster size are run-time parameters."""

    dtype: DType
    latent_dim: int
    is_sparse: bool

    source = "mla.cu"

    @property
    def name(self) -> str:
        return f"mla_{'sparse' if self.is_sparse else 'dense'}_{self.dtype}_d{self.width}"

    @property
    def width(self) -> int:
        return self.latent_dim + mla.ROTARY_DIM

    @property
    def stage_bytes(self) -> int:
        weights = 2 * mla.TILE_ROWS * mla.TILE_KEYS if self.dtype == DType.E4M3 else 0
        return mla.TILE_KEYS * self.width * self.dtype.itemsize + weights

    @property
    def stages(self) -> int:
        return min(_RING_BYTES // self.stage_bytes, _MAX_STAGES)

    @property
    def shared_bytes(self) -> int:
        """The size of `Shared`, which the kernel asserts."""
        query_tail = 0 if self.dtype == DType.E4M3 else 5 * 32 * mla.TILE_ROWS
        bookkeeping = 1024 if self.stages <= 3 else 2048
        return self.stages * self.stage_bytes + query_tail + bookkeeping

    @property
    def macros(self) -> dict[str, object]:
        return {
            "KERNEL_NAME": self.name,
            "KV_DTYPE": enumerator(self.dtype),
            "LATENT_DIM": self.latent_dim,
            "SPARSE": int(self.is_sparse),
            "KV_STAGES": self.stages,
            "MAX_RANKS": mla.MAX_RANKS,
            "SHARED_BYTES": self.shared_bytes,
        }

    def index_rows(self) -> Iterator[dict[str, Any]]:
        yield {
            "name": self.name,
            "file": f"{self.name}.cubin",
            "arch": "sm_90a",
            "key": mla.kernel_key(self.dtype, self.latent_dim, self.is_sparse),
            "q_dtypes": [str(self.dtype)],
            "kv_dtype": str(self.dtype),
            "head_dims": [self.width],
            "threads": _THREADS,
            "shared_bytes": self.shared_bytes,
        }


MLA_VARIANTS = [
    MlaVariant(dtype, latent_dim, is_sparse)
    for dtype in mla.DTYPES
    for latent_dim in mla.LATENT_DIMS
    for is_sparse in (False, True)
]
