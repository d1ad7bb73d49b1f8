"""What FlashInfer's functions have in common: their names, and their rarer arguments."""

import numbers
from typing import Any

import torch
from torch import Tensor

from cubin_dispatch._core.errors import InvalidArgumentError, UnsupportedProblemError
from cubin_dispatch._ops.block_scales import NVFP4_BLOCK, out_scales_shape
from cubin_dispatch._ops.checks import require_tensor
from cubin_dispatch._ops.paged import split_cache
from cubin_dispatch._ops.signature import Operation, Signature
from cubin_dispatch._torch.entry import Attended
from cubin_dispatch.flashinfer.utils import FP4Tensor

# FlashInfer's own kernels keep counters there, and engines share one workspace with them.
RESERVED_WORKSPACE_BYTES = 8 << 20
TRTLLM_BACKENDS = ("auto", "trtllm-gen", "trtllm-native")  # all the same here: the GPU decides
AttendedOrFp4 = Tensor | FP4Tensor | tuple[Tensor | FP4Tensor, Tensor]
NO_NVFP4: tuple[Any, ...] = (None, None, None, None)
NVFP4_OPERANDS = "key_scales value_scales out_scales out_scales_factor"


def extended(signature: Signature, options: str, operands: str) -> Signature:
    """With rare arguments after the others. Calls without them keep the shorter, faster tuples."""
    return Signature(
        signature.operation,
        " ".join((*signature.options, options)),
        " ".join((*signature.operands, operands)),
        **signature.fixed,
    )


def trtllm_signature(operation: Operation, options: str, operands: str, **fixed: Any) -> Signature:
    spelling = {
        "workspace": "workspace_buffer",
        "counters": "multi_ctas_kv_counter_buffer",
        "page_table": "block_tables",
        "kv_lens": "seq_lens",
        "max_kv_len": "max_seq_len",
        "softmax_scale": "bmm1_scale",
        "out_scale": "bmm2_scale",
        "q_len": "max_q_len",
        "q_offsets": "cum_seq_lens_q",
        "kv_offsets": "cum_seq_lens_kv",
        "skip_softmax": "skip_softmax_threshold_scale_factor",
        "out_scales": "out.scale",
        "out_scales_factor": "o_sf_scale",
        "pdl": "enable_pdl",
    }
    usual = {"reserved_workspace_bytes": RESERVED_WORKSPACE_BYTES, "needs_softmax_scale": True}
    signature = Signature(operation, options, operands, follows_flashinfer=True, spelling=spelling)
    return signature.varied(operation, **usual | fixed)


def _nvfp4_output(query: Any, out: Any, out_dtype: Any) -> FP4Tensor:
    is_asked = isinstance(out_dtype, str) and out_dtype == "nvfp4"
    if isinstance(out, FP4Tensor) and (is_asked or out_dtype is None):
        return out
    if out is not None or not is_asked:
        raise UnsupportedProblemError(
            "o_sf_scale goes with NVFP4 output, on a Blackwell GPU. Leave it out, or pass either "
            "out_dtype='nvfp4' or an FP4Tensor as out."
        )
    if require_tensor("query", query).ndim != 3:
        raise InvalidArgumentError(
            f"query has shape {list(query.shape)}, but must be [tokens, heads, head_dim]."
        )
    tokens, heads, width = query.shape
    return FP4Tensor(
        query.new_empty((tokens, heads, width // 2), dtype=torch.uint8),
        query.new_empty(out_scales_shape(tokens, heads * width), dtype=torch.float8_e4m3fn),
        original_shape=query.shape,
    )


class Nvfp4:
    """The arguments of a call with an NVFP4 cache or output, as a signature takes them."""

    def __init__(
        self, query: Any, out: Any, out_dtype: Any, kv_cache_sf: Any, o_sf_scale: Any, size: Any
    ) -> None:
        if size is not None and (o_sf_scale is None or size != NVFP4_BLOCK):
            raise UnsupportedProblemError(
                f"o_sf_vec_size goes with o_sf_scale and NVFP4 output, and is {NVFP4_BLOCK} there. "
                "Leave it out."
            )
        self._whole = whole = None if o_sf_scale is None else _nvfp4_output(query, out, out_dtype)
        if isinstance(o_sf_scale, numbers.Real) and o_sf_scale == 0:
            o_sf_scale = -1.0  # as FlashInfer passes it on
        cache_scales = (None, None) if kv_cache_sf is None else split_cache(kv_cache_sf)
        self.operands = (*cache_scales, None if whole is None else whole.scale, o_sf_scale)
        self.out, self.out_dtype, self.start = out, out_dtype, 0
        if whole is not None:
            self.out, self.out_dtype, self.start = whole.data, torch.uint8, whole.scale_start_index

    def result(self, result: Attended) -> AttendedOrFp4:
        if self._whole is None:
            return result
        return (self._whole, result[1]) if isinstance(result, tuple) else self._whole
