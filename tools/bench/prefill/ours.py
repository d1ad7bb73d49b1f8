"""This project's prefill entry points, each as a function of Q, K and V."""

from collections.abc import Callable

from torch import Tensor

import cubin_dispatch
from cubin_dispatch import flashinfer
from tools.bench.prefill.inputs import PrefillInputs

Attend = Callable[[Tensor, Tensor, Tensor], object]


def flashinfer_named(x: PrefillInputs) -> Attend:
    w = x.workload
    bounds, scale, batch = (max(w.q_lens), max(w.kv_lens)), w.softmax_scale, len(w.q_lens)
    window_left = -1 if w.window_left is None else w.window_left
    if w.page_size:
        context = flashinfer.prefill.trtllm_batch_context_with_kv_cache
        return lambda q, k, v: context(
            q, (k, v), x.workspace, x.page_table, x.kv_lens, *bounds, scale, 1.0, batch,
            x.q_offsets, x.kv_offsets, window_left, x.out, kv_layout="NHD", causal=w.causal,
        )  # fmt: skip
    ragged = flashinfer.prefill.trtllm_ragged_attention_deepseek
    return lambda q, k, v: ragged(
        q, k, v, x.workspace, x.kv_lens, *bounds, scale, 1.0, 1.0, batch, window_left, x.q_offsets,
        x.kv_offsets, None, w.causal, False, out=x.out,
    )  # fmt: skip


# The rest serve only the host workload, which is causal and has one request.


def native(x: PrefillInputs) -> Attend:
    ragged, tokens = cubin_dispatch.prefill_ragged, len(x.query)
    return lambda q, k, v: ragged(q, k, v, x.q_offsets, x.kv_offsets, tokens, out=x.out)


def fmha_v2(x: PrefillInputs) -> Attend:
    prefill, tokens, scale = (
        flashinfer.trtllm_fmha_v2_prefill,
        len(x.query),
        x.workload.softmax_scale,
    )
    return lambda q, k, v: prefill(
        (q, k, v), "SEPARATE_Q_K_V", x.workspace, x.kv_lens, tokens, tokens, scale, 1.0, 1,
        x.q_offsets, x.kv_offsets, out=x.out,
    )  # fmt: skip


def single(x: PrefillInputs) -> Attend:
    prefill = flashinfer.single_prefill_with_kv_cache

    def attend(q: Tensor, k: Tensor, v: Tensor) -> None:
        x.result = prefill(q, k, v, causal=True)

    return attend
