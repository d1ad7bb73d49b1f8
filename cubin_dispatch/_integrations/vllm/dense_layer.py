"""One dense layer's calls."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_group
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.v1.attention.backend import AttentionImpl, AttentionType
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce

from cubin_dispatch._api.attention import prefill, prefill_ragged
from cubin_dispatch._api.merge import merge
from cubin_dispatch._api.write_cache import write_cache
from cubin_dispatch._integrations.vllm.declare import CACHE_DTYPES, refuse, refuse_options
from cubin_dispatch._integrations.vllm.dense_step import Step

ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)  # which have no cache
_ONE_WAY_ALIBI = "alibi_slopes where a token sees later keys"


class DenseImpl(AttentionImpl):
    can_return_lse_for_decode = supports_dcp = True
    lse_base_on_e = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,  # the layer passes that one's cache
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        refuse_options(**others)
        if alibi_slopes is not None and attn_type != AttentionType.DECODER:
            refuse(_ONE_WAY_ALIBI)
        # vLLM's own back ends disagree on what such a window means.
        if sliding_window is not None and attn_type in (
            AttentionType.ENCODER, AttentionType.ENCODER_DECODER
        ):  # fmt: skip
            refuse("a sliding window in cross-attention or in its encoder")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self._is_encoder = attn_type in ENCODERS
        self._slopes = alibi_slopes
        self._reach = None if sliding_window is None else sliding_window - 1
        self._options: dict[str, Any] = {
            "window_left": self._reach,
            "soft_cap": logits_soft_cap,
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
        }
        if self.dcp_world_size > 1:
            for feature, is_asked in (
                ("a sliding window", sliding_window is not None),
                ("alibi_slopes", alibi_slopes is not None),
                ("cross-attention", attn_type == AttentionType.ENCODER_DECODER),
                ("another layer's cache", kv_sharing_target_layer_name is not None),
                ("VLLM_BATCH_INVARIANT", envs.VLLM_BATCH_INVARIANT),
            ):
                if is_asked:
                    refuse(f"{feature} under decode context parallelism")
            is_all_to_all = get_current_vllm_config().parallel_config.dcp_comm_backend == "a2a"
            self._merge_ranks = dcp_a2a_lse_reduce if is_all_to_all else cp_lse_ag_out_rs

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return bool(quant_key == kFp8StaticTensorSym and self.dcp_world_size == 1)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """Our write, unlike vLLM's, lets attention start while it runs. K and V may be padded."""
        if not self._is_encoder:
            (pools, scales), tokens = self._cache_of(layer, kv_cache), len(slot_mapping)
            write_cache(
                key[:tokens], value[:tokens], pools, slot_mapping, kv_layout="HND", **scales
            )

    def _cache_of(self, layer: Any, kv_cache: Tensor) -> tuple[Any, dict[str, Any]]:
        """K's and V's pools, and their scales."""
        if kv_cache.dtype.itemsize > 1:
            return kv_cache.chunk(2, -1), {}
        pools = kv_cache.view(CACHE_DTYPES[self.kv_cache_dtype]).chunk(2, -1)
        return pools, {"k_scale": layer._k_scale, "v_scale": layer._v_scale}

    def _mask(self, causal: bool, key_ranges: Tensor | None = None) -> dict[str, Any]:
        if self._slopes is not None and (key_ranges is not None or not causal):
            refuse(_ONE_WAY_ALIBI)
        if key_ranges is not None:
            return {"causal": False, "key_ranges": key_ranges}
        return {"causal": causal, "window_right": None if causal else self._reach}

    def _over_cache(
        self, layer: Any, query: Tensor, kv_cache: Tensor, step: Step, **options: Any
    ) -> Any:
        pools, scales = self._cache_of(layer, kv_cache)
        heeds_images = step.key_ranges is not None and layer.use_mm_prefix
        mask = self._mask(step.causal, step.key_ranges if heeds_images else None)
        return prefill(
            query, pools, step.block_table, step.seq_lens, step.query_start_loc, step.max_query_len,
            kv_layout="HND", softmax_scale=self.scale, **scales, **mask, **options, **self._options,
        )  # fmt: skip

    def _over_new_tokens(self, qkv: tuple[Tensor, ...], step: Step, **options: Any) -> Any:
        offsets, mask = step.query_start_loc, self._mask(step.causal and not self._is_encoder)
        return prefill_ragged(
            *qkv, offsets, offsets, step.max_query_len, softmax_scale=self.scale, **mask,
            **self._options, **options,
        )  # fmt: skip

    def _over_ranks(
        self, layer: Any, qkv: tuple[Tensor, ...], kv_cache: Tensor, step: Step, **options: Any
    ) -> None:
        """Each rank takes all ranks' heads over its share of the earlier tokens."""
        group = get_dcp_group()
        queries = group.all_gather(qkv[0].contiguous(), dim=1)
        share = replace(step, seq_lens=step.context_lens, causal=False)  # type: ignore[arg-type]
        part = self._over_cache(layer, queries, kv_cache, share, return_lse=True)
        earlier = self._merge_ranks(*part, group, return_lse=True, is_lse_base_on_e=False)
        new = self._over_new_tokens(qkv, step, return_lse=True, **options)
        merge(*new, *earlier, in_place=True)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if self._slopes is not None and "alibi_slopes" not in self._options:
            # A tensor that was made along with the weights would be lost in a deep sleep.
            slopes = torch.tensor(self._slopes, dtype=torch.float32, device=query.device)
            self._options["alibi_slopes"] = slopes
        if (step := attn_metadata) is None:  # vLLM is measuring memory
            return output.zero_()
        # A model can decide on these after vLLM has asked its questions.
        if query.dtype.itemsize == 1 or output_block_scale is not None:
            refuse("a quantised query, or a block-scaled output")

        options: dict[str, Any] = {"out": output, "sinks": self.sinks}
        if output_scale is not None:
            options["out_scale"] = output_scale.reciprocal()
        if self._is_encoder:
            self._over_new_tokens((query, key, value), step, **options)
        elif step.context_lens is None:
            self._over_cache(layer, query, kv_cache, step, **options)
        else:
            self._over_ranks(layer, (query, key, value), kv_cache, step, **options)
        return output
