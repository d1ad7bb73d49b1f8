"""The back end for every layer but MLA: decoders, encoders and cross-attention."""

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionType, MultipleOf

from cubin_dispatch._api.attention import prefill, prefill_ragged
from cubin_dispatch._integrations.vllm import DENSE
from cubin_dispatch._integrations.vllm.declare import Backend, meta, refusal
from cubin_dispatch._integrations.vllm.dense_layer import ENCODERS, DenseImpl
from cubin_dispatch._integrations.vllm.dense_step import DenseBuilder


class DenseBackend(Backend):
    forward_includes_kv_cache_update = False
    supports_kv_cache_update_bypass = True

    # Whether a GPU's kernels have these is for `ask` to say.
    supports_sink = supports_sliding_window = supports_non_causal = classmethod(lambda cls: True)
    supports_batch_invariance = supports_per_head_quant_scales = classmethod(lambda cls: True)
    supports_mm_prefix = classmethod(lambda cls: True)
    supports_attn_type = classmethod(lambda cls, attn_type: True)

    get_name = staticmethod(lambda: DENSE)
    get_impl_cls = staticmethod(lambda: DenseImpl)
    get_builder_cls = staticmethod(lambda: DenseBuilder)

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """Given any choice, vLLM would pick odd sizes for hybrid models, and those are slow."""
        return [MultipleOf(16)]

    @classmethod
    def ask(
        cls,
        capability: Any,
        head_size: int,
        dtype: torch.dtype,
        cache_dtype: torch.dtype,
        page_size: int,
        asked: dict[str, Any],
    ) -> str | None:
        causal = asked["attn_type"] == AttentionType.DECODER and not asked.get("use_non_causal")
        reach = 127 if asked.get("has_sliding_window") else None
        options: dict[str, Any] = {
            "causal": causal,
            "window_left": reach,
            "window_right": None if causal else reach,
            "sinks": meta(8, dtype=dtype) if asked["has_sink"] else None,
            "batch_invariant": bool(asked.get("use_batch_invariant")),
        }
        query = meta(2, 8, head_size, dtype=dtype)
        if asked["attn_type"] in ENCODERS:
            call = (query, query, query, meta(2), meta(2), 2)
            return refusal(capability, prefill_ragged, *call, **options)
        if causal and asked["use_mm_prefix"]:
            options |= {"causal": False, "key_ranges": meta(2, 2)}
        pools = meta(2, 2, asked["block_size"] or page_size, 2 * head_size, dtype=cache_dtype)
        paged, scales = (query, pools.chunk(2, -1), meta(2, 2), meta(2)), None
        if cache_dtype.itemsize == 1:
            scales = meta(2 if asked["use_per_head_quant_scales"] else 1, dtype=torch.float32)
        return refusal(
            capability, prefill, *paged, meta(3), 2, kv_layout="HND", k_scale=scales,
            v_scale=scales, **options,
        )  # fmt: skip
