"""What dense and sparse MLA share: the call over a latent cache, and asking about it."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from cubin_dispatch._api.attention import LatentRows, mla_decode
from cubin_dispatch._core.problem import SCALED_ROW_BYTES
from cubin_dispatch._integrations.vllm import DENSE
from cubin_dispatch._integrations.vllm.declare import Backend, meta, refusal, refuse_options
from cubin_dispatch._ops.mla import may_stay_apart
from cubin_dispatch.selectors._registry import needs_of

SCALED_ROWS = "fp8_ds_mla"  # a cache whose rows hold their own scales
_MOST_WIDENED_HEADS = 16  # Hopper multiplies so few in fp16, so an 8-bit query would gain nothing


def _may_round_query(model_dtype: torch.dtype, kv_cache_dtype: str) -> bool:
    """An 8-bit query gives a bf16 output."""
    return model_dtype == torch.bfloat16 and kv_cache_dtype != SCALED_ROWS


class LatentImpl:
    """Comes before one of vLLM's MLA classes."""

    can_return_lse_for_decode = supports_dcp = True
    lse_base_on_e = False
    supports_pcp = False

    scale: float
    num_heads: int
    dcp_world_size: int
    kv_lora_rank: int
    kv_cache_dtype: str
    need_to_return_lse_for_decode: bool

    def __init__(self, **layer: Any) -> None:
        unread = ("alibi_slopes", "sliding_window", "logits_soft_cap", "sinks")
        refuse_options(**{name: layer.get(name) for name in unread})
        super().__init__(**layer)
        self._needs = needs_of(current_platform.get_device_capability().to_int())
        config = get_current_vllm_config()
        may_round = _may_round_query(config.model_config.dtype, self.kv_cache_dtype)
        gains = self.num_heads * self.dcp_world_size > _MOST_WIDENED_HEADS
        gains = gains and not self._needs.unrounded_mla_query
        self.supports_quant_query_input = may_round and (gains or self._needs.plain_mla)
        # One flag should choose both kernels. The layer reads this just after it has made us.
        chosen = config.attention_config
        chosen.mla_prefill_backend = chosen.mla_prefill_backend or MLAPrefillBackendEnum[DENSE]

    def attend(
        self, layer: Any, query: LatentRows, cache: Tensor, *keys: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        scale: float | Tensor = self.scale
        if cache.dtype.itemsize == 1 and self.kv_cache_dtype != SCALED_ROWS:
            scale, options["out_scale"] = layer._k_scale * scale, layer._k_scale
            if self.supports_quant_query_input:
                scale = scale * layer._q_scale
        if isinstance(query, tuple) and (self._needs.whole_mla_query or not may_stay_apart(*query)):
            query = torch.cat(query, -1) if query[1].shape[-1] else query[0]
        result = mla_decode(
            query,
            cache,
            *keys,
            softmax_scale=scale,
            latent_dim=self.kv_lora_rank,
            return_lse=self.need_to_return_lse_for_decode,
            **options,
        )
        return result if isinstance(result, tuple) else (result, None)


class LatentBackend(Backend):
    is_mla = classmethod(lambda cls: True)

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        """vLLM presents a larger block as several of these."""
        return [64, 32, 16]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 64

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
        config = get_current_vllm_config()
        model, ranks = config.model_config.hf_text_config, config.parallel_config
        heads = config.model_config.get_num_attention_heads(ranks)
        # A draft model is asked about under its target's config, which may lack these.
        top_k = getattr(model, "index_topk", 2048) if asked["use_sparse"] else None
        is_scaled = asked["kv_cache_dtype"] == SCALED_ROWS
        may_round = cache_dtype.itemsize == 1 and _may_round_query(dtype, asked["kv_cache_dtype"])
        if may_round and needs_of(capability.to_int()).plain_mla:
            dtype = cache_dtype
        row = (SCALED_ROW_BYTES, torch.uint8) if is_scaled else (head_size, cache_dtype)
        return refusal(
            capability,
            mla_decode,
            meta(1, heads * ranks.decode_context_parallel_size, head_size, dtype=dtype),
            meta(2, 1 if top_k else page_size, row[0], dtype=row[1]),
            meta(1, top_k or 2),
            meta(1),
            softmax_scale=1.0,
            latent_dim=getattr(model, "kv_lora_rank", 512),
            top_k=top_k,
            causal=not asked.get("use_non_causal"),
        )
