"""Other libraries' paged decode, over NHD caches with no window.

Each function does its planning up front, outside the timed region, and returns None for a
workload that the library has no kernel for.
"""

import importlib
import os
from itertools import accumulate
from typing import Any

import torch

from tools.bench.inputs import Call, Inputs

XQA_PAGE_SIZES = (16, 32, 64, 128)


def flashinfer_fa2(inputs: Inputs) -> Call:
    flashinfer = import_flashinfer()
    workload = inputs.workload
    page_counts = [-(-length // workload.page_size) for length in workload.kv_lens]
    problem = (
        inputs.int32([0, *accumulate(page_counts)]),
        torch.cat([row[:n] for row, n in zip(inputs.page_table, page_counts, strict=True)]),
        (inputs.kv_lens - 1) % workload.page_size + 1,
        workload.num_q_heads,
        workload.num_kv_heads,
        workload.head_dim,
        workload.page_size,
    )
    dtypes = {"q_data_type": workload.q_dtype, "kv_data_type": workload.kv_dtype}
    if workload.q_len == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            inputs.workspace, "NHD", use_tensor_cores=True, backend="fa2"
        )
        wrapper.plan(*problem, **dtypes)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            inputs.workspace, "NHD", backend="fa2"
        )
        q_offsets = inputs.int32(list(range(0, len(inputs.query) + 1, workload.q_len)))
        wrapper.plan(q_offsets, *problem, causal=True, **dtypes)
    return lambda cache: wrapper.run(inputs.query, cache, out=inputs.out)


def flashinfer_xqa(inputs: Inputs) -> Call | None:
    workload = inputs.workload
    if workload.page_size not in XQA_PAGE_SIZES:
        return None
    # On Hopper this function runs XQA.
    decode = import_flashinfer().decode.trtllm_batch_decode_with_kv_cache
    scale = workload.softmax_scale
    longest = max(workload.kv_lens)
    mask = _causal_draft_mask(inputs) if workload.q_len > 1 else None
    return lambda cache: decode(
        inputs.query,
        cache,
        inputs.workspace,
        inputs.page_table,
        inputs.kv_lens,
        longest,
        scale,
        1.0,
        out=inputs.out,
        kv_layout="NHD",
        q_len_per_req=workload.q_len,
        mask=mask,
    )


def flash_attention_3(inputs: Inputs, *, planned: bool = False) -> Call | None:
    """With `planned`, the tile schedule is computed once, as an engine does for all its layers."""
    workload = inputs.workload
    if workload.q_dtype != workload.kv_dtype:
        return None
    # The operators, unlike the Python functions around them, accept `out`.
    importlib.import_module("flash_attn_3._C")
    operators = torch.ops.flash_attn_3
    schedule = None
    if planned:
        schedule = operators.get_scheduler_metadata(
            batch_size=len(workload.kv_lens),
            max_seqlen_q=workload.q_len,
            max_seqlen_k=inputs.page_table.shape[1] * workload.page_size,
            num_heads=workload.num_q_heads,
            num_heads_k=workload.num_kv_heads,
            headdim=workload.head_dim,
            headdim_v=workload.head_dim,
            qkv_dtype=workload.q_dtype,
            seqused_k=inputs.kv_lens,
            page_size=workload.page_size,
            is_causal=True,
        )
    query, out = (rows.unflatten(0, (-1, workload.q_len)) for rows in (inputs.query, inputs.out))
    forward = operators.fwd.default
    return lambda cache: forward(
        query,
        *cache.unbind(1),
        out=out,
        seqused_k=inputs.kv_lens,
        page_table=inputs.page_table,
        is_causal=True,
        scheduler_metadata=schedule,
    )


def import_flashinfer() -> Any:
    os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"
    return importlib.import_module("flashinfer")


def _causal_draft_mask(inputs: Inputs) -> torch.Tensor:
    """One 32-bit word per query token, as two uint16, with a bit for each draft token it sees."""
    workload = inputs.workload
    words = [(1 << visible) - 1 for visible in range(1, workload.q_len + 1)]
    packed = inputs.int32(words * len(workload.kv_lens))
    return packed.view(torch.uint16).view(-1, workload.q_len, 2)
