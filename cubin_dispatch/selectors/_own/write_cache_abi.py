"""The params of kernels/any_arch/write_cache.cu, which each family's bundle has a build of."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_uint32

from cubin_dispatch._core.struct_layout import declared_as
from cubin_dispatch.selectors._own.abi import DTYPE

KERNEL, SOURCE, THREADS = "write_cache", "any_arch/write_cache.cu", 256

_INDICES = ("positions", "requests", "page_offsets", "page_table")
_PART = (
    ("source", declared_as("const uint8_t*")),
    ("source_token_bytes", c_int64),
    ("source_head_bytes", c_int64),
    ("pool", declared_as("uint8_t*")),
    ("page_bytes", c_int64),
    ("head_bytes", c_int64),
    ("token_bytes", c_int64),
    ("scale_tensor", declared_as("const float*")),  # replaces `scale`
    ("scale_stride", c_int32),  # from head to head
    ("scale", c_float),
    ("source_dtype", DTYPE),
    ("pool_dtype", DTYPE),
    ("converts", c_int32),
    ("row_chunks", c_uint32),  # of 8 values
)


class WriteCacheParams(ctypes.Structure):
    """With null `requests`, `positions` count from the start of the cache."""

    _fields_ = (
        *((f"{part}_{name}", ctype) for part in "kv" for name, ctype in _PART),
        *((name, declared_as("const void*")) for name in _INDICES),
        *((f"{name}_dtype", DTYPE) for name in _INDICES),
        ("k_blocks", c_uint32),  # the rest of the grid writes V
        ("num_tokens", c_uint32),
        ("num_heads", c_uint32),
        ("num_pages", c_uint32),
        ("tokens_per_page", c_uint32),
        ("num_requests", c_uint32),
        ("table_width", c_uint32),
    )
