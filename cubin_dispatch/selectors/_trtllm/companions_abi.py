"""The argument structs of our kernels that run before and after a trtllm-gen cubin."""

import ctypes
from ctypes import c_float, c_int32, c_int64

from cubin_dispatch._core.struct_layout import declared_as, layout_id
from cubin_dispatch.selectors._own import write_cache_abi as write_cache

BUNDLE = "trtllm-companions"
_REVISION = 1


class PrepareParams(ctypes.Structure):
    """A null pointer turns its job off."""

    _fields_ = (
        ("counters", declared_as("int32_t*")),
        ("scale", declared_as("const float*")),
        ("scale_log2", declared_as("float*")),
        ("q_offsets", declared_as("const int32_t*")),
        ("kv_offsets", declared_as("const int32_t*")),  # if set, kv_lens is written from it
        ("kv_lens", declared_as("int32_t*")),
        ("sinks", declared_as("const float*")),
        ("out", declared_as("uint4*")),
        ("stats", declared_as("float2*")),
        ("source_table", declared_as("const int32_t*")),  # [requests, source_rows, source_width]
        ("table", declared_as("int32_t*")),  # [requests, table_rows, source_width * parts]
        ("out_token_chunks", c_int64),  # of 16 bytes
        ("num_counters", c_int32),
        ("num_tokens", c_int32),
        ("num_heads", c_int32),
        ("max_q_len", c_int32),
        ("causal", c_int32),
        ("scale_factor", c_float),
        ("source_rows", c_int32),  # of two rows, the second is V's
        ("source_width", c_int32),
        ("source_pages", c_int32),
        ("table_rows", c_int32),
        ("parts", c_int32),  # in a page
        ("part_tokens", c_int32),
        # Part i of page p has the entry p * page_step + i * part_step.
        ("k_page_step", c_int32),
        ("k_part_step", c_int32),
        ("v_page_step", c_int32),
        ("v_part_step", c_int32),
    )


class ReduceParams(ctypes.Structure):
    _fields_ = (
        ("partial_stats", declared_as("const float2*")),
        ("partial_out", declared_as("const uint4*")),
        ("q_offsets", declared_as("const int32_t*")),
        ("kv_lens", declared_as("const int32_t*")),
        ("top_k_lens", declared_as("const int32_t*")),
        ("sinks", declared_as("const float*")),
        ("scale_log2_tensor", declared_as("const float*")),  # replaces scale_log2
        ("out", declared_as("uint4*")),
        ("stats", declared_as("float2*")),
        ("scale_log2", c_float),
        ("sum_factor", c_float),  # by which the first kernel's sums are too large
        ("num_tokens", c_int32),
        ("num_heads", c_int32),
        ("max_q_len", c_int32),
        ("top_k", c_int32),  # 0: dense
        ("splits", c_int32),
        ("tile_rows", c_int32),
        ("tile_heads", c_int32),
        ("tile_columns", c_int32),
        ("column_slices", c_int32),
        ("ctas_per_tile", c_int32),
    )


class LseParams(ctypes.Structure):
    _fields_ = (
        ("stats", declared_as("float2*")),
        ("lse", declared_as("float*")),
        ("token_stride", c_int64),
        ("head_stride", c_int64),
        ("count", c_int64),
        ("num_heads", c_int32),
        ("factor", c_float),  # from base 2 to the base that was asked for
    )


# Kernel name to its struct and the most threads that it is launched with.
KERNELS: dict[str, tuple[type[ctypes.Structure], int]] = {
    "prepare": (PrepareParams, 256),
    "reduce_splits": (ReduceParams, 512),
    "write_lse": (LseParams, 1024),
    write_cache.KERNEL: (write_cache.WriteCacheParams, write_cache.THREADS),
}
LAYOUT_ID = "+".join(layout_id(params_type, _REVISION) for params_type, _ in KERNELS.values())


def file_name(kernel: str, arch: int) -> str:
    """Hopper has a build too, so that they can be tested without a Blackwell GPU."""
    return f"{kernel}_{'sm_90' if arch == 90 else 'sm_100f'}.cubin"
