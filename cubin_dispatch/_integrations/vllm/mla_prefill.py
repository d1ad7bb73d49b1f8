"""The back end for MLA's prefill rows, over K and V that vLLM has expanded from the latents."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from cubin_dispatch._api.attention import prefill_ragged
from cubin_dispatch._integrations.vllm import DENSE
from cubin_dispatch._integrations.vllm.declare import meta, refusal


class MlaPrefillBackend(MLAPrefillBackend):
    get_name = staticmethod(lambda: DENSE)

    @classmethod
    def validate_configuration(cls, device_capability: Any, selector_config: Any) -> list[str]:
        dims, dtype = selector_config.mla_dimensions, selector_config.dtype
        key = meta(2, 8, dims.qk_nope_head_dim + dims.qk_rope_head_dim, dtype=dtype)
        value = meta(2, 8, dims.v_head_dim, dtype=dtype)
        reason = refusal(
            device_capability, prefill_ragged, key, key, value, meta(2), meta(2), 2,
            return_lse=True, batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
        )  # fmt: skip
        return [] if reason is None else [reason]

    def supports_out(self) -> bool:
        return True

    def supports_quant_output(self, quant_key: Any) -> bool:
        return bool(quant_key == kFp8StaticTensorSym)

    def _attend(self, q: Tensor, *call: Any, needs_lse: bool, **options: Any) -> Any:
        """vLLM merges with an LSE of [heads, tokens], in base e."""
        lse = q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32) if needs_lse else None
        out = prefill_ragged(
            q, *call, softmax_scale=self.scale, lse=None if lse is None else lse.T,
            lse_base="ln", batch_invariant=bool(envs.VLLM_BATCH_INVARIANT), **options,
        )  # fmt: skip
        return out if lse is None else (out, lse)

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        offsets, q_len = (
            self._prefill_metadata.query_start_loc,
            self._prefill_metadata.max_query_len,
        )
        return self._attend(
            q, k, v, offsets, offsets, int(q_len), needs_lse=return_softmax_lse, out=out,
            out_scale=1.0 if output_scale is None else output_scale.reciprocal(),
        )  # fmt: skip

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> Any:
        return self._attend(
            q, k, v, chunk.query_start_loc, chunk.cu_seq_lens, int(chunk.max_query_len),
            needs_lse=True, out=out, causal=False,
        )  # fmt: skip
