"""Refuses, by name, the FlashInfer arguments that select a feature we do not have."""

from typing import Any

from cubin_dispatch._core.errors import UnsupportedProblemError

_VARIANT = "No kernel here is built so. Leave it out"
_SPARSE = "Sparse decode is not implemented. Pass a dense page table"
_PARALLEL = (
    "In-kernel context parallelism is not implemented. Attend over each rank's keys with "
    "return_lse=True, and merge the parts"
)
_ORDER = "Work is already balanced from the real lengths. Leave it out"
_ROPE = "No kernel here applies RoPE. Apply it to q and k beforehand"
_JIT = "Nothing is compiled at run time, so there are no custom variants. Leave it out"
_BLOCKS = "All heads share one list of whole blocks. Pass indptr, indices and a mask"
_SAGE = "Blocks have no scales of their own. Pass scale_q, scale_k and scale_v to run"
_SEGMENTS = "List both caches' rows in sparse_indices, and count them in sparse_topk_lens"
_NVFP4 = "NVFP4 needs a paged wrapper or a trtllm function, on Blackwell"
_PROFILER = "No kernel here records its own events. Use torch.profiler"
_QUANTIZED = "The output is bf16. Rotate and quantize it afterwards"

# Argument: the value that turns its feature off, and what to say about any other.
_FEATURES = {
    "kv_cache_sf": (None, _NVFP4),
    "use_fp16_softmax": (False, _VARIANT),
    "uses_spcompress": (False, _VARIANT),
    "cute_dsl_impl": ("auto", _VARIANT),
    "enable_dcp": (False, _PARALLEL),
    "enable_block_sparse_attention": (False, _SPARSE),
    "sparse_top_k": (0, _SPARSE),
    "cp_world": (1, _PARALLEL),
    "cp_rank": (0, _PARALLEL),
    "causal_seqlens_kv_global": (None, _PARALLEL),
    "bf16q_fp8kv_transform_mode": (None, "There is one way to read an e4m3 cache. Leave it out"),
    "request_order": (None, _ORDER),
    "request_order_plan": (None, _ORDER),
    "jit_args": (None, _JIT),
    "jit_kwargs": (None, _JIT),
    "rope_scale": (None, _ROPE),
    "rope_theta": (None, _ROPE),
    "use_fp16_qk_reduction": (False, _VARIANT),
    "variant_owns_mask": (False, _JIT),
    # The wrappers' constructors have it, and there it promises the same bits in decode and prefill.
    "batch_invariant": (False, "For the same bits in any batch, plan with disable_split_kv=True"),
    "has_sinks": (None, "Each run may pass sinks or not. Leave it out"),
    "use_token_head_sf": (False, "No kernel reads a scale for each token. Pass k_scale to run"),
    "v_sf_swizzled": (False, "The GPU's kernels fix the layout of NVFP4 scales. Leave it out"),
    **dict.fromkeys(("block_mask", "kv_block_lens", "q2k_indices", "q2k_num"), (None, _BLOCKS)),
    **dict.fromkeys(("kv_splits", "use_clc"), (None, _ORDER)),
    **dict.fromkeys(("q_scale", "k_scale", "v_scale"), (None, _SAGE)),
    **dict.fromkeys(
        ("swa_topk_lens", "extra_sparse_indices", "extra_sparse_topk_lens", "hca_swa_indices",
         "hca_compressed_block_tables", "hca_seq_lens", "hca_sparse_indices_format"),
        (None, _SEGMENTS),
    ),
    **dict.fromkeys(("k_sf_cache", "v_sf_cache"), (None, _NVFP4)),
    **dict.fromkeys(("kv_len", "page_table"), (None, "Pass seq_lens and block_tables to plan")),
    "ckv_scale_arr": (None, "No kernel reads a scale for each token. Pass ckv_scale"),
    "use_profiler": (False, _PROFILER),
    "profiler_buffer": (None, _PROFILER),
    "hca_is_causal": (True, _SEGMENTS),
    "hca_use_persistent": (False, _VARIANT),
    "sparse_topk_lens_offset": (0, "Add it to sparse_topk_lens"),
    "kv_cache_format": ("fp8", "Packed caches are not read. Pass plain bf16 or e4m3 rows"),
    **dict.fromkeys(("dsv4_inv_rope_cos_sin_cache", "dsv4_output_scale"), (None, _QUANTIZED)),
}  # fmt: skip


def refuse_features(**arguments: Any) -> None:
    for name, value in arguments.items():
        off, advice = _FEATURES[name]
        if value is not None and not (isinstance(value, (int, str)) and value == off):
            raise UnsupportedProblemError(f"{name} must be {off!r}. {advice}.")


def wants_alibi(pos_encoding_mode: Any) -> bool:
    if not isinstance(pos_encoding_mode, str) or pos_encoding_mode not in ("NONE", "ALIBI"):
        raise UnsupportedProblemError(f"pos_encoding_mode must be 'NONE' or 'ALIBI'. {_ROPE}.")
    return pos_encoding_mode == "ALIBI"
