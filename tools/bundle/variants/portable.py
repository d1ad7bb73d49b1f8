"""The cubins of portable-fmha: a few kernels, each compiled for every target."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from cubin_dispatch._core.problem import DType, Phase
from cubin_dispatch.selectors._own.abi import WRITE_CACHE_KEY
from cubin_dispatch.selectors._own.checks import head_dim_step
from cubin_dispatch.selectors._portable.abi import COMBINE_KEY, attention_key
from tools.bundle.params_header import enumerator
from tools.bundle.variants import Variant
from tools.bundle.variants.merge import MERGE_VARIANTS
from tools.bundle.variants.write_cache import WriteCacheVariant

# What each target's cubins run on: the GPU's number, and the KiB of shared memory in its SM.
TARGETS = {
    "sm_80": {80: 164, 86: 100, 87: 164, 89: 100},
    "sm_100f": {100: 228, 103: 228},
    "sm_120f": {120: 100, 121: 100},
}
CTA_RESERVED_BYTES = 1 << 10
_COMBINE_THREADS = 256


class Shape(NamedTuple):
    """See kernels/portable/attention/config.cuh."""

    warp_rows: int
    warp_keys: int
    stages: int
    row_warps: int = 1
    key_warps: int = 1
    column_warps: int = 1
    shared_query_blocks: int = 0
    most_ctas: int = 2  # on an SM, by their registers


@dataclass(frozen=True)
class Attention:
    kv_dtype: DType  # e4m3 stands for both 8-bit types
    widths: tuple[int, int]
    shape: Shape
    is_mla: bool = False

    source = "portable/attention/kernel.cu"

    @property
    def tile(self) -> tuple[int, int]:
        shape = self.shape
        return shape.row_warps * shape.warp_rows, shape.key_warps * shape.warp_keys

    @property
    def threads(self) -> int:
        return 32 * self.shape.row_warps * self.shape.key_warps * self.shape.column_warps

    @property
    def name(self) -> str:
        kind, dtype = "mla" if self.is_mla else "attention", self.kv_dtype
        return f"{kind}_{'fp8' if dtype.itemsize == 1 else dtype}_d{self.widths[0]}_q{self.tile[0]}"

    @property
    def shared_bytes(self) -> int:
        """The size of `Shared`, which the kernel asserts."""
        shape, (rows, keys), (head_dim, value_dim) = self.shape, self.tile, self.widths
        stage = keys * (head_dim + value_dim * (not self.is_mla)) * self.kv_dtype.itemsize
        query = shape.shared_query_blocks * shape.warp_rows * self.threads
        logits = (shape.column_warps > 1) * shape.column_warps * rows * keys * 4
        scales_and_work = 1024 * (1 + rows // 256)
        return shape.stages * stage + query + logits + scales_and_work

    @property
    def macros(self) -> dict[str, object]:
        shape = {name.upper(): int(value) for name, value in self.shape._asdict().items()}
        return {
            "KERNEL_NAME": self.name,
            "KV_DTYPE": enumerator(self.kv_dtype),
            "HEAD_DIM": self.widths[0],
            "VALUE_DIM": self.widths[1],
            "VALUE_IN_KEY": int(self.is_mla),
            "SHARED_BYTES": self.shared_bytes,
            "KV_STAGES": shape.pop("STAGES"),
            **shape,
        }

    def index_rows(self) -> Iterator[dict[str, Any]]:
        is_thin, is_8_bit = self.tile[0] == 16, self.kv_dtype.itemsize == 1
        phase = Phase.MLA if self.is_mla else Phase.DECODE if is_thin else Phase.PREFILL
        step = head_dim_step(self.kv_dtype)
        yield {
            "key": attention_key(phase, self.kv_dtype, self.widths, *self.tile),
            "q_dtypes": ["bf16", "fp16"] if is_8_bit else [str(self.kv_dtype)],
            "kv_dtype": ["e4m3", "e5m2"] if is_8_bit else str(self.kv_dtype),
            "head_dims": list(range(step, self.widths[0] + 1, step)),
            "threads": self.threads,
            "shared_bytes": self.shared_bytes,
            "most_ctas": self.shape.most_ctas,
        }


class Combine:
    source, name = "portable/combine.cu", "combine"

    @property
    def macros(self) -> dict[str, object]:
        return {"KERNEL_NAME": self.name, "THREADS": _COMBINE_THREADS}

    def index_rows(self) -> Iterator[dict[str, Any]]:
        yield {"key": COMBINE_KEY, "threads": _COMBINE_THREADS, "shared_bytes": 0}


@dataclass(frozen=True)
class PortableVariant:
    kernel: Variant
    arch: str

    @property
    def source(self) -> str:
        return self.kernel.source

    @property
    def name(self) -> str:
        return f"{self.kernel.name}_{self.arch}"

    @property
    def macros(self) -> Mapping[str, object]:
        return self.kernel.macros

    def index_rows(self) -> Iterator[dict[str, Any]]:
        """One for each GPU, since they differ in how many CTAs an SM holds."""
        for gpu, shared_kib in TARGETS[self.arch].items():
            for row in self.kernel.index_rows():
                fields = {"gpu": gpu}
                if most_ctas := row.pop("most_ctas", None):
                    fitting = (shared_kib << 10) // (row["shared_bytes"] + CTA_RESERVED_BYTES)
                    fields["ctas_per_sm"] = min(most_ctas, fitting)
                names = {"name": self.kernel.name, "file": f"{self.name}.cubin", "arch": self.arch}
                yield {**row, **names, "fields": fields}


# Each fits an SM of 100 KiB twice, or once with eight warps.
_SHAPES = {  # by the bytes in an element of the cache, and its widths
    (2, 64, 64): (
        Shape(16, 16, 3, key_warps=4),
        Shape(32, 64, 2, row_warps=4, shared_query_blocks=4),
    ),
    (2, 128, 128): (
        Shape(16, 16, 3, key_warps=2),
        Shape(32, 32, 2, row_warps=4, shared_query_blocks=4),
    ),
    (2, 192, 128): (Shape(16, 64, 1, row_warps=4, shared_query_blocks=4),),  # DeepSeek's prefill
    (2, 256, 256): (
        Shape(16, 16, 2, column_warps=4),
        Shape(16, 32, 1, row_warps=4, shared_query_blocks=8),
    ),
    (1, 64, 64): (
        Shape(16, 16, 3, key_warps=8),
        Shape(32, 32, 3, row_warps=4, shared_query_blocks=4),
    ),
    (1, 128, 128): (
        Shape(16, 16, 3, key_warps=4),
        Shape(32, 32, 2, row_warps=4, shared_query_blocks=8),
    ),
    (1, 256, 256): (
        Shape(16, 16, 3, key_warps=2),
        Shape(16, 32, 2, row_warps=8, shared_query_blocks=16, most_ctas=1),
    ),
}
_MLA_SHAPES = {
    2: (
        Shape(16, 16, 2, column_warps=4),
        Shape(16, 32, 2, row_warps=4, column_warps=2, shared_query_blocks=2, most_ctas=1),
    ),
    1: (
        Shape(16, 16, 2, column_warps=2, most_ctas=4),
        Shape(16, 32, 2, row_warps=4, column_warps=2, shared_query_blocks=8, most_ctas=1),
    ),
}
_DTYPES = (DType.BF16, DType.FP16, DType.E4M3)

ATTENTION = [
    *(
        Attention(dtype, (head_dim, value_dim), shape)
        for dtype in _DTYPES
        for (itemsize, head_dim, value_dim), shapes in _SHAPES.items()
        if itemsize == dtype.itemsize
        for shape in shapes
    ),
    *(
        Attention(dtype, (576, 512), shape, is_mla=True)
        for dtype in _DTYPES
        for shape in _MLA_SHAPES[dtype.itemsize]
    ),
]
_WRITE_CACHE = WriteCacheVariant("write_cache", "", WRITE_CACHE_KEY)
_KERNELS: list[Variant] = [*ATTENTION, Combine(), _WRITE_CACHE, *MERGE_VARIANTS]
PORTABLE_VARIANTS = [PortableVariant(kernel, arch) for arch in TARGETS for kernel in _KERNELS]
