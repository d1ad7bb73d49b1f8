"""The back end for MLA over the keys that a model's indexer picks for each token."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view

from cubin_dispatch._api.attention import LatentRows
from cubin_dispatch._integrations.vllm import SPARSE_MLA
from cubin_dispatch._integrations.vllm.latent import SCALED_ROWS, LatentBackend, LatentImpl


class SparseMlaBuilder(SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)


class SparseMlaImpl(LatentImpl, SparseMLACommonImpl):
    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        if self.kv_cache_dtype == SCALED_ROWS and not self.qk_rope_head_dim:
            self.supports_dense_mha_prefill = False  # vLLM can unpack only 576 columns for it

    def _forward_mqa_kernel(
        self,
        q: LatentRows,
        kv_cache: Tensor,
        topk_indices: Tensor,
        valid_counts: Tensor,
        *,
        layer: Any,
        block_size: int,
        is_decode: bool,
    ) -> tuple[Tensor, Tensor | None]:
        # The indices count rows of memory, those of other layers between this one's pages too.
        rows, _ = flat_kv_row_view(kv_cache, block_size)
        top_k = topk_indices.shape[1]
        # Each token is a request, whose length is that of its list.
        return self.attend(layer, q, rows[:, None], topk_indices, valid_counts, top_k=top_k)


class SparseMlaBackend(LatentBackend):
    supported_kv_cache_dtypes = [*LatentBackend.supported_kv_cache_dtypes, SCALED_ROWS]  # noqa: RUF012
    is_sparse = classmethod(lambda cls: True)
    customize_spec = classmethod(lambda cls, spec: align_blocks_to_rows(spec))

    get_name = staticmethod(lambda: SPARSE_MLA)
    get_impl_cls = staticmethod(lambda: SparseMlaImpl)
    get_builder_cls = staticmethod(lambda: SparseMlaBuilder)
