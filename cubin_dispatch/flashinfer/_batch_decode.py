"""`BatchDecodeWithPagedKVCacheWrapper`."""

from typing import Any

import torch
from torch import Tensor

from cubin_dispatch._core.errors import InvalidArgumentError
from cubin_dispatch._ops.checks import integer, one_of
from cubin_dispatch._ops.paged import split_cache
from cubin_dispatch._ops.planned import PLANNED_DECODE
from cubin_dispatch._torch.entry import Attended, lse_method_overloads
from cubin_dispatch.flashinfer._buffers import graph_buffer
from cubin_dispatch.flashinfer._indices import Pages, index_tensor, lens_on_device
from cubin_dispatch.flashinfer._refusals import refuse_features
from cubin_dispatch.flashinfer._wrapper import (
    WRAPPER,
    Wrapper,
    checked_slopes,
    logit_options,
    returning_lse,
    wants_invariance,
)


def _causal_and_reach(q_len: int, is_causal: Any, window_right: Any) -> tuple[bool, int | None]:
    """The native `causal` and `window_right`. The default of 0 gives way to `is_causal=False`."""
    one_of("is_causal", is_causal, (None, False, True))
    reach = integer("window_right", window_right, least=-1) or None
    if not is_causal:
        return is_causal is None and reach is None, reach
    if reach and q_len > 1:
        raise InvalidArgumentError(
            f"window_right={reach} shows later keys, which is_causal=True hides. Leave one out."
        )
    return True, None


class BatchDecodeWithPagedKVCacheWrapper(Wrapper):
    """Each request's newest tokens over a paged cache. `plan` once a step, `run` once a layer."""

    _signature = WRAPPER.varied(
        PLANNED_DECODE,
        spelling={
            "page_offsets": "indptr",
            "page_table": "indices",
            "q_len": "q_len_per_req",
            "causal": "is_causal",
            "head_dim_qk": "head_dim",
            "head_dim_vo": "head_dim",
        },
    )

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: list[Any] | None = None,
        jit_kwargs: dict[str, Any] | None = None,
        *,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(
            float_workspace_buffer, kv_layout, backend, jit_args=jit_args, jit_kwargs=jit_kwargs,
            batch_invariant=batch_invariant,
        )  # fmt: skip
        self.use_tensor_cores = use_tensor_cores  # only for the caller to read back
        self._causal, self._window_right = True, 0  # `forward` and fast_decode_plan keep these
        if use_cuda_graph:
            self._fix_pages(
                paged_kv_indptr_buffer=paged_kv_indptr_buffer,
                paged_kv_indices_buffer=paged_kv_indices_buffer,
            )

    def _fix_pages(self, **buffers: Any) -> None:
        """The offsets' buffer and then the pages', under the caller's names for them."""
        offsets, pages = ((name, graph_buffer(name, x, self.device)) for name, x in buffers.items())
        batch_size = max(len(offsets[1]) - 1, 0)
        self._fix_buffers(batch_size, {"page_offsets": offsets, "page_table": pages})

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: str | torch.dtype | None = "float16",
        kv_data_type: str | torch.dtype | None = None,
        o_data_type: str | torch.dtype | None = None,
        data_type: str | torch.dtype | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
        is_causal: bool | None = None,
        use_token_head_sf: bool = False,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
        alibi_slopes: Tensor | None = None,
    ) -> None:
        """Checks and copies a batch's index tensors, from the CPU or the GPU.

        `indptr` counts pages. On Hopper it waits only for `block_tables` or `non_blocking=False`.
        """
        if not (use_token_head_sf is v_sf_swizzled is False and has_sinks is None):
            refuse_features(
                use_token_head_sf=use_token_head_sf,
                v_sf_swizzled=v_sf_swizzled,
                has_sinks=has_sinks,
            )
        q_len, causal, reach = integer("q_len_per_req", q_len_per_req, least=1), True, None
        if is_causal is not None or window_right.__class__ is not int or window_right:
            causal, reach = _causal_and_reach(q_len, is_causal, window_right)
        logits = logit_options(
            causal, pos_encoding_mode, False, window_left, logits_soft_cap, sm_scale, rope_scale,
            rope_theta,
        )  # fmt: skip
        q_data_type, kv_data_type = (x or data_type for x in (q_data_type, kv_data_type))
        planned = self._begin_plan(
            (num_qo_heads, num_kv_heads, head_dim, head_dim),
            page_size,
            (q_data_type or torch.float16, kv_data_type, o_data_type),
            wants_invariance(fixed_split_size, disable_split_kv),
        )
        if self._may_be_captured and q_len != self._max_q_len:
            raise InvalidArgumentError(
                f"With use_cuda_graph=True, q_len_per_req stays {self._max_q_len}, as in the first "
                f"plan. Use another wrapper for {q_len}."
            )
        pages = Pages(indptr, indices, last_page_len, seq_lens, block_tables)
        batch_size = max(index_tensor("indptr", indptr).numel() - 1, 0)
        planned = planned._replace(batch_size=batch_size)
        lens = last_page_len if seq_lens is None else seq_lens
        is_on_gpu = indptr.is_cuda or getattr(lens, "is_cuda", False)
        needs_host = planned.needs.dense_page_table or planned.needs.max_kv_len
        if is_on_gpu and non_blocking is True and block_tables is None and not needs_host:
            lens = lens_on_device(
                self._signature.argument_name, pages, page_size, batch_size, self.device
            )
            contents = {"page_offsets": indptr, "page_table": indices, "kv_lens": lens}
        else:
            contents = self._read_pages(pages, planned)
        if alibi_slopes is not None:
            contents["alibi_slopes"] = checked_slopes(alibi_slopes, pos_encoding_mode, planned)
        kv_lens = contents["kv_lens"]
        self._commit(planned, logits, contents, q_len, kv_lens, non_blocking, None, reach)
        self._window_right = reach or 0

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
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: Tensor | tuple[Tensor, Tensor] | None = None,
    ) -> Attended:
        """Returns `out`, or `(out, lse)` with `return_lse`. `args` are scales of Q, K and V too."""
        key, value = split_cache(paged_kv_cache)
        return self._run(
            (q, key, value, out, lse), (q_scale, k_scale, v_scale, *args),
            return_lse, enable_pdl, window_left, sinks, kv_cache_sf,
            skip_softmax_threshold_scale_factor, q_len_per_req,
        )  # fmt: skip

    @lse_method_overloads
    def forward(
        self,
        q: Tensor,
        paged_kv_cache: Tensor | tuple[Tensor, Tensor],
        pos_encoding_mode: str = "NONE",
        q_scale: float | Tensor | None = None,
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
            self._causal, pos_encoding_mode, False, window_left, logits_soft_cap, sm_scale,
            rope_scale, rope_theta,
        )  # fmt: skip
        self._set_logits(logits)
        return self.run(
            q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale,
            return_lse=return_lse,
        )  # fmt: skip

    begin_forward = plan
    run_return_lse = returning_lse(run)
    forward_return_lse = returning_lse(forward)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The decode wrapper with `use_cuda_graph=True`."""

    _signature = BatchDecodeWithPagedKVCacheWrapper._signature.varied(
        spelling={"workspace": "workspace_buffer"}
    )

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        super().__init__(workspace_buffer, kv_layout, use_tensor_cores=use_tensor_cores)
        self._fix_pages(indptr_buffer=indptr_buffer, indices_buffer=indices_buffer)


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    q_data_type: str | torch.dtype | None = None,
    kv_data_type: str | torch.dtype | None = None,
    data_type: str | torch.dtype | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    global_override_indptr_cpu: Tensor | None = None,
    q_len_per_req: int = 1,
) -> None:
    """`plan`, keeping the earlier `o_data_type`, `is_causal`, `window_right` and `alibi_slopes`.

    That needs no host copy of `indptr`.
    """
    if isinstance(global_override_indptr_cpu, int):  # FlashInfer has the last two the other way
        q_len_per_req = global_override_indptr_cpu
    # With one token a request, is_causal=False only repeats what FlashInfer derives.
    is_causal = False if not self._causal and self._max_q_len > 1 else None
    BatchDecodeWithPagedKVCacheWrapper.plan(  # engines put this function in the method's place
        self, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size,
        pos_encoding_mode, window_left, logits_soft_cap, q_data_type, kv_data_type,
        self._o_data_type, data_type, sm_scale, rope_scale, rope_theta, non_blocking, None, None,
        fixed_split_size, disable_split_kv, q_len_per_req, is_causal=is_causal,
        window_right=self._window_right,
        alibi_slopes=self._alibi_slopes if pos_encoding_mode == "ALIBI" else None,
    )  # fmt: skip
