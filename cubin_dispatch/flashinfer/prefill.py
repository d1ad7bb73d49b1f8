"""`flashinfer.prefill`. The trtllm functions scale q.k by head_dim ** -0.5 only if told to."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cubin_dispatch._core.errors import InvalidArgumentError
from cubin_dispatch._ops.checks import integer, one_of, require_tensor
from cubin_dispatch._ops.paged import split_cache
from cubin_dispatch._ops.prefill import PREFILL, RAGGED
from cubin_dispatch._torch.entry import Attended, lse_overloads, run
from cubin_dispatch.flashinfer._fmha_v2 import trtllm_fmha_v2_prefill
from cubin_dispatch.flashinfer._paged_prefill import BatchPrefillWithPagedKVCacheWrapper
from cubin_dispatch.flashinfer._ragged_prefill import BatchPrefillWithRaggedKVCacheWrapper
from cubin_dispatch.flashinfer._refusals import refuse_features
from cubin_dispatch.flashinfer._shared import (
    NO_NVFP4,
    NVFP4_OPERANDS,
    TRTLLM_BACKENDS,
    AttendedOrFp4,
    Nvfp4,
    extended,
    trtllm_signature,
)
from cubin_dispatch.flashinfer._single import (
    single_prefill_with_kv_cache,
    single_prefill_with_kv_cache_return_lse,
)
from cubin_dispatch.flashinfer.utils import FP4Tensor

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
    "trtllm_batch_context_with_kv_cache",
    "trtllm_fmha_v2_prefill",
    "trtllm_ragged_attention_deepseek",
]

_STARTS, _ENDS = "variable_window_token_starts", "variable_window_token_ends"
_LAST_KEY = (1 << 31) - 2  # the one after it still fits in int32
_NO_SAGE_SCALES = (None, None, None, None)
_NO_SAGE_BLOCKS = (0, 0, 0, 0)

_CONTEXT = trtllm_signature(
    PREFILL,
    options="kv_layout causal window_left out_dtype return_lse pdl shared_page_table skip_softmax "
    "out_scales_start",
    operands="query key value out lse workspace counters page_table kv_lens max_kv_len batch_size "
    f"q_offsets q_len kv_offsets softmax_scale out_scale sinks {NVFP4_OPERANDS}",
    spelling={"max_kv_len": "max_kv_len"},
)
_WINDOWED_CONTEXT = extended(_CONTEXT, "window_right", "key_ranges").varied(
    spelling={"key_ranges": f"{_STARTS} and {_ENDS}"}
)
_RAGGED = trtllm_signature(
    RAGGED,
    options="causal window_left return_lse pdl skip_softmax o_sf_scale_passthrough has_empty_rows "
    "sage_block_sizes",
    operands="query key value out lse workspace kv_lens max_kv_len batch_size q_offsets q_len "
    "kv_offsets softmax_scale out_scale sinks sage_q sage_k sage_p sage_v",
    spelling={
        "max_kv_len": "max_kv_len",
        "sinks": "attention_sinks",
        "causal": "is_causal",
        **{f"sage_{part}": f"sage_attn_sfs[{i}]" for i, part in enumerate("qkpv")},
    },
    widens_output=True,
)


def _key_ranges(query: Any, starts: Any, ends: Any, **fixed_windows: Any) -> Tensor:
    """Both bounds are inclusive here, while a native range stops before its end."""
    for name, keys in fixed_windows.items():
        if keys is not None and integer(name, keys, least=-1) >= 0:
            raise InvalidArgumentError(
                f"{_STARTS} and {_ENDS} are the whole mask, so {name} must be -1. Narrow them "
                "instead."
            )
    tokens, device = sum(require_tensor("query", query).shape[:1]), query.device
    for name, bounds in ((_STARTS, starts), (_ENDS, ends)):
        if bounds is None:
            raise InvalidArgumentError(f"{_STARTS} and {_ENDS} go together. Pass {name} too.")
        is_flat = require_tensor(name, bounds).ndim == 1 and bounds.shape[0] == tokens
        if not (is_flat and bounds.dtype == torch.int32 and bounds.device == device):
            raise InvalidArgumentError(
                f"{name} is {bounds.dtype} of shape {list(bounds.shape)} on {bounds.device}, but "
                f"must be torch.int32 of shape [{tokens}] on {device}: a key for each query token."
            )
    return torch.stack((starts, ends.clamp(max=_LAST_KEY) + 1), 1)


@lse_overloads
def trtllm_batch_context_with_kv_cache(
    query: Tensor,
    kv_cache: Tensor | tuple[Tensor, Tensor],
    workspace_buffer: Tensor | None,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: float | Tensor,
    bmm2_scale: float | Tensor,
    batch_size: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    window_left: int = -1,
    out: Tensor | FP4Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
    o_sf_scale: float | None = None,
    o_sf_vec_size: int | None = None,
    kv_layout: str = "HND",
    enable_pdl: bool | None = None,
    sinks: Tensor | None = None,
    kv_cache_sf: tuple[Tensor, Tensor] | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    uses_shared_paged_kv_idx: bool = True,
    causal: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    use_fp16_softmax: bool | None = None,
    uses_spcompress: bool | None = None,
    backend: str = "trtllm-gen",
    window_right: int = -1,
    variable_window_token_starts: Tensor | None = None,
    variable_window_token_ends: Tensor | None = None,
) -> AttendedOrFp4:
    """Ragged queries over a paged cache. KV lengths come from `seq_lens` alone.

    Returns `out`, or `(out, lse)` with `return_lse`. LSE is in base 2.
    """
    if use_fp16_softmax is not None or uses_spcompress is not None:
        refuse_features(use_fp16_softmax=use_fp16_softmax, uses_spcompress=uses_spcompress)
    key_ranges = None
    if variable_window_token_starts is not None or variable_window_token_ends is not None:
        causal, key_ranges = False, _key_ranges(
            query, variable_window_token_starts, variable_window_token_ends,
            window_left=window_left, window_right=window_right,
        )  # fmt: skip
    if backend not in TRTLLM_BACKENDS:
        one_of("backend", backend, TRTLLM_BACKENDS)
    if max_kv_len.__class__ is not int or max_kv_len < 0:
        integer("max_kv_len", max_kv_len, least=0)
    nvfp4, scales, start = None, NO_NVFP4, 0
    if kv_cache_sf is not None or o_sf_scale is not None or o_sf_vec_size is not None:
        nvfp4 = Nvfp4(query, out, out_dtype, kv_cache_sf, o_sf_scale, o_sf_vec_size)
        out, out_dtype, scales, start = nvfp4.out, nvfp4.out_dtype, nvfp4.operands, nvfp4.start
    key, value = split_cache(kv_cache)
    options = (
        kv_layout, causal, window_left, out_dtype, return_lse, enable_pdl,
        bool(uses_shared_paged_kv_idx), skip_softmax_threshold_scale_factor, start,
    )  # fmt: skip
    operands = (
        query, key, value, out, lse, workspace_buffer, multi_ctas_kv_counter_buffer, block_tables,
        seq_lens, max_kv_len, batch_size, cum_seq_lens_q, max_q_len, cum_seq_lens_kv, bmm1_scale,
        bmm2_scale, sinks, *scales,
    )  # fmt: skip
    if key_ranges is None and window_right.__class__ is int and window_right == -1:
        result = run(_CONTEXT, options, operands)
    else:
        result = run(_WINDOWED_CONTEXT, (*options, window_right), (*operands, key_ranges))
    return result if nvfp4 is None else nvfp4.result(result)


def _four(name: str, values: Any) -> tuple[Any, ...]:
    if not isinstance(values, Sequence) or len(values) != 4:
        raise InvalidArgumentError(f"{name} must hold four items, for Q, K, P and V.")
    return tuple(values)


def trtllm_ragged_attention_deepseek(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    workspace_buffer: Tensor | None,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: float | Tensor,
    bmm2_scale: float | Tensor,
    o_sf_scale: float,
    batch_size: int,
    window_left: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    enable_pdl: bool | None,
    is_causal: bool,
    return_lse: bool,
    attention_sinks: Tensor | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    sage_attn_sfs: tuple[Tensor | None, ...] = _NO_SAGE_SCALES,
    num_elts_per_sage_attn_blk: tuple[int, ...] = _NO_SAGE_BLOCKS,
    backend: str = "trtllm-gen",
    q_seq_lens_cpu: Tensor | None = None,
    kv_seq_lens_cpu: Tensor | None = None,
    use_fp16_softmax: bool | None = None,
    uses_spcompress: bool | None = None,
    skip_all_rows_active_check: bool = True,
) -> Attended:
    """Ragged queries over ragged [tokens, heads, width] K and V. Both offset arrays count tokens.

    Returns `out`, or `(out, lse)` with `return_lse`. LSE is in base 2.
    """
    if use_fp16_softmax is not None or uses_spcompress is not None:
        refuse_features(use_fp16_softmax=use_fp16_softmax, uses_spcompress=uses_spcompress)
    if backend not in TRTLLM_BACKENDS:
        one_of("backend", backend, TRTLLM_BACKENDS)
    if max_kv_len.__class__ is not int or max_kv_len < 0:
        integer("max_kv_len", max_kv_len, least=0)
    if o_sf_scale.__class__ is not float and not isinstance(o_sf_scale, numbers.Real):
        raise InvalidArgumentError("o_sf_scale must be a number. It does not change the result.")
    if getattr(seq_lens, "ndim", 1) > 1 and seq_lens.numel() == seq_lens.shape[0]:
        seq_lens = seq_lens.flatten()  # callers share cuDNN's [requests, 1, 1, 1]
    # All three ask for rows without keys to come out as 0 and -inf.
    has_empty_rows = not (
        skip_all_rows_active_check and q_seq_lens_cpu is None and kv_seq_lens_cpu is None
    )
    if sage_attn_sfs is not _NO_SAGE_SCALES or num_elts_per_sage_attn_blk is not _NO_SAGE_BLOCKS:
        num_elts_per_sage_attn_blk = _four("num_elts_per_sage_attn_blk", num_elts_per_sage_attn_blk)
        sage_attn_sfs = _four("sage_attn_sfs", sage_attn_sfs)
    return run(
        _RAGGED,
        (is_causal, window_left, return_lse, enable_pdl, skip_softmax_threshold_scale_factor,
         o_sf_scale, has_empty_rows, num_elts_per_sage_attn_blk),
        (query, key, value, out, lse, workspace_buffer, seq_lens, max_kv_len, batch_size,
         cum_seq_lens_q, max_q_len, cum_seq_lens_kv, bmm1_scale, bmm2_scale, attention_sinks,
         *sage_attn_sfs),
    )  # fmt: skip
