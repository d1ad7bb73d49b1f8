"""The back end for MLA's decode rows. vLLM sends longer queries to an MLA prefill back end."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

from cubin_dispatch._api.attention import LatentRows
from cubin_dispatch._integrations.vllm import MLA
from cubin_dispatch._integrations.vllm.latent import LatentBackend, LatentImpl


@dataclass
class Decodes(MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int


class MlaBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH  # vLLM captures no MLA prefill
    query_len_support = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = True

    def _build_decode(self, **batch: Any) -> Decodes:
        return Decodes(
            block_table=batch["block_table_tensor"],
            seq_lens=batch["seq_lens_device"],
            dcp_tot_seq_lens=batch["dcp_tot_seq_lens_device"],
            query_start_loc=batch["query_start_loc_device"],
            max_query_len=max(int(batch["max_query_len"]), 1),
        )


class MlaImpl(LatentImpl, MLACommonImpl):
    def forward_mqa(
        self, q: LatentRows, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        rows, causal = attn_metadata.decode, attn_metadata.causal
        # Without causality all requests are decoded, even those beyond vLLM's limit for that.
        q_len = rows.max_query_len if causal else attn_metadata.max_query_len
        return self.attend(
            layer, q, kv_c_and_k_pe_cache, rows.block_table, rows.seq_lens,
            q_offsets=rows.query_start_loc, q_len=q_len, causal=causal,
        )  # fmt: skip


class MlaBackend(LatentBackend):
    supports_non_causal = classmethod(lambda cls: True)

    get_name = staticmethod(lambda: MLA)
    get_impl_cls = staticmethod(lambda: MlaImpl)
    get_builder_cls = staticmethod(lambda: MlaBuilder)
