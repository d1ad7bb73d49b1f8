"""The prefill shapes that are timed. `4x4k` is 4 requests of 4,096 tokens."""

from dataclasses import dataclass

import torch

from tools.bench.workloads import E4M3, MAX_CACHE_COPIES, ROTATION_BYTES, even, log_normal


@dataclass(frozen=True)
class PrefillWorkload:
    """The defaults are a causal layer of Llama-3-8B over unpaged K and V; the output is bf16."""

    name: str
    q_lens: tuple[int, ...]
    cached: int = 0  # keys that each request has before its queries
    num_q_heads: int = 32
    num_kv_heads: int = 8
    head_dim: int = 128
    head_dim_v: int = 128
    page_size: int | None = None
    q_dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype = torch.bfloat16
    causal: bool = True
    window_left: int | None = None

    @property
    def kv_lens(self) -> tuple[int, ...]:
        return tuple(self.cached + q_len for q_len in self.q_lens)

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5

    @property
    def kv_bytes(self) -> int:
        token_elements = self.num_kv_heads * (self.head_dim + self.head_dim_v)
        return sum(self.kv_lens) * token_elements * self.kv_dtype.itemsize

    @property
    def num_cache_copies(self) -> int:
        return min(MAX_CACHE_COPIES, max(2, ROTATION_BYTES // self.kv_bytes))

    @property
    def flops(self) -> int:
        """Of the two matrix products, over the pairs of a query and a key that it sees."""
        most = max(self.kv_lens) if self.window_left is None else self.window_left + 1
        pairs = sum(
            min(position + 1, most) if self.causal else kv_len
            for kv_len in self.kv_lens
            for position in range(self.cached, kv_len)
        )
        return 2 * pairs * self.num_q_heads * (self.head_dim + self.head_dim_v)


_LONG = even(1, 16384)
_CHUNKS = {"q_lens": even(2, 2048), "cached": 14336}

PREFILL = (
    PrefillWorkload("prefill-1x16k", _LONG),
    PrefillWorkload("prefill-4x4k", even(4, 4096)),
    PrefillWorkload("prefill-full-2x8k", even(2, 8192), causal=False),
    PrefillWorkload("prefill-mix", log_normal(32, median=400, longest=4096)),
    PrefillWorkload("prefill-fp8-1x16k", _LONG, q_dtype=E4M3, kv_dtype=E4M3),
    PrefillWorkload("prefill-paged-2x2k-16k", **_CHUNKS, page_size=16),
)

EXTRA = (
    PrefillWorkload("extra-d64-1x16k", _LONG, head_dim=64, head_dim_v=64),
    PrefillWorkload("extra-d256-1x16k", _LONG, 0, 16, 4, head_dim=256, head_dim_v=256),
    PrefillWorkload("extra-d192-128-1x16k", _LONG, 0, 16, 16, head_dim=192),
    PrefillWorkload("extra-window4k-1x16k", _LONG, window_left=4095),
    PrefillWorkload("extra-window4k-1x32k", even(1, 32768), window_left=4095),
    PrefillWorkload("extra-page1-2x2k-16k", **_CHUNKS, page_size=1),
    PrefillWorkload("extra-fp8kv-2x2k-16k", **_CHUNKS, page_size=16, kv_dtype=E4M3),
    PrefillWorkload("extra-fp8-2x2k-16k", **_CHUNKS, page_size=16, q_dtype=E4M3, kv_dtype=E4M3),
)

# So little work that the GPU never holds the host back.
HOST_OVERHEAD = PrefillWorkload("host-prefill", even(1, 16))
