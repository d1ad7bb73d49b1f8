"""A model that calls each kind of entry point, and `0.1.0.pt2`: how release 0.1.0 saved it.

The file was made by `torch.export.export(Model(), inputs(), strict=True)` with torch 2.13, less its
example inputs and stack traces. Never make it again with later code, and never change the model.
"""

import torch

import cubin_dispatch
from cubin_dispatch import flashinfer

BF16, INT32 = torch.bfloat16, torch.int32
SCALE = 0.125


def inputs():
    def half(*shape):
        return torch.zeros(shape, dtype=BF16)

    def index(*shape):
        return torch.zeros(shape, dtype=INT32)

    named = {
        "rows": half(2, 4, 64), "tokens": half(96, 4, 64), "k": half(128, 2, 64),
        "v": half(128, 2, 64), "cache": half(8, 2, 16, 2, 64), "table": index(2, 4),
        "lens": index(2), "q_offsets": index(3), "kv_offsets": index(3), "out": half(2, 4, 64),
        "lse": torch.zeros(2, 4), "sinks": torch.zeros(4), "scales": torch.ones(2),
        "latent_rows": half(2, 1, 16, 576), "latents": half(4, 64, 576), "listed": index(2, 1, 64),
        "packed": half(96, 3, 4, 64), "mask": torch.ones(96, 128, dtype=torch.bool),
        "states": half(2, 3, 4, 64), "state_lses": torch.zeros(2, 3, 4),
    }  # fmt: skip
    return (named,)


def _planned(wrapper_type, *arguments, **options):
    wrapper = wrapper_type(torch.empty(64 << 20, dtype=torch.uint8))
    arguments = [torch.tensor(x, dtype=INT32) if isinstance(x, list) else x for x in arguments]
    wrapper.plan(*arguments, q_data_type=BF16, o_data_type=BF16, **options)
    return wrapper


class Model(torch.nn.Module):
    """Make it inside a dry run."""

    def __init__(self):
        super().__init__()
        pages, queries = ([0, 4, 8], list(range(8)), [16, 9]), [0, 50, 96]
        self.decode = _planned(
            flashinfer.BatchDecodeWithPagedKVCacheWrapper, *pages, 4, 2, 64, 16, window_left=9
        )
        self.paged = _planned(
            flashinfer.BatchPrefillWithPagedKVCacheWrapper, queries, *pages, 4, 2, 64, 16,
            causal=True, disable_split_kv=True,
        )  # fmt: skip
        self.ragged = _planned(
            flashinfer.BatchPrefillWithRaggedKVCacheWrapper, queries, [0, 64, 128], 4, 2, 64,
            causal=True, pos_encoding_mode="ALIBI",
        )  # fmt: skip
        self.blocks = _planned(
            flashinfer.BlockSparseAttentionWrapper, [0, 1, 3], [0, 1, 7], 96, 128, 48, 16, 4, 2, 64
        )

    def forward(self, x):
        return self.native(x) + self.trtllm(x) + self.others(x)

    def native(self, x):
        cache, pages, ragged = x["cache"], (x["table"], x["lens"]), (x["tokens"], x["k"], x["v"])
        offsets, latent = (x["q_offsets"], x["kv_offsets"]), (x["latent_rows"], x["latents"])
        plan = cubin_dispatch.plan_decode(x["rows"], cache, *pages, out_scale=2.0)
        return [
            cubin_dispatch.decode(x["rows"], cache, *pages, window_left=7, soft_cap=30.0),
            cubin_dispatch.decode(
                x["rows"], (cache[:, 0], cache[:, 1]), *pages, out=x["out"], lse=x["lse"],
                sinks=x["sinks"], batch_invariant=True, pdl=False,
            ),
            plan.run(x["rows"], cache),
            cubin_dispatch.prefill(
                x["tokens"], cache, *pages, x["q_offsets"], 50, chunk_size=32, k_scale=x["scales"],
                return_lse=True, out_dtype=torch.float16,
            ),
            cubin_dispatch.prefill_ragged(*ragged, *offsets, 50, causal=False),
            cubin_dispatch.mla_decode(*latent, *pages, softmax_scale=SCALE, return_lse=True),
            cubin_dispatch.mla_decode(
                *latent, x["listed"], x["lens"], softmax_scale=SCALE, top_k=64
            ),
        ]  # fmt: skip

    def trtllm(self, x):
        paged = (x["cache"], None, x["table"], x["lens"])
        lengths = (50, 64, SCALE, 1.0)
        offsets = (x["q_offsets"], x["kv_offsets"])
        return [
            flashinfer.decode.trtllm_batch_decode_with_kv_cache(
                x["rows"], *paged, 64, kv_layout="NHD", bmm1_scale_log2=x["scales"][:1]
            ),
            flashinfer.decode.xqa_batch_decode_with_kv_cache(x["rows"], *paged, 64, SCALE),
            flashinfer.mla.trtllm_batch_decode_with_kv_cache_mla(
                x["latent_rows"], x["latents"], None, 128, 512, 64, x["table"], x["lens"], 64,
                bmm1_scale=SCALE,
            ),
            flashinfer.prefill.trtllm_batch_context_with_kv_cache(
                x["tokens"], *paged, *lengths, 2, *offsets, kv_layout="NHD"
            ),
            flashinfer.prefill.trtllm_ragged_attention_deepseek(
                x["tokens"], x["k"], x["v"], None, x["lens"], *lengths, -1.0, 2, 11, *offsets,
                None, True, True,
            ),
            flashinfer.trtllm_fmha_v2_prefill(
                x["packed"], "PACKED_QKV", None, None, *lengths, 2, *offsets,
                save_softmax_stats=True, out_dtype="float16", pos_encoding_mode="alibi",
            ),
            flashinfer.trtllm_fmha_v2_prefill(
                (x["tokens"], x["cache"]), "Q_PAGED_KV_NHD", None, None, *lengths, 2, *offsets,
                x["table"], mask_mode="sliding_window", window_left=5,
            ),
        ]  # fmt: skip

    def others(self, x):
        ragged, v, s = (x["tokens"], x["k"], x["v"]), x["states"], x["state_lses"]
        transposed = (x["tokens"], x["k"].transpose(0, 1), x["v"].transpose(0, 1))
        flashinfer.merge_state_in_place(x["out"], x["lse"], v[:, 0], s[:, 0])
        return [
            flashinfer.single_prefill_with_kv_cache(*transposed, kv_layout="HND", causal=True),
            flashinfer.single_prefill_with_kv_cache(*ragged, custom_mask=x["mask"]),
            self.decode.run(x["rows"], x["cache"], k_scale=0.5),
            self.paged.run(x["tokens"], x["cache"], return_lse=True),
            self.ragged.run(*ragged),
            self.blocks.run(*ragged),
            flashinfer.merge_state(v[:, 0], s[:, 0], v[:, 1], s[:, 1]),
            flashinfer.merge_states(v, s),
        ]
