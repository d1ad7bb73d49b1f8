"""`BatchPrefillWithPagedKVCacheWrapper`."""

from typing import Any

import torch
from torch import Tensor

from cubin_dispatch._ops.checks import integer
from cubin_dispatch._ops.paged import split_cache
from cubin_dispatch._torch.entry import Attended, lse_method_overloads
from cubin_dispatch.flashinfer._batch_prefill import PrefillWrapper, mask_operands
from cubin_dispatch.flashinfer._buffers import graph_buffer
from cubin_dispatch.flashinfer._indices import Pages, read_spans, require_agreement
from cubin_dispatch.flashinfer._refusals import refuse_features
from cubin_dispatch.flashinfer._wrapper import (
    WRAPPER,
    checked_slopes,
    logit_options,
    returning_lse,
    wants_invariance,
)


class BatchPrefillWithPagedKVCacheWrapper(PrefillWrapper):
    """Ragged queries over a paged cache. `plan` once a step, then `run` once a layer."""

    _signature = WRAPPER.varied(
        spelling={
            "page_offsets": "paged_kv_indptr",
            "page_table": "paged_kv_indices",
            "last_page_len": "paged_kv_last_page_len",
        }
    )

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(
            float_workspace_buffer, kv_layout, backend, jit_args=jit_args, jit_kwargs=jit_kwargs,
            variant_owns_mask=variant_owns_mask, batch_invariant=batch_invariant,
        )  # fmt: skip
        if max_total_num_rows is not None:
            self._max_total_num_rows = integer("max_total_num_rows", max_total_num_rows, least=0)
        if use_cuda_graph:
            batch_size, given = self._query_buffers(qo_indptr_buf, custom_mask_buf)
            for field, name, buffer, size in (
                ("page_offsets", "paged_kv_indptr_buf", paged_kv_indptr_buf, batch_size + 1),
                ("page_table", "paged_kv_indices_buf", paged_kv_indices_buf, None),
            ):
                given[field] = name, graph_buffer(name, buffer, self.device, size)
            self._fix_buffers(batch_size, given)

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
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
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
        alibi_slopes: Tensor | None = None,
    ) -> None:
        """Checks and copies a batch's index tensors and masks, from the CPU or the GPU.

        `qo_indptr` counts tokens and `paged_kv_indptr` pages. Offsets on the GPU are waited for.
        """
        refuse_features(
            use_token_head_sf=use_token_head_sf, v_sf_swizzled=v_sf_swizzled, has_sinks=has_sinks
        )
        logits = logit_options(
            causal, pos_encoding_mode, use_fp16_qk_reduction, window_left, logits_soft_cap,
            sm_scale, rope_scale, rope_theta,
        )  # fmt: skip
        planned = self._begin_plan(
            (num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo),
            page_size,
            (q_data_type, kv_data_type, o_data_type),
            wants_invariance(fixed_split_size, disable_split_kv),
        )
        queries = read_spans("qo_indptr", qo_indptr)
        require_agreement("seq_lens_q", seq_lens_q, "qo_indptr", queries.lens)
        pages = Pages(
            paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, seq_lens, block_tables
        )
        planned = planned._replace(batch_size=queries.lens.numel())
        contents = self._read_pages(pages, planned)
        kv_lens = contents["kv_lens"]
        items = (prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len)
        contents |= mask_operands(queries, kv_lens, (custom_mask, packed_custom_mask), items)
        if alibi_slopes is not None:
            contents["alibi_slopes"] = checked_slopes(alibi_slopes, pos_encoding_mode, planned)
        bounds = (max_token_per_sequence, uniform_q_len, max_sequence_kv)
        self._commit_queries(queries, planned, logits, contents, kv_lens, non_blocking, bounds)

    @lse_method_overloads
    def run(
        self,
        q: Tensor,
        paged_kv_cache: Tensor | tuple[Tensor, Tensor],
        *args: float | Tensor | None,
        q_scale: float | Tensor | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        kv_cache_sf: Tensor | tuple[Tensor, Tensor] | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Attended:
        """Returns `out`, or `(out, lse)` with `return_lse`. `args` are scales of Q, K and V too."""
        if use_fp16_softmax is not None or uses_spcompress is not None:
            refuse_features(use_fp16_softmax=use_fp16_softmax, uses_spcompress=uses_spcompress)
        key, value = split_cache(paged_kv_cache)
        return self._run(
            (q, key, value, out, lse), (q_scale, k_scale, v_scale, *args),
            return_lse, enable_pdl, window_left, sinks=sinks, kv_cache_sf=kv_cache_sf,
            skip_softmax=skip_softmax_threshold_scale_factor, lse_base=lse_base,
            lse_layout=lse_layout,
        )  # fmt: skip

    @lse_method_overloads
    def forward(
        self,
        q: Tensor,
        paged_kv_cache: Tensor | tuple[Tensor, Tensor],
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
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
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=return_lse)

    begin_forward = plan
    run_return_lse = returning_lse(run)
    forward_return_lse = returning_lse(forward)
