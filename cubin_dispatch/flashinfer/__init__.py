"""FlashInfer's names and signatures. Each argument is honoured, or refused by name."""

from . import cascade, decode, mla, prefill, utils
from .cascade import merge_state, merge_state_in_place, merge_states
from .prefill import (
    single_prefill_with_kv_cache,
    single_prefill_with_kv_cache_return_lse,
    trtllm_fmha_v2_prefill,
)

__all__ = [
    "cascade",
    "decode",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "mla",
    "prefill",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "trtllm_fmha_v2_prefill",
    "utils",
]
