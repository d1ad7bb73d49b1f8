"""The key of our own families, and the params fields and structs that they share.

Strides count elements unless their names say bytes, and a null pointer turns a feature off.
"""

import ctypes
import enum
from ctypes import c_float, c_int32, c_int64, c_uint32
from typing import Any

from cubin_dispatch._core.key import Key, bits
from cubin_dispatch._core.problem import DType, Phase
from cubin_dispatch._core.struct_layout import TensorMapBytes, declared_as

Field = tuple[str, Any]
DTYPE = declared_as("DType", c_int32)


def laid_out(*fields: Field) -> tuple[Field, ...]:
    """Widest first. A tensor map's alignment, unknown to ctypes, rounds the size up to 64 bytes."""
    spare_words = -sum(ctypes.sizeof(ctype) for _, ctype in fields) % 64 // 4
    padding = ((f"padding_{i}", c_int32) for i in range(spare_words))
    return (*sorted(fields, key=lambda field: -ctypes.sizeof(field[1])), *padding)


RESULTS: tuple[Field, ...] = (
    ("out", declared_as("void*")),
    ("out_token_stride", c_int64),
    ("out_head_stride", c_int64),
    ("lse", declared_as("float*")),
    ("lse_token_stride", c_int64),
    ("lse_head_stride", c_int64),
    ("lse_unit", c_float),  # multiplies a base-2 LSE
    ("num_q_tokens", c_int32),
)

ATTENTION: tuple[Field, ...] = (
    *RESULTS,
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
    ("sinks_dtype", DTYPE),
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
GQA: tuple[Field, ...] = (
    *ATTENTION,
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
    ("out_dtype", DTYPE),
    ("window_left", c_int32),
    ("window_right", c_int32),  # 0: causal
    ("alibi", c_int32),
    ("alibi_slopes", declared_as("const float*")),  # null: the standard ones
    ("soft_cap", c_float),  # 0: off
    *((f"{x}_scale", c_float) for x in "qkv"),
    *((f"{x}_scale_tensor", declared_as("const float*")) for x in "qkv"),
    *((f"{x}_scale_stride", c_int32) for x in "qkv"),  # from head to head
)

CUSTOM_MASK: tuple[Field, ...] = (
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
)


class MergeParams(ctypes.Structure):
    _fields_ = laid_out(
        *RESULTS,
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


WRITE_CACHE_KEY = KEY.pack(**dict.fromkeys(KEY.widths, 0) | {"phase": Phase.WRITE_CACHE})
