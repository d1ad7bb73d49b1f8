"""Makes the call that `explain` was asked about, on meta tensors in a dry run."""

from typing import Any

import torch

from cubin_dispatch._api.explain.question import ROPE_DIM, SCALED_ROWS, Question
from cubin_dispatch._core.errors import InvalidArgumentError
from cubin_dispatch._core.problem import SCALED_ROW_BYTES, DType
from cubin_dispatch._ops.block_scales import NVFP4_BLOCK, out_scales_shape
from cubin_dispatch._ops.checks import TORCH_DTYPES
from cubin_dispatch._ops.registry import OPERATIONS
from cubin_dispatch._ops.signature import Signature
from cubin_dispatch._torch.entry import run

_TABLE_TOKENS = 128  # engines pad a table's rows to a multiple of this


def _empty(dtype: str, *shape: int) -> torch.Tensor:
    stored = (*shape[:-1], shape[-1] // 2) if dtype == "nvfp4" else shape
    try:
        return torch.empty(stored, dtype=TORCH_DTYPES[DType[dtype.upper()]], device="meta")
    except (RuntimeError, TypeError):
        raise InvalidArgumentError(f"No tensor can have the shape {list(shape)}.") from None


def _indices(*shape: int) -> torch.Tensor:
    return _empty("fp32", *shape).view(torch.int32)


def _keys(asked: Question, widths: tuple[int, int]) -> dict[str, Any]:
    dtype, batch = asked.kv_dtype or asked.dtype, asked.batch
    if asked.phase == "ragged":
        key, value = (_empty(dtype, batch * asked.kv_len, asked.kv_heads, x) for x in widths)
        return {"key": key, "value": value, "kv_offsets": _indices(batch + 1)}
    pages = -(-(asked.kv_len + -asked.kv_len % _TABLE_TOKENS) // asked.page_size)
    pool = (batch * pages, asked.kv_heads, asked.page_size)
    if dtype == SCALED_ROWS:
        dtype, widths = "e4m3", (SCALED_ROW_BYTES, widths[1])
    key, value = (_empty(dtype, *pool, width) for width in widths)
    table = _indices(batch * asked.q_len, asked.top_k) if asked.top_k else _indices(batch, pages)
    keys = {"key": key, "value": value, "page_table": table}
    if dtype == "nvfp4":
        scales = (_empty("e4m3", *pool, width // NVFP4_BLOCK) for width in widths)
        keys |= zip(("key_scales", "value_scales"), scales, strict=True)
    return keys


def _nvfp4_output(tokens: int, heads: int, width: int) -> dict[str, Any]:
    return {
        "out": _empty("nvfp4", tokens, heads, width),
        "out_scales": _empty("e4m3", *out_scales_shape(tokens, heads * width)),
        "out_scales_factor": 1.0,
    }


def call(asked: Question) -> None:
    is_mla, is_prefill = asked.phase == "mla", asked.phase in ("prefill", "ragged")
    head_dim_v = asked.head_dim_v or asked.head_dim - ROPE_DIM * is_mla
    query = _empty(asked.dtype, asked.batch * asked.q_len, asked.heads, asked.head_dim)
    options = {
        "widens_output": asked.phase in ("mla", "ragged"),
        "kv_layout": "NHD" if asked.phase == "ragged" else "HND",
        "window_left": asked.window and asked.window - 1,
        "window_right": asked.window_right,
        "alibi": asked.alibi,
        "soft_cap": asked.soft_cap,
        "out_dtype": asked.out_dtype and TORCH_DTYPES[DType[asked.out_dtype.upper()]],
        "causal": not asked.non_causal,
        "skip_softmax": float(asked.skip_softmax),
        "latent_dim": head_dim_v,
        "top_k": asked.top_k,
    }
    operands = {
        "query": query,
        **(_nvfp4_output(*query.shape) if asked.out_dtype == "nvfp4" else {"out": None}),
        "kv_lens": _indices(asked.batch),
        "q_offsets": _indices(asked.batch + 1) if is_prefill else None,
        "q_len": asked.q_len,
        "max_kv_len": asked.kv_len,
        **_keys(asked, (asked.head_dim, head_dim_v)),
    }
    run(*Signature.of(OPERATIONS[asked.phase], options, operands))
