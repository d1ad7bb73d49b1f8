"""The MLA shapes that are timed. `h16-64x8k` is 16 heads over 64 requests of 8,192 keys."""

from dataclasses import dataclass

import torch

from tools.bench.workloads import E4M3, MAX_CACHE_COPIES, ROTATION_BYTES, even, log_normal

WIDTH, LATENT_DIM, PAGE_SIZE = 576, 512, 64


@dataclass(frozen=True)
class MlaWorkload:
    """One causal decode step of a DeepSeek-V3 layer."""

    name: str
    kv_lens: tuple[int, ...]
    heads: int
    q_len: int = 1
    dtype: torch.dtype = torch.bfloat16
    top_k: int = 0
    # FlashMLA 9241ae3, built from source and timed by the same method on another H100 80GB HBM3.
    recorded_flash_mla: float | None = None

    @property
    def q_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def pairs(self) -> int:
        """Of a query token and a key that it sees."""
        seen = (length - back for length in self.kv_lens for back in range(self.q_len))
        return sum(min(keys, self.top_k or keys) for keys in seen)

    @property
    def kv_bytes(self) -> int:
        """What has to be read. Sparse workloads have one token a request, so none share rows."""
        return (self.pairs if self.top_k else sum(self.kv_lens)) * WIDTH * self.dtype.itemsize

    @property
    def flops(self) -> int:
        return 2 * self.pairs * self.heads * (WIDTH + LATENT_DIM)

    @property
    def num_cache_copies(self) -> int:
        return min(MAX_CACHE_COPIES, max(2, ROTATION_BYTES // self.kv_bytes))


_SKEWED = log_normal(64, median=2000, longest=32768)

WORKLOADS = (
    MlaWorkload("mla-h16-64x8k", even(64, 8192), 16, recorded_flash_mla=204.8),
    MlaWorkload("mla-h128-64x4k", even(64, 4096), 128, recorded_flash_mla=121.7),
    MlaWorkload("mla-h128-mtp2-64x4k", even(64, 4096), 128, q_len=2, recorded_flash_mla=210.0),
    MlaWorkload("mla-h16-1x32k", even(1, 32768), 16),
    MlaWorkload("mla-h128-1x32k", even(1, 32768), 128),
    MlaWorkload("mla-h16-1x1k", even(1, 1024), 16),
    MlaWorkload("mla-h16-skewed", _SKEWED, 16),
    MlaWorkload("mla-h128-skewed", _SKEWED, 128),
    MlaWorkload("mla-fp8-h16-64x8k", even(64, 8192), 16, dtype=E4M3),
    MlaWorkload("mla-fp8-h128-64x4k", even(64, 4096), 128, dtype=E4M3),
    MlaWorkload("mla-top2k-h128-128x8k", even(128, 8192), 128, top_k=2048),
    MlaWorkload("mla-fp8-top2k-h128-128x8k", even(128, 8192), 128, dtype=E4M3, top_k=2048),
)

# So little work that the GPU never holds the host back.
HOST_OVERHEAD = MlaWorkload("mla-host-overhead", even(1, 16), 16)


@dataclass(frozen=True)
class Matmul:
    """A square product by cuBLAS, whose rate is the arithmetic floor's."""

    name: str
    dtype: torch.dtype
    size: int = 8192

    @property
    def flops(self) -> int:
        return 2 * self.size**3


MATMULS = (Matmul("matmul-bf16", torch.bfloat16), Matmul("matmul-e4m3", E4M3))
