"""Other libraries' prefill. Planning comes first, outside the timed region.

Each function returns None for a workload that it cannot express.
"""

import importlib

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tools.bench.peers import import_flashinfer
from tools.bench.prefill.inputs import PrefillInputs
from tools.bench.prefill.ours import Attend


def flashinfer_wrapper(x: PrefillInputs, backend: str) -> Attend | None:
    w = x.workload
    if w.q_dtype != torch.bfloat16 or w.window_left is not None:
        return None
    flashinfer = import_flashinfer()
    heads = (w.num_q_heads, w.num_kv_heads, w.head_dim)
    options = {"causal": w.causal, "q_data_type": w.q_dtype, "kv_data_type": w.kv_dtype}
    if w.page_size:
        paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(x.workspace, "NHD", backend=backend)
        table = (x.offsets(tuple(x.page_counts)), x.pages, (x.kv_lens - 1) % w.page_size + 1)
        paged.plan(x.q_offsets, *table, *heads, w.page_size, **options)
        return lambda q, k, v: paged.run(q, (k, v), out=x.out)
    ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(x.workspace, "NHD", backend=backend)
    ragged.plan(x.q_offsets, x.kv_offsets, *heads, w.head_dim_v, **options)
    return lambda q, k, v: ragged.run(q, k, v, out=x.out)


def flash_attention_3(x: PrefillInputs) -> Attend | None:
    """Requests of one length go in as a dense batch. Unpaged, GQA packing is turned off."""
    w = x.workload
    if w.q_dtype != w.kv_dtype or w.window_left is not None:
        return None
    importlib.import_module("flash_attn_3._C")
    forward = torch.ops.flash_attn_3.fwd.default
    options = {"is_causal": w.causal, "num_splits": 1, "pack_gqa": bool(w.page_size)}
    if len(set(w.q_lens)) > 1:
        if w.page_size:
            return None
        options |= {"cu_seqlens_q": x.q_offsets, "max_seqlen_q": max(w.q_lens)}
        options |= {"cu_seqlens_k": x.kv_offsets, "max_seqlen_k": max(w.kv_lens)}
        return lambda q, k, v: forward(q, k, v, out=x.out, **options)

    def batched(tokens: Tensor) -> Tensor:
        return tokens.unflatten(0, (len(w.q_lens), -1))

    if w.page_size:
        options |= {"page_table": x.page_table, "seqused_k": x.kv_lens}
        return lambda q, k, v: forward(batched(q), k, v, out=batched(x.out), **options)
    return lambda *qkv: forward(*map(batched, qkv), out=batched(x.out), **options)


def cudnn(x: PrefillInputs) -> Attend | None:
    w = x.workload
    is_dense = len(set(w.q_lens)) == 1 and not (w.page_size or w.cached or w.window_left)
    if not is_dense or w.kv_dtype != torch.bfloat16:
        return None

    def attend(*qkv: Tensor) -> None:
        dense = (tokens.unflatten(0, (len(w.q_lens), -1)).transpose(1, 2) for tokens in qkv)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            x.result = torch.nn.functional.scaled_dot_product_attention(
                *dense, is_causal=w.causal, enable_gqa=True
            ).transpose(1, 2)

    return attend
