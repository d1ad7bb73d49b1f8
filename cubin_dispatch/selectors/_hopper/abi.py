"""hopper-fmha's params structs. The CUDA side's structs are generated from this file.

A struct holds only what its kernel reads.
"""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_uint32

from cubin_dispatch._core.problem import Phase
from cubin_dispatch._core.struct_layout import TensorMapBytes, declared_as, layout_id
from cubin_dispatch.selectors._own.abi import (
    ATTENTION,
    CUSTOM_MASK,
    DTYPE,
    GQA,
    Field,
    MergeParams,
    laid_out,
)
from cubin_dispatch.selectors._own.abi import KEY as KEY
from cubin_dispatch.selectors._own.write_cache_abi import WriteCacheParams

# Raise this when a field, the key or the grid changes meaning while the layouts stay the same.
_REVISION = 1

_SPLIT_KV: tuple[Field, ...] = (
    ("group_size", c_int32),
    ("record_bytes", c_uint32),  # of scratch, for each CTA
    ("merge_cost", c_float),  # of merging one record, in KV tiles
    ("prefetch_tiles", c_int32),
    # Batch invariance: a request's KV tiles go in chunks that depend on their number alone.
    ("chunk_tiles", c_int32),  # while there are few enough chunks; 0: off
    ("most_chunks", c_int32),
)


class DecodeParams(ctypes.Structure):
    _fields_ = laid_out(
        *GQA,
        *_SPLIT_KV,
        ("query", declared_as("const void*")),
        ("q_token_stride", c_int64),
        ("q_head_stride", c_int64),
        ("q_dtype", DTYPE),
        ("draft_mask", declared_as("const uint16_t*")),
        ("draft_mask_token_stride", c_int64),
        ("heads_per_cta_log2", c_int32),
        ("row_tiles_per_cta_log2", c_int32),
        ("tile_tokens_log2", c_int32),
        ("box_tokens_log2", c_int32),  # -1: gather rows without TMA
        ("records_per_rank", c_int32),
        ("verdict", declared_as("uint64_t*")),  # for the prefill launch that stands by, if any
    )


class PrefillParams(ctypes.Structure):
    _fields_ = laid_out(
        *GQA,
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
        *CUSTOM_MASK,
        ("kv_dtype", DTYPE),  # for the kernels that widen either 8-bit type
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
        ("stands_by", c_int32),  # behind a decode launch, whose verdict opens the scratch
        ("schedule", c_int32),  # which of the two that the kernel keeps
        ("saturating_clusters", c_int32),  # so many, on thin work, use all the memory bandwidth
        ("thin_cost", c_float),  # of a key tile of thin work, where one of full work costs 1
        ("pairs_heads", c_int32),  # on thin work, a cluster's two CTAs each take a tile of heads
    )


class MlaParams(ctypes.Structure):
    """Also of the launch that merges fixed chunks.

    The fields that every kernel reads end up side by side, so that it misses few cache lines.
    """

    _fields_ = laid_out(
        # The kernels that widen K read the query through these, and the others through maps.
        ("query", declared_as("const uint8_t*")),
        ("q_rotary", declared_as("const uint8_t*")),
        *((f"{x}_{axis}_bytes", c_int64) for x in ("q", "q_rotary") for axis in ("token", "head")),
        ("draft_mask_token_stride", c_int64),
        ("page_offsets", declared_as("const int32_t*")),
        ("k_rotary", declared_as("const uint8_t*")),
        ("k_rotary_page_bytes", c_int64),
        ("k_rotary_token_bytes", c_int64),
        *ATTENTION,
        *_SPLIT_KV,
        ("q_map", TensorMapBytes),
        ("q_rotary_map", TensorMapBytes),
        ("has_q_rotary_map", c_int32),  # otherwise q_map has whole rows
        ("query_spans_tokens", c_int32),  # the maps have all rows as one token's heads
        ("out_dtype", DTYPE),
        ("draft_mask", declared_as("const uint16_t*")),
        ("window_right", c_int32),
        ("window_left", c_int32),
        ("lists_rows", c_int32),  # the table has rows of the cache for each query token
        ("tokens_per_page", c_int32),
        ("page_reciprocal", c_uint32),
        ("q_dtype", DTYPE),
        ("table_width", c_int32),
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


def params_type_of(key: int) -> type[ctypes.Structure]:
    fields = KEY.unpack(key)
    return MlaParams if fields["fixed_chunks"] else PARAMS[Phase(fields["phase"])]
