"""`BatchPrefillWithRaggedKVCacheWrapper`."""

from typing import Any

import torch
from torch import Tensor

from cubin_dispatch._ops.planned import PLANNED_RAGGED
from cubin_dispatch._torch.entry import Attended, lse_method_overloads
from cubin_dispatch.flashinfer._batch_prefill import PrefillWrapper, mask_operands
from cubin_dispatch.flashinfer._buffers import graph_buffer
from cubin_dispatch.flashinfer._indices import nearest_copy, read_spans, require_agreement
from cubin_dispatch.flashinfer._refusals import refuse_features
from cubin_dispatch.flashinfer._wrapper import (
    WRAPPER,
    checked_slopes,
    logit_options,
    returning_lse,
    wants_invariance,
)


class BatchPrefillWithRaggedKVCacheWrapper(PrefillWrapper):
    """Ragged queries over ragged K and V. `plan` once a step, then `run` once a layer."""

    _signature = WRAPPER.varied(PLANNED_RAGGED, widens_output=True)

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        variant_owns_mask: bool = False,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(
            float_workspace_buffer, kv_layout, backend, jit_args=jit_args, jit_kwargs=jit_kwargs,
            variant_owns_mask=variant_owns_mask, batch_invariant=batch_invariant,
        )  # fmt: skip
        if use_cuda_graph:
            batch_size, given = self._query_buffers(qo_indptr_buf, custom_mask_buf)
            offsets = graph_buffer("kv_indptr_buf", kv_indptr_buf, self.device, batch_size + 1)
            self._fix_buffers(batch_size, {**given, "kv_offsets": ("kv_indptr_buf", offsets)})

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: str | torch.dtype = "float16",
        kv_data_type: str | torch.dtype | None = None,
        o_data_type: str | torch.dtype | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: Tensor | None = None,
        o_indptr: Tensor | None = None,
        qo_indptr_cpu: Tensor | None = None,
        kv_indptr_cpu: Tensor | None = None,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        has_sinks: bool | None = None,
        alibi_slopes: Tensor | None = None,
    ) -> None:
        """Checks and copies a batch's offsets and masks.

        Offsets on the GPU are waited for, unless their copies on the CPU are given too.
        """
        refuse_features(use_token_head_sf=use_token_head_sf, has_sinks=has_sinks)
        logits = logit_options(
            causal, pos_encoding_mode, use_fp16_qk_reduction, window_left, logits_soft_cap,
            sm_scale, rope_scale, rope_theta,
        )  # fmt: skip
        planned = self._begin_plan(
            (num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo),
            ...,
            (q_data_type, kv_data_type, o_data_type),
            wants_invariance(fixed_split_size, disable_split_kv),
        )
        queries = read_spans(*nearest_copy("qo_indptr", qo_indptr, qo_indptr_cpu))
        keys = read_spans(*nearest_copy("kv_indptr", kv_indptr, kv_indptr_cpu), len(queries.lens))
        require_agreement("seq_lens_q", seq_lens_q, "qo_indptr", queries.lens)
        require_agreement("o_indptr", o_indptr, "qo_indptr", queries.offsets)
        require_agreement("seq_lens", seq_lens, "kv_indptr", keys.lens)
        require_agreement("v_indptr", v_indptr, "kv_indptr", keys.offsets)
        items = (prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len)
        contents = mask_operands(queries, keys.lens, (custom_mask, packed_custom_mask), items)
        if alibi_slopes is not None:
            contents["alibi_slopes"] = checked_slopes(alibi_slopes, pos_encoding_mode, planned)
        self._commit_queries(
            queries, planned._replace(batch_size=keys.lens.numel(), min_kv_tokens=keys.end), logits,
            {"kv_offsets": keys.offsets, **contents}, keys.lens, non_blocking,
            (max_token_per_sequence, uniform_q_len, max_sequence_kv),
        )  # fmt: skip

    @lse_method_overloads
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: float | Tensor | None,
        q_scale: float | Tensor | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        o_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        kv_cache_sf: Tensor | tuple[Tensor, Tensor] | None = None,
        lse_base: str = "log2",
        lse_layout: str = "NH",
    ) -> Attended:
        """Returns `out`, or `(out, lse)` with `return_lse`. `args` are scales of Q, K and V too.

        `o_scale` divides the output.
        """
        if kv_cache_sf is not None:
            refuse_features(kv_cache_sf=kv_cache_sf)
        return self._run(
            (q, k, v, out, lse), (q_scale, k_scale, v_scale, *args), return_lse, enable_pdl,
            o_scale=o_scale, lse_base=lse_base, lse_layout=lse_layout,
        )  # fmt: skip

    @lse_method_overloads
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        return_lse: bool = False,
    ) -> Attended:
        """`run`, once these options, defaults included, have replaced the plan's."""
        logits = logit_options(
            causal, pos_encoding_mode, use_fp16_qk_reduction, window_left, logits_soft_cap,
            sm_scale, rope_scale, rope_theta,
        )  # fmt: skip
        self._set_logits(logits)
        return self.run(q, k, v, return_lse=return_lse)

    begin_forward = plan
    run_return_lse = returning_lse(run)
    forward_return_lse = returning_lse(forward)
