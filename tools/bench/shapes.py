"""The workloads that are timed. `64x4k` is 64 requests of 4,096 keys.

The start of a name says which table it goes in: decode-, prefill- and mla- are the reference
workloads, and the same after extra- are shapes away from the tuned path. Those named varied- are
only in the table of batch invariance. Those named serving- and shared- are an engine's steps.
"""

import math
import random
from typing import Any

from tools.bench.workloads import E4M3, Workload

Lengths = tuple[int, ...]


def even(num_requests: int, length: int) -> Lengths:
    return (length,) * num_requests


def log_normal(num_requests: int, *, median: int, longest: int) -> Lengths:
    """A few long requests among many short ones, the same on every run."""
    generator = random.Random(0)
    draws = (generator.lognormvariate(math.log(median), 1.1) for _ in range(num_requests))
    return tuple(min(longest, int(draw) + 1) for draw in draws)


def uniform(num_requests: int, shortest: int, longest: int) -> Lengths:
    generator = random.Random(0)
    return tuple(generator.randint(shortest, longest) for _ in range(num_requests))


def decode(name: str, kv_lens: Lengths, q_len: int = 1, **fields: Any) -> Workload:
    return Workload(name, "decode", even(len(kv_lens), q_len), kv_lens, **fields)


def prefill(name: str, q_lens: Lengths, cached: int = 0, **fields: Any) -> Workload:
    """Unpaged by default. Each request has `cached` keys before its queries."""
    kv_lens = tuple(cached + q_len for q_len in q_lens)
    return Workload(name, "prefill", q_lens, kv_lens, **{"page_size": None, **fields})


def mla(name: str, kv_lens: Lengths, num_heads: int, q_len: int = 1, **fields: Any) -> Workload:
    """A layer of DeepSeek-V3."""
    latent = {"num_kv_heads": 1, "head_dim": 576, "head_dim_v": 512, "page_size": 64}
    return Workload(name, "mla", even(len(kv_lens), q_len), kv_lens, num_heads, **latent | fields)


def step(name: str, decodes: Lengths, *chunks: tuple[int, int], **fields: Any) -> Workload:
    """One paged batch: the KV length of each decode row, then each chunk's q_len and KV length."""
    q_lens, kv_lens = zip(*((1, kv_len) for kv_len in decodes), *chunks, strict=True)
    return Workload(name, "prefill", q_lens, kv_lens, **fields)


def _heads(query: int, kv: int) -> dict[str, int]:
    return {"num_q_heads": query, "num_kv_heads": kv}


def _width(head_dim: int) -> dict[str, int]:
    return {"head_dim": head_dim, "head_dim_v": head_dim}


_WIDE = {**_heads(32, 4), **_width(512)}  # a global layer of Gemma 4
_FP8 = {"q_dtype": E4M3, "kv_dtype": E4M3}
_SCALED_TOP_2K = {"kv_dtype": E4M3, "scaled_rows": True, "top_k": 2048}
_SKEWED = log_normal(64, median=2000, longest=32768)
_LONG = even(1, 16384)
_CHUNKS = {"q_lens": even(2, 2048), "cached": 14336}
_MASKED_CHUNKS = {**_CHUNKS, "page_size": 16, "causal": False, "masked": True}

REFERENCE = (
    decode("decode-64x4k", even(64, 4096)),
    decode("decode-256x1k", even(256, 1024)),
    decode("decode-1x32k", even(1, 32768)),
    decode("decode-1x1k", even(1, 1024)),
    decode("decode-skewed", _SKEWED),
    decode("decode-tp8-64x8k", even(64, 8192), **_heads(8, 1)),
    decode("decode-d64-64x4k", even(64, 4096), **_heads(64, 8), **_width(64)),
    decode("decode-page256", even(64, 4096), page_size=256),
    decode("decode-fp8kv-64x8k", even(64, 8192), kv_dtype=E4M3),
    decode("decode-spec4-32x8k", even(32, 8192), q_len=4),
    prefill("prefill-1x16k", _LONG),
    prefill("prefill-4x4k", even(4, 4096)),
    prefill("prefill-full-2x8k", even(2, 8192), causal=False),
    prefill("prefill-mix", log_normal(32, median=400, longest=4096)),
    prefill("prefill-fp8-1x16k", _LONG, **_FP8),
    prefill("prefill-paged-2x2k-16k", **_CHUNKS, page_size=16),
    mla("mla-h16-64x8k", even(64, 8192), 16),
    mla("mla-h128-64x4k", even(64, 4096), 128),
    mla("mla-h128-mtp2-64x4k", even(64, 4096), 128, q_len=2),
)

EXTRA = (
    decode("extra-decode-page1-64x4k", even(64, 4096), page_size=1),
    decode("extra-decode-page48-64x4k", even(64, 4096), page_size=48),
    decode("extra-decode-page100-64x4k", even(64, 4096), page_size=100),
    decode("extra-decode-d256-32x4k", even(32, 4096), **_heads(16, 8), **_width(256)),
    decode("extra-decode-d512-32x4k", even(32, 4096), **_WIDE),
    decode("extra-decode-d512-fp8kv-32x8k", even(32, 8192), **_WIDE, kv_dtype=E4M3),
    decode("extra-decode-d512-spec2-32x4k", even(32, 4096), q_len=2, **_WIDE),
    decode("extra-decode-d80-64x4k", even(64, 4096), **_width(80)),
    decode("extra-decode-group1-16x4k", even(16, 4096), **_heads(32, 32)),
    decode("extra-decode-group7-64x4k", even(64, 4096), **_heads(28, 4)),
    decode("extra-decode-h64-spec8-32x8k", even(32, 8192), q_len=8, **_heads(64, 8)),
    decode("extra-decode-h64-spec16-32x8k", even(32, 8192), q_len=16, **_heads(64, 8)),
    decode("extra-decode-tp8-1x32k", even(1, 32768), **_heads(8, 1)),
    decode("extra-decode-1024x128", even(1024, 128)),
    decode("extra-decode-window128-64x32k", even(64, 32768), window_left=127),
    decode("extra-decode-window4k-64x32k", even(64, 32768), window_left=4095),
    decode("extra-decode-hnd-64x4k", even(64, 4096), kv_layout="HND"),
    decode("extra-decode-fp8q-64x8k", even(64, 8192), **_FP8),
    prefill("extra-prefill-d64-1x16k", _LONG, **_width(64)),
    prefill("extra-prefill-d256-1x16k", _LONG, **_heads(16, 4), **_width(256)),
    prefill("extra-prefill-d512-1x8k", even(1, 8192), **_WIDE),
    prefill("extra-prefill-d512-paged-2k-8k", (2048,), cached=6144, page_size=16, **_WIDE),
    prefill("extra-prefill-d192-128-1x16k", _LONG, **_heads(16, 16), head_dim=192),
    prefill("extra-prefill-window4k-1x16k", _LONG, window_left=4095),
    prefill("extra-prefill-window4k-1x32k", even(1, 32768), window_left=4095),
    prefill("extra-prefill-page1-2x2k-16k", **_CHUNKS, page_size=1),
    prefill("extra-prefill-page48-2x2k-16k", **_CHUNKS, page_size=48),
    prefill("extra-prefill-page100-2x2k-16k", **_CHUNKS, page_size=100),
    prefill("extra-prefill-mask-2x2k-16k", **_MASKED_CHUNKS),
    prefill("extra-prefill-blocks-2x2k-16k", **_MASKED_CHUNKS, block_sparse=True),
    prefill("extra-prefill-fp8kv-2x2k-16k", **_CHUNKS, page_size=16, kv_dtype=E4M3),
    prefill("extra-prefill-fp8-2x2k-16k", **_CHUNKS, page_size=16, **_FP8),
    mla("extra-mla-h16-1x32k", even(1, 32768), 16),
    mla("extra-mla-h128-1x32k", even(1, 32768), 128),
    mla("extra-mla-h16-1x1k", even(1, 1024), 16),
    mla("extra-mla-h16-skewed", _SKEWED, 16),
    mla("extra-mla-h128-skewed", _SKEWED, 128),
    mla("extra-mla-fp8-h16-64x8k", even(64, 8192), 16, **_FP8),
    mla("extra-mla-fp8-h128-64x4k", even(64, 4096), 128, **_FP8),
    mla("extra-mla-top2k-h128-128x8k", even(128, 8192), 128, top_k=2048),
    mla("extra-mla-fp8-top2k-h128-128x8k", even(128, 8192), 128, top_k=2048, **_FP8),
    mla("extra-mla-fp8kv-h16-64x8k", even(64, 8192), 16, kv_dtype=E4M3),
    mla("extra-mla-fp8kv-h128-64x4k", even(64, 4096), 128, kv_dtype=E4M3),
    mla("extra-mla-ds-top2k-h16-128x8k", even(128, 8192), 16, **_SCALED_TOP_2K),
    mla("extra-mla-ds-top2k-h128-128x8k", even(128, 8192), 128, **_SCALED_TOP_2K),
    mla("extra-mla-page1-h16-64x8k", even(64, 8192), 16, page_size=1),
    mla("extra-mla-page1-h128-64x4k", even(64, 4096), 128, page_size=1),
)

_TP8 = _heads(8, 1)
_GROUPS = {"decodes": even(128, 4096 + 256), "shared_prefix": 4096, "num_groups": 8}
SERVING = (
    step("serving-mixed-64x4k+2k", even(64, 4096), (2048, 8192)),
    step("serving-mixed-128skew+512", log_normal(128, median=1500, longest=32768), (512, 4096)),
    step("serving-mixed-32x16k+1k", even(32, 16384), (1024, 16384)),
    step("serving-mixed-8x32k+256", even(8, 32768), (256, 256)),
    step("serving-mixed-200x1k+4x400", even(200, 1024), *[(400, 400)] * 4),
    step("serving-mixed-tp8-64x8k+2k", even(64, 8192), (2048, 8192), **_TP8),
    step("serving-extend-1x32-64k", (), (32, 65536)),
    step("serving-extend-1x256-100k", (), (256, 102400)),
    step("serving-extend-4x64-32k", (), *[(64, 32768)] * 4),
    step("serving-extend-tp8-1x512-32k", (), (512, 32768), **_TP8),
    step("serving-extend-h64-32x16-8k", (), *[(16, 8192)] * 32, **_heads(64, 8)),
    step("serving-prompt-1x128", (), (128, 128)),
    step("serving-prompt-1x1k", (), (1024, 1024)),
    step("serving-prompt-tp8-1x4k", (), (4096, 4096), **_TP8),
    step("serving-small-4x2k", even(4, 2048)),
    step("serving-small-16x1k", even(16, 1024)),
    step("serving-small-tp8-8x8k", even(8, 8192), **_TP8),
    step("serving-small-tp8-1x32k", even(1, 32768), **_TP8),
    step("serving-fp8-mixed-64x4k+2k", even(64, 4096), (2048, 8192), **_FP8),
    step("serving-fp8-chunk-2k-16k", (), (2048, 16384), **_FP8),
    step("shared-8k-64x256", even(64, 8192 + 256), shared_prefix=8192),
    step("shared-2k-256x128", even(256, 2048 + 128), shared_prefix=2048),
    step("shared-4k-8x16x256", **_GROUPS),
    step("shared-4k-8x16x256-interleaved", **_GROUPS, interleaved=True),
)

# Large batches of equal lengths flatter batch invariance, which cannot balance work as freely.
VARIED = (
    decode("varied-decode-64", uniform(64, 500, 7700)),
    mla("varied-mla-h16-64", uniform(64, 1000, 15400), 16),
    mla("varied-mla-h128-64", uniform(64, 500, 7700), 128),
    mla("varied-mla-h128-256", uniform(256, 500, 7700), 128),
    mla("varied-mla-h128-8x8k", even(8, 8192), 128),
)

# So little work that the GPU never holds the host back.
HOST_DECODE = decode("host-decode", even(1, 16))
HOST_RAGGED = prefill("host-ragged", even(1, 16))
HOST_PAGED = prefill("host-paged", even(1, 16), page_size=16)
HOST_MLA = mla("host-mla", even(1, 16), 16)

# The largest of a server's steps. Their tables are as wide as SERVER_TABLE_WIDTH.
SERVER_STEPS = (
    decode("host-steps-decode", even(256, 16)),
    prefill("host-steps-prefill", even(256, 8), cached=8, page_size=16),
    mla("host-steps-mla", even(256, 16), 16),
)
SERVER_TABLE_WIDTH = 1024

# Planning looks at every request, so these have an engine's batch.
PLAN_DECODE = decode("host-plan-decode", even(64, 4096))
PLAN_PREFILL = prefill("host-plan-prefill", even(8, 512), cached=3584, page_size=16)

FIRST_RESULT = decode("first-result", even(8, 1024))
