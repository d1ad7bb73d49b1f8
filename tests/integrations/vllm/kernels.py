"""Stand-ins for our kernels, and for the CUDA kernels of vLLM's that the models need."""

import torch
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder
from vllm import _custom_ops
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from cubin_dispatch._runtime.target import target_override
from cubin_dispatch._torch import dispatch, entry
from tests.integrations.vllm.cpu_platform import arch
from tests.support.emulator import Emulator
from tools.cases.scaled_rows import pack_scaled_rows, unpack_scaled_rows

launched = set()


def _run(signature, options, operands):
    if target_override.get() is not None:  # a question, or a dry run
        return dispatch.run_eagerly(signature, options, operands)
    result = (emulator := Emulator(arch=arch())).run(signature, options, operands)
    launched.update(launch.kernel for launch in emulator.calls[0][0])
    return result


def _store(rows, pool, slots, dtype, scale):
    """`pool` is [pages, page size, ...]. A slot of -1 is padding."""
    rows, slots = rows[: len(slots)][slots >= 0], slots[slots >= 0]
    if dtype == "fp8_ds_mla":
        rows = pack_scaled_rows(rows)
    elif dtype.startswith("fp8"):
        fp8 = torch.float8_e5m2 if dtype == "fp8_e5m2" else torch.float8_e4m3fn
        most = torch.finfo(fp8).max
        rows = (rows.float() / scale.view(-1, 1)).clamp(-most, most).to(fp8).view(pool.dtype)
    pool[slots // pool.shape[1], slots % pool.shape[1]] = rows


def _concat_and_cache_mla(latent, rotary, pool, slots, kv_cache_dtype, scale, skip_scale=False):
    _store(torch.cat((latent, rotary), -1), pool, slots, kv_cache_dtype, scale)


def _gather_and_maybe_dequant_cache(
    src_cache, dst, block_table, cu_seq_lens, token_to_seq, num_tokens, kv_cache_dtype, scale,
    seq_starts,
):  # fmt: skip
    requests, page_size = token_to_seq[:num_tokens].long(), src_cache.shape[1]
    positions = torch.arange(num_tokens) - cu_seq_lens[requests] + seq_starts[requests]
    rows = src_cache[block_table[requests, positions // page_size], positions % page_size]
    if kv_cache_dtype == "fp8_ds_mla":
        rows = unpack_scaled_rows(rows)
    dst[:num_tokens] = rows.float() * scale if kv_cache_dtype.startswith("fp8") else rows


def _cp_gather_cache(src_cache, dst, block_table, cu_seq_lens, batch_size, seq_starts):
    requests = torch.arange(batch_size).repeat_interleave(cu_seq_lens[: batch_size + 1].diff())
    _gather_and_maybe_dequant_cache(
        src_cache, dst, block_table, cu_seq_lens, requests, len(requests), "auto", 1, seq_starts
    )


def _cp_gather_and_upconvert_fp8_kv_cache(
    src_cache, dst, block_table, workspace_starts, batch_size, seq_starts
):
    requests = torch.arange(batch_size).repeat_interleave(workspace_starts[: batch_size + 1].diff())
    _gather_and_maybe_dequant_cache(
        src_cache, dst, block_table, workspace_starts, requests, len(requests), "fp8_ds_mla", 1,
        seq_starts,
    )  # fmt: skip


def _gpt_oss_experts(runner, hidden_states, router_logits, **unused):
    """Every token goes to every expert."""
    experts = runner.routed_experts
    inner = hidden_states @ experts.w13_weight.mT + experts.w13_bias[:, None]
    gate, up = inner[..., ::2].clamp(max=7), inner[..., 1::2].clamp(-7, 7)
    outer = (gate * (1.702 * gate).sigmoid() * (up + 1)) @ experts.w2_weight.mT
    weights = router_logits.softmax(-1).T[..., None]
    return None, (weights * (outer + experts.w2_bias[:, None])).sum(0).to(hidden_states.dtype)


_load = InterpreterBuilder.create_masked_load


def _load_with_boolean_mask(builder, pointers, mask, *others):
    """The interpreter makes integers of some masks, and then refuses them."""
    mask.data = mask.data.astype(bool)
    return _load(builder, pointers, mask, *others)


def install():
    InterpretedFunction.constexprs = property(lambda kernel: range(3))  # of the one that asks
    InterpreterBuilder.create_masked_load = _load_with_boolean_mask
    MoERunner._apply_quant_method = _gpt_oss_experts
    batch_invariant.init_batch_invariance = lambda: None  # its matmuls are for GPUs
    entry.run_eagerly = _run
    _custom_ops.concat_and_cache_mla = _concat_and_cache_mla
    _custom_ops.gather_and_maybe_dequant_cache = _gather_and_maybe_dequant_cache
    _custom_ops.cp_gather_and_upconvert_fp8_kv_cache = _cp_gather_and_upconvert_fp8_kv_cache
    _custom_ops.cp_gather_cache = _cp_gather_cache
