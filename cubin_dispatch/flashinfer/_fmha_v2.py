"""`trtllm_fmha_v2_prefill`."""

from typing import Any

import torch
from torch import Tensor

from cubin_dispatch._core.errors import InvalidArgumentError
from cubin_dispatch._ops.checks import integer, one_of
from cubin_dispatch._ops.fmha_v2 import BIDIRECTIONAL, FMHA_V2, PAGED_LAYOUTS
from cubin_dispatch._ops.paged import split_cache
from cubin_dispatch._torch.entry import Attended, run
from cubin_dispatch.flashinfer._shared import trtllm_signature

_SEPARATE = trtllm_signature(
    FMHA_V2,
    options="input_layout out_dtype soft_cap return_lse skip_softmax v_distance_bytes mask_mode "
    "window_left chunk_size pos_encoding_mode",
    operands="query key value out workspace page_table max_kv_len batch_size q_offsets q_len "
    "kv_offsets softmax_scale out_scale sinks",
    spelling={
        "max_kv_len": "max_kv_len",
        "soft_cap": "logits_soft_cap_scale",
        "chunk_size": "chunked_attention_size",
        "alibi": "pos_encoding_mode",
        "window_right": f"mask_mode={BIDIRECTIONAL!r}",
        "query": "qkv[0]",
        "key": "qkv[1]",
        "value": "qkv[2]",
    },
    needs_softmax_scale=False,
)
_PACKED = _SEPARATE.varied(spelling={"query": "qkv"})

_FORMS = {
    "PACKED_QKV": "one tensor",
    "CONTIGUOUS_Q_KV": "(q, kv)",
    "SEPARATE_Q_K_V": "(q, k, v)",
    **dict.fromkeys(PAGED_LAYOUTS, "(q, kv_cache)"),
}


def _wrong_form(qkv: Any, input_layout: Any) -> InvalidArgumentError:
    one_of("input_layout", input_layout, _FORMS)
    given = f"{len(qkv)} items" if isinstance(qkv, tuple | list) else type(qkv).__name__
    return InvalidArgumentError(
        f"qkv must be {_FORMS[input_layout]} for input_layout={input_layout!r}, not {given}."
    )


def trtllm_fmha_v2_prefill(
    qkv: Any,
    input_layout: str,
    workspace_buffer: Tensor | None,
    seq_lens: Tensor | None,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: float | Tensor,
    bmm2_scale: float | Tensor,
    batch_size: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    block_tables: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | str | None = None,
    sinks: Tensor | None = None,
    pos_encoding_mode: str | None = None,
    logits_soft_cap_scale: float | None = None,
    mask_mode: str = "causal",
    window_left: int = -1,
    chunked_attention_size: int = 0,
    save_softmax_stats: bool = False,
    skip_softmax_threshold_scale_factor: float = 0,
) -> Attended:
    """Ragged queries over K and V in any of five layouts.

    KV lengths come from `cum_seq_lens_kv` alone, which counts tokens even for a paged cache.
    Returns `out`, or `(out, statistics)` with `save_softmax_stats`.
    """
    signature, v_distance_bytes = _SEPARATE, None
    items = len(qkv) if isinstance(qkv, (tuple, list)) else None
    if items == 3 and input_layout == "SEPARATE_Q_K_V":
        (query, key, value), block_tables = qkv, None
    elif items == 2 and input_layout in ("Q_PAGED_KV_NHD", "Q_PAGED_KV_HND"):
        query, (key, value) = qkv[0], split_cache(qkv[1])
        has_two_rows = getattr(block_tables, "ndim", None) == 3
        if has_two_rows and isinstance(key, Tensor) and isinstance(value, Tensor):
            v_distance_bytes = value.data_ptr() - key.data_ptr()
    elif items == 2 and input_layout == "CONTIGUOUS_Q_KV":
        (query, key), value, block_tables = qkv, None, None
    elif items is None and input_layout == "PACKED_QKV":
        signature, query, key, value, block_tables = _PACKED, qkv, None, None, None
    else:
        raise _wrong_form(qkv, input_layout)
    if max_kv_len.__class__ is not int or max_kv_len < 0:
        integer("max_kv_len", max_kv_len, least=0)
    # FlashInfer reads 0 as head_dim ** -0.5.
    qk_scale = None if isinstance(bmm1_scale, (float, int)) and not bmm1_scale else bmm1_scale
    return run(
        signature,
        (input_layout, out_dtype, logits_soft_cap_scale, save_softmax_stats,
         skip_softmax_threshold_scale_factor, v_distance_bytes, mask_mode, window_left,
         chunked_attention_size, pos_encoding_mode),
        (query, key, value, out, workspace_buffer, block_tables, max_kv_len, batch_size,
         cum_seq_lens_q, max_q_len, cum_seq_lens_kv, qk_scale, bmm2_scale, sinks),
    )  # fmt: skip
