"""An ordinary call of each FlashInfer name, and a change for each argument.

Every cache has 16 KV heads and 16 tokens a page, so that either kv_layout can read it.
"""

import inspect
from functools import partial
from typing import NamedTuple

import torch

from cubin_dispatch import flashinfer
from tests.support.cases import BF16, E4M3, FP16

HEADS, TOKENS = 32, 16


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=torch.int32).to(dtype)


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


floats, flags = partial(zeros, dtype=torch.float32), partial(zeros, dtype=torch.bool)
octets, indices = partial(zeros, dtype=torch.uint8), partial(zeros, dtype=torch.int32)


def names_of(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


class Entry(NamedTuple):
    """`stages` is a function, or a wrapper's class, plan and run."""

    stages: tuple
    usual: dict

    def call(self, arguments, stage):
        """Returns the wrapper, if any. An argument that two stages take goes to `stage`."""
        left, parts = dict(arguments), {}
        for each in (stage, *self.stages):
            parts.setdefault(each, {}).update(
                (name, left.pop(name)) for name in names_of(each) if name in left
            )
        assert not left, left
        result = self.stages[0](**parts[self.stages[0]])
        if len(self.stages) == 1:
            return None
        _, plan, run = self.stages
        plan(result, **parts[plan])
        tensors = [parts[run].pop(x) for x in ("q", "paged_kv_cache", "k", "v") if x in parts[run]]
        run(result, *tensors, *parts[run].pop("args", ()), **parts[run])
        return result


def entries():
    workspace = torch.empty(64 << 20, dtype=torch.uint8)
    q, k, v = zeros(TOKENS, HEADS, 128), zeros(TOKENS, 16, 128), zeros(TOKENS, 16, 128)
    cache, lse = zeros(8, 2, 16, 16, 128), floats(TOKENS, HEADS)
    pool = {
        "query": q, "key": k, "value": v, "kv_cache": cache,
        "q": q, "k": k, "v": v, "paged_kv_cache": cache,
        "workspace_buffer": workspace, "float_workspace_buffer": workspace,
        "block_tables": indices(2, 8), "seq_lens": ints(8, 8), "max_seq_len": 64, "max_kv_len": 64,
        "max_q_len": 8, "bmm1_scale": 0.125, "bmm2_scale": 1.0, "batch_size": 2,
        "cum_seq_lens_q": ints(0, 8, 16), "cum_seq_lens_kv": ints(0, 8, 16), "o_sf_scale": 1.0,
        "window_left": -1, "enable_pdl": None, "is_causal": True, "return_lse": False,
        "qk_nope_head_dim": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
        "qo_indptr": ints(0, 8, 16), "kv_indptr": ints(0, 8, 16),
        "num_qo_heads": HEADS, "num_kv_heads": 16, "head_dim": 128, "head_dim_qk": 128,
        "page_size": 16, "M": TOKENS, "N": 32, "R": 8, "C": 16,
        "v_a": q, "s_a": lse, "v_b": q.clone(), "s_b": lse.clone(),
        "s": lse, "v_other": q.clone(), "s_other": lse.clone(),
    }  # fmt: skip
    pages = {"indptr": ints(0, 1, 2), "indices": ints(1, 0), "last_page_len": ints(8, 8)}
    pool |= pages | {f"paged_kv_{name}": x for name, x in pages.items()}

    def entry(*stages, **own):
        parameters = (p for x in stages for p in inspect.signature(x).parameters.values())
        needed = [p.name for p in parameters if p.default is p.empty and p.name in pool]
        return Entry(stages, {name: pool[name] for name in needed} | own)

    def wrapper(kind, **own):
        return entry(kind, kind.plan, kind.run, q_data_type=BF16, **own)

    decode, prefill, mla = flashinfer.decode, flashinfer.prefill, flashinfer.mla
    return {
        "decode": entry(decode.trtllm_batch_decode_with_kv_cache, query=q[:2]),
        "xqa": entry(decode.xqa_batch_decode_with_kv_cache, query=q[:2]),
        "context": entry(prefill.trtllm_batch_context_with_kv_cache),
        "deepseek": entry(prefill.trtllm_ragged_attention_deepseek),
        "fmha_v2": entry(
            prefill.trtllm_fmha_v2_prefill, qkv=(q, cache), input_layout="Q_PAGED_KV_HND",
            block_tables=pool["block_tables"],
        ),
        "single": entry(prefill.single_prefill_with_kv_cache),
        "mla": entry(
            mla.trtllm_batch_decode_with_kv_cache_mla, query=zeros(2, 1, 128, 576),
            kv_cache=zeros(4, 64, 576),
        ),
        "dsv4": entry(
            mla.trtllm_batch_decode_sparse_mla_dsv4, query=zeros(2, 1, 128, 512),
            swa_kv_cache=zeros(4, 1, 64, 512), compressed_kv_cache=zeros(4, 1, 64, 512),
            sparse_indices=indices(2, 256), sparse_topk_lens=ints(128, 128), seq_lens=ints(8, 8),
        ),
        "merge": entry(flashinfer.merge_state),
        "merge in place": entry(flashinfer.merge_state_in_place, v=q),
        "merge many": entry(flashinfer.merge_states, v=zeros(4, 3, 8, 64), s=floats(4, 3, 8)),
        "Paged": wrapper(prefill.BatchPrefillWithPagedKVCacheWrapper),
        "Ragged": wrapper(prefill.BatchPrefillWithRaggedKVCacheWrapper),
        "Decode": wrapper(decode.BatchDecodeWithPagedKVCacheWrapper, q=q[:2]),
        "Sparse": wrapper(
            flashinfer.BlockSparseAttentionWrapper, k=zeros(32, 16, 128), v=zeros(32, 16, 128),
            o_data_type=BF16,
        ),
    }  # fmt: skip


def elsewhere(value):
    return tuple(map(elsewhere, value)) if isinstance(value, tuple) else torch.empty_like(value)


_NEW_VALUES = {
    **dict.fromkeys(("bmm1_scale", "bmm2_scale", "sm_scale", "o_scale", "rope_scale"), 0.5),
    **dict.fromkeys(("q_scale", "k_scale", "v_scale", "scale_q", "scale_k", "scale_v"), 0.5),
    **dict.fromkeys(("logits_soft_cap", "logits_soft_cap_scale", "rope_theta"), 30.0),
    **dict.fromkeys(("cp_world", "cp_rank", "sparse_top_k", "window_right", "window_left"), 4),
    **dict.fromkeys(("chunked_attention_size", "fixed_split_size", "qk_nope_head_dim"), 64),
    **dict.fromkeys(("max_seq_len", "max_kv_len"), 128),
    **dict.fromkeys(("use_fp16_softmax", "uses_spcompress", "return_lse"), True),
    **dict.fromkeys(("sinks", "attention_sinks"), floats(HEADS)),
    **dict.fromkeys(("jit_args", "jit_kwargs", "request_order_plan"), ("variant",)),
    **dict.fromkeys(("request_order", "causal_seqlens_kv_global", "max_item_len_ptr"), ints(1, 0)),
    **dict.fromkeys(("q_seq_lens_cpu", "kv_seq_lens_cpu"), ints(8, 8)),
    **dict.fromkeys(("qo_indptr", "kv_indptr"), ints(0, 9, 16)),
    **dict.fromkeys(("indptr", "paged_kv_indptr"), ints(0, 0, 2)),
    **dict.fromkeys(("indices", "paged_kv_indices"), ints(0, 1)),
    **dict.fromkeys(("last_page_len", "paged_kv_last_page_len", "seq_lens"), ints(9, 8)),
    **dict.fromkeys(("qo_indptr_cpu", "kv_indptr_cpu"), ints(0, 9, 16)),
    **dict.fromkeys(("has_sinks", "use_clc", "sparse_indices_are_storage_offsets"), True),
    **dict.fromkeys(("kv_splits", "sparse_topk_lens_offset"), 2),
    **dict.fromkeys(
        ("block_mask", "kv_block_lens", "q2k_indices", "q2k_num", "swa_topk_lens",
         "extra_sparse_indices", "extra_sparse_topk_lens", "hca_swa_indices", "hca_seq_lens",
         "hca_compressed_block_tables", "remapped_sparse_indices_buffer", "dsv4_output_scale",
         "dsv4_inv_rope_cos_sin_cache"),
        indices(2, 256),
    ),
    "hca_sparse_indices_format": "compressed-page-aligned",
    "kv_cache_format": "nvfp4",
    "skip_softmax_threshold_scale_factor": 10.0,
    "enable_pdl": False,
    "is_causal": False,
    "batch_size": 1,
    "max_q_len": 12,
    "input_layout": "Q_PAGED_KV_NHD",
    "mask_mode": "padding",
    "bmm1_scale_log2": floats(1),
    "multi_ctas_kv_counter_buffer": octets(1 << 16),
    "bf16q_fp8kv_transform_mode": "k_only",
    "cute_dsl_impl": "monolithic",
    "kv_scale_format": "arbitrary_fp32",
    "block_tables": indices(2, 4) + 3,
    "custom_mask": flags(TOKENS * TOKENS),
    "packed_custom_mask": octets(32),
    "packed_mask": octets(32),
    "args": (0.5, 0.25, 2.0),
    "M": 15,
    "R": 9,
}  # fmt: skip
# An agreeing value, and one that contradicts the other arguments.
_PAIRS = {
    "num_qo_heads": (HEADS, 16),
    **dict.fromkeys(("num_kv_heads", "page_size"), (16, 8)),
    **dict.fromkeys(("head_dim", "head_dim_qk", "head_dim_vo"), (128, 64)),
    **dict.fromkeys(("q_data_type", "kv_data_type"), (BF16, FP16)),
    **dict.fromkeys(("max_token_per_sequence", "max_sequence_kv"), (8, 7)),
    **dict.fromkeys(("v_indptr", "o_indptr"), (ints(0, 8, 16), ints(0, 9, 16))),
    "seq_lens_q": (ints(8, 8), ints(9, 7)),
    "kv_lora_rank": (512, 256),
    "qk_rope_head_dim": (64, 32),
    "N": (32, 48),
}
_GRAPH = {
    "Paged": {
        "qo_indptr_buf": indices(3), "paged_kv_indptr_buf": indices(3),
        "paged_kv_indices_buf": indices(8), "paged_kv_last_page_len_buf": indices(2),
    },
    "Ragged": {"qo_indptr_buf": indices(3), "kv_indptr_buf": indices(3)},
    "Decode": {
        "paged_kv_indptr_buffer": indices(3), "paged_kv_indices_buffer": indices(8),
        "paged_kv_last_page_len_buffer": indices(2),
    },
}  # fmt: skip
_BOUNDS = {"variable_window_token_starts", "variable_window_token_ends"}
_ITEMS = {
    "prefix_len_ptr": ints(4, 4),
    "token_pos_in_items_ptr": ints(*range(12), dtype=torch.uint16),
    "token_pos_in_items_len": 4,
}


def _in_fp8(usual):
    """Only an 8-bit call has a choice of output on Blackwell."""
    context = {"q_data_type": E4M3} if "q_data_type" in usual else {}
    for name in usual.keys() & {"query", "kv_cache", "paged_kv_cache", "key", "value", *"qkv"}:
        context[name] = usual[name].to(E4M3)
    return context | ({"qkv": tuple(x.to(E4M3) for x in usual["qkv"])} if "qkv" in usual else {})


def _in_company(key, name, usual):
    """Arguments that mean something only beside others: those others, and the new value."""
    graph = {"use_cuda_graph": True, **_GRAPH.get(key, {})}
    query = usual.get("query", usual.get("q", zeros(TOKENS, HEADS, 128)))
    is_latent = key in ("mla", "dsv4")
    if name in ("out", "lse"):
        width = 512 if is_latent else 128
        rows = query.shape[:-1]
        return {}, zeros(*rows, width) if name == "out" else floats(rows[:-1].numel(), rows[-1])
    if name.endswith("workspace_buffer") and key in ("context", "Paged", "Sparse"):
        return {"return_lse": True}, elsewhere(usual[name])
    if name == "sinks" and is_latent:
        return {}, floats(128)
    if name == "kv_layout":
        if key == "dsv4":
            pools = dict.fromkeys(("swa_kv_cache", "compressed_kv_cache"), zeros(4, 64, 1, 512))
            return pools, "NHD"
        return {}, "NHD" if key in ("decode", "context") else "HND"
    if name in ("out_dtype", "o_dtype", "o_data_type"):
        return _in_fp8(usual), FP16
    if name == "data_type":
        return {"data_type": BF16, "kv_data_type": None}, E4M3
    if name in ("o_sf_scale", "o_sf_vec_size") and key != "deepseek":
        nvfp4 = {**_in_fp8(usual), "out_dtype": "nvfp4", "o_sf_scale": 2.0, "o_sf_vec_size": 16}
        return nvfp4, 32
    if name == "o_sf_scale":
        return {}, 2.0
    if name == "kv_cache_sf":
        cache = usual.keys() & {"kv_cache", "paged_kv_cache"}
        context = _in_fp8(usual) | dict.fromkeys(cache, octets(8, 2, 16, 16, 64))
        if key in ("Paged", "Decode"):
            context |= {"kv_layout": "HND", "kv_data_type": torch.uint8}
        return context, zeros(8, 2, 16, 16, 8, dtype=E4M3)
    if name in ("sage_attn_sfs", "num_elts_per_sage_attn_blk"):
        sage = {
            **_in_fp8(usual),
            "is_causal": False,
            "sage_attn_sfs": (floats(512), floats(512), None, floats(4096)),
            "num_elts_per_sage_attn_blk": (1, 4, 0, 1),
        }
        return sage, (floats(512), floats(512), None, floats(4096)) if "sfs" in name else (
            1,
            16,
            0,
            1,
        )
    if name == "uses_shared_paged_kv_idx":
        return {"block_tables": indices(2, 2, 8)}, False
    if name == "q_len_per_req":
        return {"q" if key == "Decode" else "query": zeros(4, HEADS, 128)}, 2
    if name in ("cum_seq_lens_q", "q_cu_seq_lens", "max_q_len") and name not in usual:
        ragged = {"max_q_len": 1, "cum_seq_lens_q": ints(0, 1, 2)} if key != "xqa" else {}
        ragged["query"] = query.flatten(0, -3)
        return ragged, 2 if name == "max_q_len" else ints(0, 1, 2)
    if name == "mask":
        masks = {"Sparse": flags(2, 8, 16), "merge in place": flags(TOKENS)}
        return {}, masks.get(key, zeros(2, 1, 2, dtype=torch.uint16))
    if name.startswith("sparse_mla_top_k"):
        rows = {"block_tables": indices(2, 1, 64)}
        return (rows, 64) if name.endswith("k") else ({**rows, "sparse_mla_top_k": 64}, ints(1, 1))
    if name == "lse_base":
        return {"lse": floats(TOKENS, HEADS) + 1}, "ln"
    if name == "lse_layout":
        return {"return_lse": True}, "HN"
    if name in ("window_right", "is_causal") and key == "Decode":
        return {"q": zeros(4, HEADS, 128), "q_len_per_req": 2}, _NEW_VALUES[name]
    if name == "window_right":
        return {"causal": False}, _NEW_VALUES[name]
    if name in _BOUNDS:  # a launch holds only a copy of them, so this one is added, not changed
        return {other: indices(TOKENS) for other in _BOUNDS - {name}}, indices(TOKENS)
    if name == "alibi_slopes":
        causal = {} if key == "Decode" else {"causal": True}
        return {"pos_encoding_mode": "ALIBI", **causal}, floats(HEADS)
    if name == "max_total_num_rows":
        return graph, 4096
    if name == "return_lse_base":
        return {"return_lse": True}, "basee"
    if name == "pos_encoding_mode" and key not in ("fmha_v2", "Decode"):
        return {"causal": True}, None
    if name == "window_left" and key in ("Paged", "Ragged"):
        return {"causal": True}, 4
    if name in _ITEMS:
        return _ITEMS, {"token_pos_in_items_len": 5, "prefix_len_ptr": ints(5, 5)}.get(
            name, ints(*range(1, 13), dtype=torch.uint16)
        )
    if name == "use_cuda_graph":
        return _GRAPH[key], True
    if name == "uniform_q_len":
        return graph, 8
    if name == "mask_indptr_buf":
        return graph, indices(3)
    if name == "custom_mask_buf":
        masked = {"custom_mask_buf": octets(32), "custom_mask": _NEW_VALUES["custom_mask"]}
        return graph | masked, octets(32)
    if name in graph:
        return graph, torch.zeros_like(graph[name])
    if name == "C":
        return {"indices": ints(0, 0)}, 32
    if name == "seq_lens" and key == "Ragged":
        return {name: ints(8, 8)}, ints(9, 7)
    if name in _PAIRS:
        return {name: _PAIRS[name][0]}, _PAIRS[name][1]
    return None


def probe(key, usual, parameter):
    """The other arguments that this one needs, and a value that it does not have among them."""
    name = parameter.name
    if found := _in_company(key, name, usual):
        return found
    is_planned = "float_workspace_buffer" in usual
    if isinstance(usual.get(name), torch.Tensor | tuple) and not (
        is_planned and name in _NEW_VALUES
    ):
        return {}, elsewhere(usual[name])
    if isinstance(parameter.default, bool):
        return {}, not parameter.default
    return {}, _NEW_VALUES.get(name)
