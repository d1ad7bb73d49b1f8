"""hopper-fmha's params structs and key. The CUDA side's structs are generated from this file.

A struct holds only what its kernel reads. Strides count elements unless their names say bytes, and
a null pointer turns a feature off.
"""

import ctypes
import enum
from ctypes import c_float, c_int32, c_int64, c_uint32
from typing import Any

from cubin_dispatch._core.key import Key, bits
from cubin_dispatch._core.problem import DType, Phase
from cubin_dispatch._core.struct_layout import TensorMapBytes, declared_as, layout_id
from cubin_dispatch.selectors._write_cache_abi import WriteCacheParams

# Raise this when a field, the key or the grid changes meaning while the layouts stay the same.
_REVISION = 1

_Field = tuple[str, Any]
_DTYPE = declared_as("DType", c_int32)


def _laid_out(*fields: _Field) -> tuple[_Field, ...]:
    """Widest first. A tensor map's alignment, unknown to ctypes, rounds the size up to 64 bytes."""
    spare_words = -sum(ctypes.sizeof(ctype) for _, ctype in fields) % 64 // 4
    padding = ((f"padding_{i}", c_int32) for i in range(spare_words))
    return (*sorted(fields, key=lambda field: -ctypes.sizeof(field[1])), *padding)


_RESULTS: tuple[_Field, ...] = (
    ("out", declared_as("void*")),
    ("out_token_stride", c_int64),
    ("out_head_stride", c_int64),
    ("lse", declared_as("float*")),
    ("lse_token_stride", c_int64),
    ("lse_head_stride", c_int64),
    ("lse_unit", c_float),  # multiplies a base-2 LSE
    ("num_q_tokens", c_int32),
)

_ATTENTION: tuple[_Field, ...] = (
    *_RESULTS,
    ("k_map", TensorMapBytes),
    ("v_map", TensorMapBytes),
    ("key", declared_as("const uint8_t*")),
    ("k_page_bytes", c_int64),
    ("k_token_bytes", c_int64),
    ("page_table", declared_as("const int32_t*")),
    ("table_request_stride", c_int64),
    ("kv_lens", declared_as("const int32_t*")),
    ("q_offsets", declared_as("const int32_t*")),
    ("sinks", declared_as("const void*")),
    ("sinks_dtype", _DTYPE),
    ("scratch", declared_as("uint8_t*")),
    ("qk_scale_tensor", declared_as("const float*")),  # multiplies qk_scale
    ("out_scale_tensor", declared_as("const float*")),  # multiplies out_scale
    ("qk_scale", c_float),
    ("out_scale", c_float),
    ("batch_size", c_int32),
    ("max_q_len", c_int32),
    ("num_pages", c_uint32),
    ("tokens_per_page_log2", c_int32),  # rounded up
    ("kv_capacity", c_int32),  # tokens that a row of the page table can name
)

# Grouped-query attention: several KV heads, a V of its own, and any page size.
_GQA: tuple[_Field, ...] = (
    *_ATTENTION,
    ("k_head_bytes", c_int64),
    ("value", declared_as("const uint8_t*")),
    ("v_page_bytes", c_int64),
    ("v_head_bytes", c_int64),
    ("v_token_bytes", c_int64),
    ("page_offsets", declared_as("const int32_t*")),
    ("table_v_offset", c_int64),  # from a request's K entries to its V entries
    ("table_width", c_int32),
    ("tokens_per_page", c_int32),
    ("page_reciprocal", c_uint32),  # 2 ** (31 + tokens_per_page_log2) / tokens_per_page, rounded up
    ("head_dim_qk", c_int32),
    ("head_dim_v", c_int32),
    ("out_dtype", _DTYPE),
    ("window_left", c_int32),
    ("window_right", c_int32),  # 0: causal
    ("alibi", c_int32),
    ("alibi_slopes", declared_as("const float*")),  # null: the standard ones
    ("soft_cap", c_float),  # 0: off
    *((f"{x}_scale", c_float) for x in "qkv"),
    *((f"{x}_scale_tensor", declared_as("const float*")) for x in "qkv"),
    *((f"{x}_scale_stride", c_int32) for x in "qkv"),  # from head to head
)

_SPLIT_KV: tuple[_Field, ...] = (
    ("group_size", c_int32),
    ("record_bytes", c_uint32),  # of scratch, for each CTA
    ("merge_cost", c_float),  # of merging one record, in KV tiles
    ("prefetch_tiles", c_int32),
    # Batch invariance: a request's KV tiles go in chunks that depend on their number alone.
    ("chunk_tiles", c_int32),  # while there are few enough chunks; 0: off
    ("most_chunks", c_int32),
)


class DecodeParams(ctypes.Structure):
    _fields_ = _laid_out(
        *_GQA,
        *_SPLIT_KV,
        ("query", declared_as("const void*")),
        ("q_token_stride", c_int64),
        ("q_head_stride", c_int64),
        ("q_dtype", _DTYPE),
        ("draft_mask", declared_as("const uint16_t*")),
        ("draft_mask_token_stride", c_int64),
        ("heads_per_cta_log2", c_int32),
        ("row_tiles_per_cta_log2", c_int32),
        ("tile_tokens_log2", c_int32),
        ("box_tokens_log2", c_int32),  # -1: gather rows without TMA
        ("records_per_rank", c_int32),
    )


class PrefillParams(ctypes.Structure):
    _fields_ = _laid_out(
        *_GQA,
        ("q_map", TensorMapBytes),
        ("query", declared_as("const uint8_t*")),
        ("q_token_bytes", c_int64),
        ("q_head_bytes", c_int64),
        ("kv_offsets", declared_as("const int32_t*")),
        ("softmax_stats", declared_as("float*")),
        ("stats_token_stride", c_int64),
        ("stats_head_stride", c_int64),
        ("chunk_mask", c_int32),  # position & chunk_mask is the chunk's first key; 0: off
        ("finds_every_max", c_int32),  # of each tile of logits, where an earlier one's would not do
        ("has_mask_bits", c_int32),  # an empty mask has a null pointer
        ("mask_bits", declared_as("const uint8_t*")),
        ("mask_offsets", declared_as("const int64_t*")),
        ("mask_bytes", c_int64),  # from the first to the last
        ("mask_request_bytes", c_int64),
        ("mask_token_bytes", c_int64),
        ("mask_tokens", c_int32),  # how many of a request's a mask without offsets covers
        ("mask_keys", c_int32),
        ("prefix_lens", declared_as("const int32_t*")),
        ("item_positions", declared_as("const uint16_t*")),
        ("items_request_stride", c_int64),
        ("items_width", c_int32),
        ("key_ranges", declared_as("const int32_t*")),
        ("ranges_token_stride", c_int64),
        ("kv_dtype", _DTYPE),  # for the kernels that widen either 8-bit type
        ("heads_per_tile", c_int32),
        ("inverse_heads_per_tile", c_int32),  # in 16-bit fixed point
        ("tokens_per_tile", c_uint32),
        ("head_tiles", c_uint32),
        ("head_tiles_per_kv_head", c_uint32),
        ("box_tokens", c_int32),  # 0: gather rows without TMA
        ("key_alignment", c_int32),  # of a work tile's first key
        ("l2_keys", c_uint32),  # how many keys, with their values, L2 keeps
        ("num_records", c_int32),  # partial results of one token that scratch holds; 0: no splits
        ("finds_prefixes", c_int32),  # without records, only to keep shared keys in L2
        ("schedule", c_int32),  # which of the two that the kernel keeps
        ("saturating_clusters", c_int32),  # so many, on thin work, use all the memory bandwidth
        ("thin_cost", c_float),  # of a key tile of thin work, where one of full work costs 1
        ("pairs_heads", c_int32),  # on thin work, a cluster's two CTAs each take a tile of heads
    )


class MlaParams(ctypes.Structure):
    """Also of the launch that merges fixed chunks.

    The fields that every kernel reads end up side by side, so that it misses few cache lines.
    """

    _fields_ = _laid_out(
        # The kernels that widen K read the query through these, and the others through maps.
        ("query", declared_as("const uint8_t*")),
        ("q_rotary", declared_as("const uint8_t*")),
        *((f"{x}_{axis}_bytes", c_int64) for x in ("q", "q_rotary") for axis in ("token", "head")),
        ("draft_mask_token_stride", c_int64),
        ("page_offsets", declared_as("const int32_t*")),
        ("k_rotary", declared_as("const uint8_t*")),
        ("k_rotary_page_bytes", c_int64),
        ("k_rotary_token_bytes", c_int64),
        *_ATTENTION,
        *_SPLIT_KV,
        ("q_map", TensorMapBytes),
        ("q_rotary_map", TensorMapBytes),
        ("has_q_rotary_map", c_int32),  # otherwise q_map has whole rows
        ("query_spans_tokens", c_int32),  # the maps have all rows as one token's heads
        ("out_dtype", _DTYPE),
        ("draft_mask", declared_as("const uint16_t*")),
        ("window_right", c_int32),
        ("window_left", c_int32),
        ("lists_rows", c_int32),  # the table has rows of the cache for each query token
        ("tokens_per_page", c_int32),
        ("page_reciprocal", c_uint32),
        ("q_dtype", _DTYPE),
        ("table_width", c_int32),
    )


class MergeParams(ctypes.Structure):
    _fields_ = _laid_out(
        *_RESULTS,
        ("first", declared_as("const uint8_t*")),
        ("first_lse", declared_as("const float*")),
        ("rest", declared_as("const uint8_t*")),
        ("rest_lse", declared_as("const float*")),
        ("token_mask", declared_as("const uint8_t*")),
        *((f"first_{axis}_bytes", c_int64) for axis in ("token", "head")),
        *((f"first_lse_{axis}_stride", c_int64) for axis in ("token", "head")),
        *((f"rest_{axis}_bytes", c_int64) for axis in ("token", "part", "head")),
        *((f"rest_lse_{axis}_stride", c_int64) for axis in ("token", "part", "head")),
        ("inverse_lse_unit", c_float),
        ("num_parts", c_int32),
        ("num_heads", c_uint32),
        ("head_dim_v", c_int32),
    )


PARAMS: dict[Phase, type[ctypes.Structure]] = {
    Phase.DECODE: DecodeParams,
    Phase.PREFILL: PrefillParams,
    Phase.MLA: MlaParams,
    Phase.MERGE: MergeParams,
    Phase.WRITE_CACHE: WriteCacheParams,
}
NAMED_PARAMS = {phase.name.lower(): params_type for phase, params_type in PARAMS.items()}
LAYOUT_ID = "+".join(layout_id(params_type, _REVISION) for params_type in PARAMS.values())


class Mask(enum.IntEnum):
    CAUSAL = 0
    WINDOW = 1
    DRAFT = 2
    NONE = 3
    CHUNKED = 4
    CUSTOM = 5  # bits, items or ranges, on top of any of the others
    LISTED = 7  # each query token names its cache rows


DYNAMIC_PAGE = 15  # as tokens_per_page_log2: the kernel takes the page size from its params

KEY = Key(
    phase=bits(3, Phase),
    mask=bits(3, Mask),
    tokens_per_page_log2=bits(4),
    q_dtype=bits(3, DType),
    kv_dtype=bits(3, DType),
    head_dim_by_16=bits(6),
    value_dim_by_16=bits(6),
    tile_q_by_8=bits(6),
    tile_kv_by_16=bits(5),
    fixed_chunks=bits(1),
)


def params_type_of(key: int) -> type[ctypes.Structure]:
    fields = KEY.unpack(key)
    return MlaParams if fields["fixed_chunks"] else PARAMS[Phase(fields["phase"])]
