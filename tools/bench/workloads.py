"""The shapes that are timed. `64x4k` is 64 requests of 4,096 keys."""

import math
import random
from dataclasses import dataclass

import torch

E4M3 = torch.float8_e4m3fn

# Eight times an H100's L2, so that a cache has left L2 before its turn comes again.
ROTATION_BYTES = 400 << 20
MAX_CACHE_COPIES = 64


@dataclass(frozen=True)
class Workload:
    """One causal decode step. The defaults are a layer of Llama-3-8B; the output is bf16."""

    name: str
    kv_lens: tuple[int, ...]
    q_len: int = 1
    num_q_heads: int = 32
    num_kv_heads: int = 8
    head_dim: int = 128
    page_size: int = 16
    q_dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype = torch.bfloat16
    kv_layout: str = "NHD"
    window_left: int | None = None

    @property
    def softmax_scale(self) -> float:
        return 1 / math.sqrt(self.head_dim)

    @property
    def visible_lens(self) -> tuple[int, ...]:
        """How many keys of each request some query token sees."""
        if self.window_left is None:
            return self.kv_lens
        return tuple(min(length, self.window_left + self.q_len) for length in self.kv_lens)

    @property
    def kv_bytes(self) -> int:
        """The K and V bytes that any implementation has to read."""
        token_bytes = 2 * self.num_kv_heads * self.head_dim * self.kv_dtype.itemsize
        return sum(self.visible_lens) * token_bytes

    @property
    def num_cache_copies(self) -> int:
        return min(MAX_CACHE_COPIES, max(2, ROTATION_BYTES // self.kv_bytes))


def even(num_requests: int, kv_len: int) -> tuple[int, ...]:
    return (kv_len,) * num_requests


def log_normal(num_requests: int, *, median: int, longest: int) -> tuple[int, ...]:
    """A few long requests among many short ones, the same on every run."""
    generator = random.Random(0)
    draws = (generator.lognormvariate(math.log(median), 1.1) for _ in range(num_requests))
    return tuple(min(longest, int(draw) + 1) for draw in draws)


DECODE = (
    Workload("decode-64x4k", even(64, 4096)),
    Workload("decode-256x1k", even(256, 1024)),
    Workload("decode-1x32k", even(1, 32768)),
    Workload("decode-1x1k", even(1, 1024)),
    Workload("decode-skewed", log_normal(64, median=2000, longest=32768)),
    Workload("decode-tp8-64x8k", even(64, 8192), num_q_heads=8, num_kv_heads=1),
    Workload("decode-d64-64x4k", even(64, 4096), num_q_heads=64, head_dim=64),
    Workload("decode-page256", even(64, 4096), page_size=256),
    Workload("decode-fp8kv-64x8k", even(64, 8192), kv_dtype=E4M3),
    Workload("decode-spec4-32x8k", even(32, 8192), q_len=4),
)

# Shapes away from the tuned path. They are held against the read floor, not against peers.
EXTRA = (
    Workload("extra-page1-64x4k", even(64, 4096), page_size=1),
    Workload("extra-d256-32x4k", even(32, 4096), num_q_heads=16, head_dim=256),
    Workload("extra-d80-64x4k", even(64, 4096), head_dim=80),
    Workload("extra-group1-16x4k", even(16, 4096), num_kv_heads=32),
    Workload("extra-group7-64x4k", even(64, 4096), num_q_heads=28, num_kv_heads=4),
    Workload("extra-h64-spec8-32x8k", even(32, 8192), num_q_heads=64, q_len=8),
    Workload("extra-h64-spec16-32x8k", even(32, 8192), num_q_heads=64, q_len=16),
    Workload("extra-tp8-1x32k", even(1, 32768), num_q_heads=8, num_kv_heads=1),
    Workload("extra-1024x128", even(1024, 128)),
    Workload("extra-window128-64x32k", even(64, 32768), window_left=127),
    Workload("extra-window4k-64x32k", even(64, 32768), window_left=4095),
    Workload("extra-hnd-64x4k", even(64, 4096), kv_layout="HND"),
    Workload("extra-fp8q-64x8k", even(64, 8192), q_dtype=E4M3, kv_dtype=E4M3),
)

# So little work that the GPU never holds the host back.
HOST_OVERHEAD = Workload("host-overhead", even(1, 16))
FIRST_RESULT = Workload("first-result", even(8, 1024))
