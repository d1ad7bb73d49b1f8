"""The MLA cubins, and the key that each one serves."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from cubin_dispatch._core.problem import DType, Phase
from cubin_dispatch.selectors._hopper import mla
from cubin_dispatch.selectors._hopper.mla_kernels import (
    DTYPES,
    LATENT_DIMS,
    ONLY_SPARSE_DTYPES,
    ROTARY_DIM,
    THIN_ROWS,
    TILE_KEYS,
    MlaKind,
)
from tools.bundle.params_header import enumerator

_THREADS, _MERGE_THREADS = 384, 256
_RING_BYTES = 220 << 10  # of an SM's 227
_MAX_STAGES = 5
_MAX_THIN_STAGES = 4  # more only lengthen the work that is left when the last tile lands
_KEY_SCALES_BYTES = 2048


@dataclass(frozen=True)
class MlaVariant:
    """Heads, query tokens, masks, page size and cluster size are run-time parameters."""

    kind: MlaKind

    phase = Phase.MLA
    threads = _THREADS

    @property
    def source(self) -> str:
        return f"hopper/mla/{'widening_' * self.kind.widens}kernel.cu"

    @property
    def name(self) -> str:
        kind = self.kind
        loads = "sparse" if kind.only_sparse else "gather" if kind.gathers else "dense"
        loads += "_chunks" * kind.fixed_chunks
        cache = f"{kind.dtype}{'_scaled' * kind.has_scales}"
        return f"mla_{loads}_{cache}_d{self.width}" + f"_widen{kind.tile_rows}" * kind.widens

    @property
    def width(self) -> int:
        return self.kind.latent_dim + ROTARY_DIM

    @property
    def stage_bytes(self) -> int:
        kind = self.kind
        if kind.has_scales:
            return TILE_KEYS * (kind.latent_dim + 2 * ROTARY_DIM) + _KEY_SCALES_BYTES
        weights = 2 * kind.tile_rows * TILE_KEYS if kind.dtype == DType.E4M3 else 0
        return TILE_KEYS * self.width * kind.dtype.itemsize + weights

    @property
    def query_bytes(self) -> int:
        """Of a kernel that widens K, with the 32 bytes that it keeps for each row's softmax."""
        size = self.kind.tile_rows * (2 * self.width + 32) + 16
        return (size + -size % 1024) * self.kind.widens

    @property
    def stages(self) -> int:
        most = _MAX_THIN_STAGES if self.kind.tile_rows == THIN_ROWS else _MAX_STAGES
        return min((_RING_BYTES - self.query_bytes) // self.stage_bytes, most)

    @property
    def shared_bytes(self) -> int:
        """The size of `Shared`, which the kernel asserts."""
        rows = self.kind.tile_rows
        query_tail = 0 if self.kind.dtype == DType.E4M3 else 5 * 32 * rows
        bookkeeping = 1024 if self.stages <= 3 or rows == THIN_ROWS else 2048
        return self.stages * self.stage_bytes + self.query_bytes + query_tail + bookkeeping

    @property
    def macros(self) -> dict[str, object]:
        return {
            "KERNEL_NAME": self.name,
            "KV_DTYPE": enumerator(self.kind.dtype),
            "LATENT_DIM": self.kind.latent_dim,
            "GATHERS": int(self.kind.gathers),
            "ONLY_SPARSE": int(self.kind.only_sparse),
            "WIDENS": int(self.kind.widens),
            "HAS_SCALES": int(self.kind.has_scales),
            "TILE_ROWS": self.kind.tile_rows,
            "FIXED_CHUNKS": int(self.kind.fixed_chunks),
            "KV_STAGES": self.stages,
            "MAX_RANKS": mla.MAX_RANKS,
            "SHARED_BYTES": self.shared_bytes,
        }

    def index_rows(self) -> Iterator[dict[str, Any]]:
        kind = self.kind
        widened = (DType.BF16,) if kind.has_scales else DTYPES
        yield {
            "name": self.name,
            "file": f"{self.name}.cubin",
            "arch": "sm_90a",
            "key": kind.key(self.phase),
            "q_dtypes": list(map(str, widened if kind.widens else (kind.dtype,))),
            "kv_dtype": str(kind.dtype),
            "head_dims": [kind.latent_dim, self.width],
            "threads": self.threads,
            "shared_bytes": self.shared_bytes if self.phase == Phase.MLA else 0,
        }


class ChunkMergeVariant(MlaVariant):
    """Follows any kernel with fixed chunks and as many latent columns."""

    source = "hopper/mla/merge_kernel.cu"
    phase = Phase.MERGE
    threads = _MERGE_THREADS

    @property
    def name(self) -> str:
        return f"merge_mla_chunks_d{self.width}"

    @property
    def macros(self) -> dict[str, object]:
        return {**super().macros, "THREADS": self.threads, "MOST_CHUNKS": mla.MOST_CHUNKS}


def _widening(latent_dim: int, gathers: bool, has_scales: bool = False) -> list[MlaKind]:
    kind = MlaKind(DType.E4M3, latent_dim, gathers, False, widens=True, has_scales=has_scales)
    return [kind, kind._replace(tile_rows=THIN_ROWS), kind._replace(fixed_chunks=True)]


_KINDS = [
    *(
        kind
        for latent_dim in LATENT_DIMS
        for gathers in (False, True)
        for kind in (
            *(MlaKind(dtype, latent_dim, gathers, x) for x in (False, True) for dtype in DTYPES),
            *_widening(latent_dim, gathers),
        )
    ),
    *(
        MlaKind(dtype, latent_dim, True, fixed_chunks, only_sparse=True)
        for dtype, latent_dim, fixed_chunks in product(
            ONLY_SPARSE_DTYPES, LATENT_DIMS, (False, True)
        )
    ),
    *_widening(512, gathers=True, has_scales=True),
]
MLA_VARIANTS = [
    *map(MlaVariant, _KINDS),
    *map(ChunkMergeVariant, dict.fromkeys(kind.merging() for kind in _KINDS)),
]
