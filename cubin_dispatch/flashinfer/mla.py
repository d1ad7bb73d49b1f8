"""`flashinfer.mla`: decode over a latent cache, whose V is the first columns of K."""

from torch import Tensor

from cubin_dispatch._ops.checks import integer, one_of, require_tensor
from cubin_dispatch._ops.mla import MLA
from cubin_dispatch._torch.entry import Attended, lse_overloads, run
from cubin_dispatch.flashinfer._batch_mla import BatchMLAPagedAttentionWrapper
from cubin_dispatch.flashinfer._refusals import refuse_features
from cubin_dispatch.flashinfer._shared import TRTLLM_BACKENDS, trtllm_signature

__all__ = [
    "BatchMLAPagedAttentionWrapper",
    "trtllm_batch_decode_sparse_mla_dsv4",
    "trtllm_batch_decode_with_kv_cache_mla",
]

_BACKENDS = (*TRTLLM_BACKENDS, "xqa")
_LSE_BASES = (None, "base2", "basee")
_SCALE_FORMATS = ("auto", "pow2_fp32", "arbitrary_fp32")  # the kernels take any float32

_MLA = trtllm_signature(
    MLA,
    options="latent_dim rope_dim top_k return_lse natural_log_lse pdl shared_page_table "
    "skip_softmax batch_invariant",
    operands="query key out lse workspace counters page_table kv_lens max_kv_len q_offsets q_len "
    "top_k_lens softmax_scale out_scale sinks",
    spelling={
        "latent_dim": "kv_lora_rank",
        "top_k": "sparse_mla_top_k",
        "top_k_lens": "sparse_mla_top_k_lens",
    },
    kv_layout="HND",
    widens_output=True,
)
_DSV4 = trtllm_signature(
    MLA,
    options="kv_layout pdl top_k",
    operands="query key window_cache out workspace counters page_table kv_lens q_offsets q_len "
    "top_k_lens softmax_scale out_scale sinks",
    spelling={
        "kv_cache": "compressed_kv_cache",
        "window_cache": "swa_kv_cache",
        "page_table": "sparse_indices",
        "latent_dim": "head_dim",
        "top_k": "the width of sparse_indices",
        "top_k_lens": "sparse_topk_lens",
    },
    latent_dim=512,
    widens_output=True,
)


@lse_overloads
def trtllm_batch_decode_with_kv_cache_mla(
    query: Tensor,
    kv_cache: Tensor,
    workspace_buffer: Tensor | None,
    qk_nope_head_dim: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    sparse_mla_top_k: int = 0,
    out: Tensor | None = None,
    bmm1_scale: float | Tensor = 1.0,
    bmm2_scale: float | Tensor = 1.0,
    sinks: Tensor | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    enable_pdl: bool | None = None,
    backend: str = "auto",
    is_var_seq: bool = True,
    uses_shared_paged_kv_idx: bool = True,
    lse: Tensor | None = None,
    return_lse: bool = False,
    cute_dsl_impl: str = "auto",
    kv_scale_format: str = "auto",
    cum_seq_lens_q: Tensor | None = None,
    max_q_len: int | None = None,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    sparse_mla_top_k_lens: Tensor | None = None,
    enable_dcp: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    causal_seqlens_kv_global: Tensor | None = None,
    use_fp16_softmax: bool | None = None,
    return_lse_base: str | None = None,
    batch_invariant: bool = False,
) -> Attended:
    """Dense or top-k MLA decode. `qk_nope_head_dim` and `is_var_seq` do not change the result.

    Returns `out`, or `(out, lse)` with `return_lse`. LSE is in base 2 unless told otherwise.
    """
    if causal_seqlens_kv_global is not None or (
        (cute_dsl_impl, enable_dcp, cp_world, cp_rank) != ("auto", False, 1, 0)
        or use_fp16_softmax is not None
    ):
        refuse_features(
            cute_dsl_impl=cute_dsl_impl,
            enable_dcp=enable_dcp,
            cp_world=cp_world,
            cp_rank=cp_rank,
            causal_seqlens_kv_global=causal_seqlens_kv_global,
            use_fp16_softmax=use_fp16_softmax,
        )
    if backend not in _BACKENDS or return_lse_base is not None or kv_scale_format != "auto":
        one_of("kv_scale_format", kv_scale_format, _SCALE_FORMATS)
        one_of("backend", backend, _BACKENDS)
        one_of("return_lse_base", return_lse_base, _LSE_BASES)
    if max_seq_len.__class__ is not int or max_seq_len < 0:
        integer("max_seq_len", max_seq_len, least=0)
    return run(
        _MLA,
        (kv_lora_rank, qk_rope_head_dim, sparse_mla_top_k, return_lse, return_lse_base == "basee",
         enable_pdl, bool(uses_shared_paged_kv_idx), skip_softmax_threshold_scale_factor,
         batch_invariant),
        (query, kv_cache, out, lse, workspace_buffer, multi_ctas_kv_counter_buffer, block_tables,
         seq_lens, max_seq_len, cum_seq_lens_q, max_q_len, sparse_mla_top_k_lens, bmm1_scale,
         bmm2_scale, sinks),
    )  # fmt: skip


def trtllm_batch_decode_sparse_mla_dsv4(
    query: Tensor,
    swa_kv_cache: Tensor,
    workspace_buffer: Tensor | None,
    sparse_indices: Tensor | None = None,
    compressed_kv_cache: Tensor | None = None,
    sparse_topk_lens: Tensor | None = None,
    seq_lens: Tensor | None = None,
    out: Tensor | None = None,
    bmm1_scale: float | Tensor = 1.0,
    bmm2_scale: float | Tensor = 1.0,
    sinks: Tensor | None = None,
    kv_layout: str = "HND",
    cum_seq_lens_q: Tensor | None = None,
    max_q_len: int | None = None,
    enable_pdl: bool | None = None,
    swa_topk_lens: Tensor | None = None,
    extra_sparse_indices: Tensor | None = None,
    extra_sparse_topk_lens: Tensor | None = None,
    backend: str = "auto",
    hca_swa_indices: Tensor | None = None,
    hca_compressed_block_tables: Tensor | None = None,
    hca_seq_lens: Tensor | None = None,
    hca_is_causal: bool = True,
    hca_use_persistent: bool = False,
    hca_sparse_indices_format: str | None = None,
    remapped_sparse_indices_buffer: Tensor | None = None,
    sparse_indices_are_storage_offsets: bool | None = None,
    dsv4_inv_rope_cos_sin_cache: Tensor | None = None,
    dsv4_output_scale: Tensor | None = None,
    sparse_topk_lens_offset: int = 0,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    *,
    kv_cache_format: str = "fp8",
) -> Tensor:
    """DeepSeek-V4's sparse decode, on Blackwell.

    A token's first 128 `sparse_indices` name rows of `swa_kv_cache`, and the others rows of
    `compressed_kv_cache`; `sparse_topk_lens` counts both kinds. Both caches are contiguous, so a
    row's number is its storage offset too, and nothing needs remapping.
    """
    if not (
        swa_topk_lens is extra_sparse_indices is extra_sparse_topk_lens is None
        and hca_swa_indices is hca_compressed_block_tables is hca_seq_lens is None
        and dsv4_inv_rope_cos_sin_cache is dsv4_output_scale is None
        and hca_sparse_indices_format is None
        and sparse_topk_lens_offset.__class__ is int
        and (hca_is_causal, hca_use_persistent, sparse_topk_lens_offset, kv_cache_format)
        == (True, False, 0, "fp8")
    ):
        refuse_features(
            swa_topk_lens=swa_topk_lens,
            extra_sparse_indices=extra_sparse_indices,
            extra_sparse_topk_lens=extra_sparse_topk_lens,
            hca_swa_indices=hca_swa_indices,
            hca_compressed_block_tables=hca_compressed_block_tables,
            hca_seq_lens=hca_seq_lens,
            hca_is_causal=hca_is_causal,
            hca_use_persistent=hca_use_persistent,
            hca_sparse_indices_format=hca_sparse_indices_format,
            dsv4_inv_rope_cos_sin_cache=dsv4_inv_rope_cos_sin_cache,
            dsv4_output_scale=dsv4_output_scale,
            sparse_topk_lens_offset=sparse_topk_lens_offset,
            kv_cache_format=kv_cache_format,
        )
    if backend not in _BACKENDS:
        one_of("backend", backend, _BACKENDS)
    if swa_kv_cache is None or sparse_topk_lens is None:
        require_tensor("swa_kv_cache", swa_kv_cache)
        require_tensor("sparse_topk_lens", sparse_topk_lens)
    operands = (
        query, compressed_kv_cache, swa_kv_cache, out, workspace_buffer,
        multi_ctas_kv_counter_buffer, sparse_indices, seq_lens, cum_seq_lens_q, max_q_len,
        sparse_topk_lens, bmm1_scale, bmm2_scale, sinks,
    )  # fmt: skip
    return run(_DSV4, (kv_layout, enable_pdl, ...), operands)  # type: ignore[return-value]
