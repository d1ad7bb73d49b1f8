"""This project's entry points. Each is imported on use, since `first_result` times the import."""

from importlib import import_module
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from tools.bench import wrappers
from tools.bench.inputs import Cache, Call, Inputs


def import_flashinfer_names() -> Any:
    return import_module("cubin_dispatch.flashinfer")


def native(x: Inputs, **options: Any) -> Call:
    """The function of `cubin_dispatch` for the workload's kind."""
    api, w = import_module("cubin_dispatch"), x.workload
    q_len = max(w.q_lens)
    options |= {"out": x.out}
    if w.window_left is not None:
        options |= {"window_left": w.window_left}
    if w.kind == "mla":
        table = x.top_k_rows if w.top_k else x.page_table
        options |= {"softmax_scale": w.softmax_scale, "q_len": q_len, "top_k": w.top_k}
        return lambda query, cache: api.mla_decode(query, cache, table, x.kv_lens, **options)
    if w.kind == "decode":
        options |= {"kv_layout": w.kv_layout, "q_len": q_len}
        return lambda query, cache: api.decode(query, cache, x.page_table, x.kv_lens, **options)
    options |= {"causal": w.causal}
    if w.page_size:
        return lambda query, cache: api.prefill(
            query, cache, x.page_table, x.kv_lens, x.q_offsets, q_len, **options
        )
    return lambda query, cache: api.prefill_ragged(
        query, *cache, x.q_offsets, x.kv_offsets, q_len, **options
    )


def first_layer(x: Inputs) -> Call:
    """A step whose schedule is never the saved one, since the table's width keeps changing."""
    prefill, w = import_module("cubin_dispatch").prefill, x.workload
    padded, width = torch.nn.functional.pad(x.page_table, (0, 4)), x.page_table.shape[1]
    pairs, odd = divmod(max(len(x.caches), 2), 2)
    tables = cycle([padded[:, : width + more] for more in [0, 1] * pairs + [2] * odd])
    return lambda query, cache: prefill(
        query, cache, next(tables), x.kv_lens, x.q_offsets, max(w.q_lens), out=x.out
    )


def wrapper(x: Inputs) -> Call:
    return wrappers.planned(import_flashinfer_names(), x)


# The rest are timed on the host only, so they need serve only causal workloads with no window.


def held_plan(x: Inputs) -> Call:
    plan_decode = import_module("cubin_dispatch").plan_decode
    plan = plan_decode(x.query, x.caches[0], x.page_table, x.kv_lens, out=x.out)
    return lambda query, cache: plan.run(query, cache, out=x.out)


def trtllm_decode(x: Inputs, max_seq_len: int | None = None) -> Call:
    decode = import_flashinfer_names().decode.trtllm_batch_decode_with_kv_cache
    longest, scale = max_seq_len or max(x.workload.kv_lens), x.workload.softmax_scale
    return lambda query, cache: decode(
        query, cache, x.workspace, x.page_table, x.kv_lens, longest, scale, 1.0, out=x.out,
        kv_layout="NHD",
    )  # fmt: skip


def trtllm_context(x: Inputs) -> Call:
    context = import_flashinfer_names().prefill.trtllm_batch_context_with_kv_cache
    sizes = _sizes_and_scales(x)
    return lambda query, cache: context(
        query, cache, x.workspace, x.page_table, x.kv_lens, *sizes, x.q_offsets, x.kv_offsets,
        out=x.out, kv_layout="NHD",
    )  # fmt: skip


def trtllm_ragged(x: Inputs) -> Call:
    ragged = import_flashinfer_names().prefill.trtllm_ragged_attention_deepseek
    *sizes, batch = _sizes_and_scales(x)
    return lambda query, cache: ragged(
        query, *cache, x.workspace, x.kv_lens, *sizes, 1.0, batch, -1, x.q_offsets, x.kv_offsets,
        None, True, False, out=x.out,
    )  # fmt: skip


def trtllm_fmha_v2(x: Inputs) -> Call:
    prefill, sizes = import_flashinfer_names().trtllm_fmha_v2_prefill, _sizes_and_scales(x)
    return lambda query, cache: prefill(
        (query, *cache), "SEPARATE_Q_K_V", x.workspace, x.kv_lens, *sizes, x.q_offsets,
        x.kv_offsets, out=x.out,
    )  # fmt: skip


def trtllm_mla(x: Inputs) -> Call:
    decode, w = import_flashinfer_names().mla.trtllm_batch_decode_with_kv_cache_mla, x.workload
    widths = (128, w.head_dim_v, w.head_dim - w.head_dim_v)
    longest, scale = max(w.kv_lens), w.softmax_scale
    # The views are made here so that they are not timed; MLA is only ever given this query.
    query, out = x.by_request(x.query), x.by_request(x.out)
    return lambda _, cache: decode(
        query, cache, x.workspace, *widths, x.page_table, x.kv_lens, longest, 0, out, scale
    )


def single_prefill(x: Inputs) -> Call:
    prefill = import_flashinfer_names().single_prefill_with_kv_cache

    def call(query: Tensor, cache: Cache) -> None:
        x.result = prefill(query, *cache, causal=True)

    return call


def _sizes_and_scales(x: Inputs) -> tuple[int, int, float, float, int]:
    """The longest query and request, the scales of both products, and the batch."""
    w = x.workload
    return max(w.q_lens), max(w.kv_lens), w.softmax_scale, 1.0, len(w.q_lens)
