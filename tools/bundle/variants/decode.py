"""The decode cubins, and the keys that each one serves."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cubin_dispatch._core.problem import DType, Phase
from cubin_dispatch.selectors._hopper.abi import KEY
from cubin_dispatch.selectors._hopper.decode import MATH_WARPS, fits_twice
from cubin_dispatch.selectors._hopper.index import WIDEST_WHOLE_HEAD, head_dim_step
from cubin_dispatch.selectors._own.abi import DYNAMIC_PAGE, Mask
from tools.bundle.params_header import enumerator

_HEAD_DIMS = (64, 128, 256, 512)
_QUERY_DTYPES = {  # for each dtype of the cache
    DType.BF16: (DType.BF16,),
    DType.FP16: (DType.FP16,),
    DType.E4M3: (DType.BF16, DType.FP16, DType.E4M3),
    DType.E5M2: (DType.BF16, DType.FP16),
}


@dataclass(frozen=True)
class DecodeVariant:
    """Masks, page size, output dtype and the rest are run-time parameters: they cost no speed."""

    kv_dtype: DType
    head_dim: int
    warp_rows: int

    source = "hopper/decode/kernel.cu"
    # About 100 KB in flight for each SM, four times what DRAM's latency asks for.
    stages = 3

    @property
    def name(self) -> str:
        return f"decode_{self.kv_dtype}_d{self.head_dim}_q{self.warp_rows}"

    @property
    def splits_columns(self) -> bool:
        """Otherwise the math warps divide a stage's keys."""
        return self.head_dim > WIDEST_WHOLE_HEAD

    @property
    def warp_columns(self) -> int:
        return self.head_dim // MATH_WARPS if self.splits_columns else self.head_dim

    @property
    def slice_tokens(self) -> int:
        """4 KB of K a step, 8 KB if warps meet in each, or mma's 16 keys if those are more."""
        step_bytes = 8192 if self.splits_columns else 4096
        return max(16, step_bytes // (self.warp_columns * self.kv_dtype.itemsize))

    @property
    def tile_keys(self) -> int:
        return self.slice_tokens * (1 if self.splits_columns else MATH_WARPS)

    @property
    def shared_bytes(self) -> int:
        """The size of `Shared`, which the kernel asserts."""
        stage = 2 * self.tile_keys * self.head_dim * self.kv_dtype.itemsize
        exchange, barriers_and_queue = MATH_WARPS * 8 * self.warp_columns * 4, 1024
        return self.stages * stage + exchange + barriers_and_queue

    @property
    def macros(self) -> dict[str, object]:
        return {
            "KERNEL_NAME": self.name,
            "KV_DTYPE": enumerator(self.kv_dtype),
            "HEAD_DIM": self.head_dim,
            "SPLIT_COLUMNS": int(self.splits_columns),
            "WARP_ROWS": self.warp_rows,
            "SLICE_TOKENS": self.slice_tokens,
            "KV_STAGES": self.stages,
            # Two CTAs on an SM put three warps on some of its four register files.
            "REGISTERS": 168 if fits_twice(self.shared_bytes) else 255,
            "SHARED_BYTES": self.shared_bytes,
        }

    def index_rows(self) -> Iterator[dict[str, Any]]:
        step = head_dim_step(self.kv_dtype)
        narrower = max((dim for dim in _HEAD_DIMS if dim < self.head_dim), default=0)
        for q_dtype in _QUERY_DTYPES[self.kv_dtype]:
            for mask in (Mask.CAUSAL, Mask.WINDOW, Mask.NONE, Mask.DRAFT):
                key = KEY.pack(
                    phase=Phase.DECODE,
                    mask=mask,
                    tokens_per_page_log2=DYNAMIC_PAGE,
                    q_dtype=q_dtype,
                    kv_dtype=self.kv_dtype,
                    head_dim_by_16=self.head_dim // 16,
                    value_dim_by_16=self.head_dim // 16,
                    tile_q_by_8=self.warp_rows // 8,
                    tile_kv_by_16=self.tile_keys // 16,
                    fixed_chunks=False,
                )
                yield {
                    "name": self.name,
                    "file": f"{self.name}.cubin",
                    "arch": "sm_90a",
                    "key": key,
                    "q_dtypes": [str(q_dtype)],
                    "kv_dtype": str(self.kv_dtype),
                    "head_dims": list(range(narrower + step, self.head_dim + 1, step)),
                    "threads": 32 * (MATH_WARPS + 1),
                    "shared_bytes": self.shared_bytes,
                }


DECODE_VARIANTS = [
    DecodeVariant(kv_dtype, head_dim, warp_rows)
    for kv_dtype in _QUERY_DTYPES
    for head_dim in _HEAD_DIMS
    for warp_rows in (8, 16)
]
