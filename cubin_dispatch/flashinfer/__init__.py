"""FlashInfer's names and signatures. Each argument is honoured, or refused by name.

Names load on first use, since a program needs few of them and all would delay its first result.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cubin_dispatch.flashinfer.xqa import xqa  # at once, or its module could take its name

if TYPE_CHECKING:
    from cubin_dispatch.flashinfer import (
        attention,
        cascade,
        decode,
        mla,
        page,
        prefill,
        sparse,
        utils,
    )
    from cubin_dispatch.flashinfer.attention import (
        BatchAttention,
        BatchAttentionWithAttentionSinkWrapper,
    )
    from cubin_dispatch.flashinfer.cascade import (
        MultiLevelCascadeAttentionWrapper,
        merge_state,
        merge_state_in_place,
        merge_states,
    )
    from cubin_dispatch.flashinfer.decode import (
        BatchDecodeWithPagedKVCacheWrapper,
        CUDAGraphBatchDecodeWithPagedKVCacheWrapper,
        fast_decode_plan,
        single_decode_with_kv_cache,
    )
    from cubin_dispatch.flashinfer.mla import BatchMLAPagedAttentionWrapper
    from cubin_dispatch.flashinfer.page import (
        append_paged_kv_cache,
        append_paged_mla_kv_cache,
        get_batch_indices_positions,
        get_seq_lens,
    )
    from cubin_dispatch.flashinfer.prefill import (
        BatchPrefillWithPagedKVCacheWrapper,
        BatchPrefillWithRaggedKVCacheWrapper,
        single_prefill_with_kv_cache,
        single_prefill_with_kv_cache_return_lse,
        trtllm_fmha_v2_prefill,
    )
    from cubin_dispatch.flashinfer.sparse import BlockSparseAttentionWrapper

__all__ = [
    "BatchAttention",
    "BatchAttentionWithAttentionSinkWrapper",
    "BatchDecodeWithPagedKVCacheWrapper",
    "BatchMLAPagedAttentionWrapper",
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "BlockSparseAttentionWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "MultiLevelCascadeAttentionWrapper",
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "attention",
    "cascade",
    "decode",
    "fast_decode_plan",
    "get_batch_indices_positions",
    "get_seq_lens",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
    "mla",
    "page",
    "prefill",
    "single_decode_with_kv_cache",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "sparse",
    "trtllm_fmha_v2_prefill",
    "utils",
    "xqa",
]

_MODULE_OF = {
    "BatchAttention": "attention",
    "BatchAttentionWithAttentionSinkWrapper": "attention",
    "BatchDecodeWithPagedKVCacheWrapper": "decode",
    "BatchMLAPagedAttentionWrapper": "mla",
    "BatchPrefillWithPagedKVCacheWrapper": "prefill",
    "BatchPrefillWithRaggedKVCacheWrapper": "prefill",
    "BlockSparseAttentionWrapper": "sparse",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper": "decode",
    "MultiLevelCascadeAttentionWrapper": "cascade",
    "append_paged_kv_cache": "page",
    "append_paged_mla_kv_cache": "page",
    "fast_decode_plan": "decode",
    "get_batch_indices_positions": "page",
    "get_seq_lens": "page",
    "merge_state": "cascade",
    "merge_state_in_place": "cascade",
    "merge_states": "cascade",
    "single_decode_with_kv_cache": "decode",
    "single_prefill_with_kv_cache": "prefill",
    "single_prefill_with_kv_cache_return_lse": "prefill",
    "trtllm_fmha_v2_prefill": "prefill",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f".{_MODULE_OF.get(name, name)}", __name__)
    value = globals()[name] = getattr(module, name) if name in _MODULE_OF else module
    return value


def __dir__() -> list[str]:
    return __all__
