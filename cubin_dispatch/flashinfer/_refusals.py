"""Refuses, by name, the FlashInfer arguments that select a feature we do not have."""

from typing import Any

from .._errors import UnsupportedProblemError

_NVFP4 = "NVFP4 needs a Blackwell GPU's kernels. Use bf16, fp16 or e4m3"
_SPARSE = "Sparse decode is not implemented. Pass a dense page table"
_PARALLEL = (
    "In-kernel context parallelism is not implemented. Attend over each rank's keys with "
    "return_lse=True, and merge the parts"
)
_ORDER = "Work is already balanced from the real lengths. Leave it out"

# Argument: the value that turns its feature off, and what to say about any other.
_FEATURES = {
    "o_sf_scale": (None, _NVFP4),
    "o_sf_vec_size": (None, _NVFP4),
    "kv_cache_sf": (None, _NVFP4),
    "enable_block_sparse_attention": (False, _SPARSE),
    "sparse_top_k": (0, _SPARSE),
    "cp_world": (1, _PARALLEL),
    "cp_rank": (0, _PARALLEL),
    "causal_seqlens_kv_global": (None, _PARALLEL),
    "bf16q_fp8kv_transform_mode": (None, "There is one way to read an e4m3 cache. Leave it out"),
    "request_order": (None, _ORDER),
    "request_order_plan": (None, _ORDER),
}


def refuse_features(**arguments: Any) -> None:
    for name, value in arguments.items():
        off, advice = _FEATURES[name]
        if value is not None and not (isinstance(value, int) and value == off):
            raise UnsupportedProblemError(f"{name} must be {off}. {advice}.")
