"""FlashInfer's names and signatures. Each argument is honoured, or refused by name."""

from . import decode, mla, prefill, utils
from .prefill import (
    single_prefill_with_kv_cache,
    single_prefill_with_kv_cache_return_lse,
    trtllm_fmha_v2_prefill,
)

__all__ = [
    "decode",
    "mla",
    "prefill",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "trtllm_fmha_v2_prefill",
    "utils",
]
