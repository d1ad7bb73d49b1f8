"""portable-fmha's params structs."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_uint32

from cubin_dispatch._core.problem import DType, Phase
from cubin_dispatch._core.struct_layout import TensorMapBytes, declared_as, layout_id
from cubin_dispatch.selectors._own.abi import (
    CUSTOM_MASK,
    DTYPE,
    DYNAMIC_PAGE,
    GQA,
    WRITE_CACHE_KEY,
    Mask,
    MergeParams,
    laid_out,
)
from cubin_dispatch.selectors._own.abi import KEY as KEY
from cubin_dispatch.selectors._own.write_cache_abi import WriteCacheParams

BUNDLE = "portable-fmha"

# Raise this when a field, the key or the grid changes meaning while the layouts stay the same.
_REVISION = 1


class AttentionParams(ctypes.Structure):
    """Also of the launch that combines the splits."""

    _fields_ = laid_out(
        *(field for field in GQA if field[1] is not TensorMapBytes),
        ("chunk_mask", c_int32),  # position & chunk_mask is the chunk's first key; 0: off
        *CUSTOM_MASK,
        ("draft_mask", declared_as("const uint16_t*")),
        ("draft_mask_token_stride", c_int64),
        ("query", declared_as("const uint32_t*")),
        ("q_token_stride", c_int64),
        ("q_head_stride", c_int64),
        ("q_dtype", DTYPE),
        ("q_rotary", declared_as("const uint32_t*")),  # the second part of an MLA row; see mla.py
        ("q_rotary_token_stride", c_int64),
        ("q_rotary_head_stride", c_int64),
        ("rotary_dim", c_int32),
        ("kv_offsets", declared_as("const int32_t*")),
        ("num_kv_heads", c_uint32),
        ("group_size", c_int32),
        ("group_size_log2", c_int32),  # these two divide as those of the page size do
        ("group_reciprocal", c_uint32),
        *((f"widening_{x}", c_uint32) for x in ("factor", "mask", "carry")),  # see products.cuh
        ("least_q_len", c_int32),  # of the requests that this launch serves
        ("most_q_len", c_int32),
        ("tile_rows_log2", c_int32),
        ("tile_keys_log2", c_int32),
        ("has_plain_tiles", c_int32),  # whether the loop without options can serve
        ("l2_keys", c_uint32),  # how many keys, with their values, L2 keeps
        ("num_records", c_uint32),  # partial rows that scratch holds; 0: no splits
        ("resident_ctas", c_int32),
        ("most_uncut_tiles", c_uint32),
        ("least_split_tiles", c_uint32),
        ("start_cost", c_float),  # of an item, in key tiles
        ("record_cost", c_float),  # likewise, of writing and combining its records
        ("chunk_tiles", c_uint32),  # for batch invariance, as in Hopper's decode; 0: off
        ("most_chunks", c_int32),  # or splits
    )


NAMED_PARAMS: dict[str, type[ctypes.Structure]] = {
    "attention": AttentionParams,
    "merge": MergeParams,
    "write_cache": WriteCacheParams,
}
LAYOUT_ID = "+".join(layout_id(params_type, _REVISION) for params_type in NAMED_PARAMS.values())


def attention_key(
    phase: Phase, kv_dtype: DType, widths: tuple[int, int], tile_rows: int, tile_keys: int
) -> int:
    """Masks, the page size and the query's dtype are run-time parameters."""
    return KEY.pack(
        phase=phase,
        mask=Mask.CUSTOM,
        tokens_per_page_log2=DYNAMIC_PAGE,
        q_dtype=DType.FP16 if kv_dtype.itemsize == 1 else kv_dtype,
        kv_dtype=kv_dtype,
        head_dim_by_16=widths[0] // 16,
        value_dim_by_16=widths[1] // 16,
        tile_q_by_8=tile_rows // 8,
        tile_kv_by_16=tile_keys // 16,
        fixed_chunks=False,
    )


COMBINE_KEY = KEY.pack(
    **dict.fromkeys(KEY.widths, 0) | {"phase": Phase.MERGE, "kv_dtype": DType.FP32}
)


def params_type_of(key: int) -> type[ctypes.Structure]:
    if key == WRITE_CACHE_KEY:
        return NAMED_PARAMS["write_cache"]
    is_merge = KEY.unpack(key)["phase"] == Phase.MERGE and key != COMBINE_KEY
    return MergeParams if is_merge else AttentionParams
