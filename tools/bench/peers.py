"""Other libraries' attention, over NHD caches.

Each function does its planning up front, outside the timed region, and returns None for a
workload that the library has no kernel for.
"""

import os
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tools.bench import wrappers
from tools.bench.inputs import Cache, Call, Inputs
from tools.bench.workloads import E4M3

XQA_PAGE_SIZES = (16, 32, 64, 128)
FLASH_MLA_PAGE_SIZE, FLASH_MLA_SPARSE_HEADS = 64, (64, 128)


def import_flashinfer() -> Any:
    os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"
    return import_module("flashinfer")


def flashinfer_fa2(x: Inputs) -> Call | None:
    if x.workload.q_dtype == E4M3:
        return None
    return wrappers.planned(import_flashinfer(), x, backend="fa2")


def flashinfer_fa3(x: Inputs) -> Call | None:
    if x.workload.masked:
        return None
    return wrappers.planned(import_flashinfer(), x, backend="fa3")


def flashinfer_xqa(x: Inputs) -> Call | None:
    w = x.workload
    if w.page_size not in XQA_PAGE_SIZES:
        return None
    # On Hopper this function runs XQA.
    decode = import_flashinfer().decode.trtllm_batch_decode_with_kv_cache
    q_len, longest, scale = max(w.q_lens), max(w.kv_lens), w.softmax_scale
    mask = _causal_draft_mask(x, q_len) if q_len > 1 else None
    return lambda query, cache: decode(
        query, cache, x.workspace, x.page_table, x.kv_lens, longest, scale, 1.0, out=x.out,
        kv_layout="NHD", q_len_per_req=q_len, mask=mask,
    )  # fmt: skip


def _causal_draft_mask(x: Inputs, q_len: int) -> Tensor:
    """One 32-bit word per query token, as two uint16, with a bit for each draft token it sees."""
    words = [(1 << visible) - 1 for visible in range(1, q_len + 1)]
    return x.int32(words * len(x.kv_lens)).view(torch.uint16).view(-1, q_len, 2)


def flashinfer_mla(x: Inputs, backend: str = "fa3") -> Call | None:
    w = x.workload
    if w.top_k or w.kv_dtype == E4M3:
        return None
    wrapper = import_flashinfer().mla.BatchMLAPagedAttentionWrapper(x.workspace, backend=backend)
    widths = (w.head_dim_v, w.head_dim - w.head_dim_v)
    wrapper.plan(
        x.q_offsets, x.offsets(x.page_counts), x.page_ids, x.kv_lens, w.num_q_heads, *widths,
        w.page_size, True, w.softmax_scale, w.q_dtype, w.kv_dtype,
    )  # fmt: skip
    return lambda query, cache: wrapper.run(
        *query.split(widths, -1), *cache.split(widths, -1), out=x.out
    )


def flash_mla(x: Inputs) -> Call | None:
    """Its first call computes the schedule, which the timed ones reuse."""
    w = x.workload
    if w.top_k and w.scaled_rows and w.num_q_heads in FLASH_MLA_SPARSE_HEADS:
        keys, options = (None, None), {"is_fp8_kvcache": True, "indices": x.top_k_rows[:, None]}
    elif w.top_k or w.kv_dtype == E4M3 or w.page_size != FLASH_MLA_PAGE_SIZE:
        return None
    else:
        keys, options = (x.page_table, x.kv_lens), {"causal": True}
    library = import_module("flash_mla")
    schedule, _ = library.get_mla_metadata()

    def call(query: Tensor, cache: Cache) -> None:
        x.result, _ = library.flash_mla_with_kvcache(
            x.by_request(query), cache[:, :, None], *keys, w.head_dim_v, schedule, **options
        )

    return call


def _flash_attention_3_operators() -> Any:
    """The operators, unlike the Python functions around them, accept `out`."""
    import_module("flash_attn_3._C")
    return torch.ops.flash_attn_3


def flash_attention_3_decode(x: Inputs, *, planned: bool = False) -> Call | None:
    """With `planned`, the tile schedule is computed once, as an engine does for all its layers."""
    w = x.workload
    if w.q_dtype != w.kv_dtype:
        return None
    operators = _flash_attention_3_operators()
    options = {"seqused_k": x.kv_lens, "is_causal": True}
    if planned:
        options["scheduler_metadata"] = operators.get_scheduler_metadata(
            len(w.q_lens), max(w.q_lens), x.page_table.shape[1] * w.page_size, w.num_q_heads,
            w.num_kv_heads, w.head_dim, w.head_dim_v, w.q_dtype, page_size=w.page_size, **options,
        )  # fmt: skip
    # The views are made here so that they are not timed; decode is only ever given this query.
    forward, query, out = operators.fwd.default, x.by_request(x.query), x.by_request(x.out)
    return lambda _, cache: forward(
        query, *cache.unbind(1), out=out, page_table=x.page_table, **options
    )


def flash_attention_3_prefill(x: Inputs) -> Call | None:
    """Requests of one length go in as a dense batch. Unpaged, GQA packing is turned off."""
    w = x.workload
    if w.q_dtype != w.kv_dtype or w.masked:
        return None
    forward = _flash_attention_3_operators().fwd.default
    options = {"is_causal": w.causal, "num_splits": 1, "pack_gqa": bool(w.page_size)}
    if len(set(w.q_lens)) > 1:
        if w.page_size:
            return None
        options |= {"cu_seqlens_q": x.q_offsets, "max_seqlen_q": max(w.q_lens)}
        options |= {"cu_seqlens_k": x.kv_offsets, "max_seqlen_k": max(w.kv_lens)}
        return lambda query, cache: forward(query, *cache, out=x.out, **options)
    options |= {"out": x.by_request(x.out)}
    if w.page_size:
        options |= {"page_table": x.page_table, "seqused_k": x.kv_lens}
        return lambda query, cache: forward(x.by_request(query), *cache.unbind(1), **options)
    return lambda query, cache: forward(*map(x.by_request, (query, *cache)), **options)


def flash_attention_3_step(x: Inputs, *, may_split: bool) -> Call:
    """One ragged batch over a paged cache, with a schedule made beforehand, as an engine does."""
    w, operators = x.workload, _flash_attention_3_operators()
    longest, capacity = max(w.q_lens), x.page_table.shape[1] * w.page_size
    options = {"cu_seqlens_q": x.q_offsets, "seqused_k": x.kv_lens, "is_causal": True}
    options["num_splits"] = 0 if may_split else 1
    options["scheduler_metadata"] = operators.get_scheduler_metadata(
        len(w.q_lens), longest, capacity, w.num_q_heads, w.num_kv_heads, w.head_dim, w.head_dim_v,
        w.q_dtype, page_size=w.page_size, **options,
    )  # fmt: skip
    options |= {"out": x.out, "page_table": x.page_table, "max_seqlen_q": longest}
    return lambda query, cache: operators.fwd.default(query, *cache.unbind(1), **options)


def cudnn(x: Inputs) -> Call | None:
    w = x.workload
    is_dense = len({*w.q_lens, *w.kv_lens}) == 1 and not (w.page_size or w.window_left)
    if not is_dense or w.kv_dtype != torch.bfloat16:
        return None

    def call(query: Tensor, cache: Cache) -> None:
        dense = (x.by_request(tokens).transpose(1, 2) for tokens in (query, *cache))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            x.result = torch.nn.functional.scaled_dot_product_attention(
                *dense, is_causal=w.causal, enable_gqa=True
            ).transpose(1, 2)

    return call
