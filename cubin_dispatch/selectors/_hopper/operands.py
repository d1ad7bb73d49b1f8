"""The layouts that hopper-fmha kernels can read."""

import math
from collections.abc import Collection

from cubin_dispatch._core.errors import UnsupportedProblemError
from cubin_dispatch._core.launch import (
    Address,
    TensorMap,
    tensor_map_dtype,
)
from cubin_dispatch._core.problem import (
    AttentionProblem,
    DType,
    Operand,
)
from cubin_dispatch.selectors._features import HINTS, unhonoured
from cubin_dispatch.selectors._own.checks import check_even_strides, check_pool, check_soft_cap
from cubin_dispatch.selectors._own.fields import COPY_BYTES

_OUT_DTYPES = (DType.BF16, DType.FP16, DType.E4M3)
_PANEL_BYTES = 128  # the widest swizzle
_SMALLEST_BOX_TOKENS = 8  # one period of the swizzle
_KERNELS = "sm_90 kernels"

_NEEDS_BLACKWELL = "It needs a Blackwell GPU's kernels"
_ADVICE = {
    "kv_scales": "NVFP4 needs a Blackwell GPU's kernels; here, use bf16, fp16 or e4m3",
    "out_scales": "NVFP4 needs a Blackwell GPU's kernels; here, use bf16, fp16 or e4m3",
    "sage": "SageAttention needs a Blackwell GPU's kernels; here, use bf16, fp16 or e4m3",
    "window_cache": _NEEDS_BLACKWELL,
}

# The features that go with `attention_fields`, and with `gqa_fields`.
ATTENTION_FEATURES = HINTS | {
    *("lse", "returns_lse", "natural_log_lse", "q_offsets", "sinks", "pdl", "batch_invariant")
}
GQA_FEATURES = ATTENTION_FEATURES | {
    *("page_offsets", "causal", "window_left", "window_right", "soft_cap", "input_scales"),
    *("alibi", "alibi_slopes"),
}


def check_features(problem: AttentionProblem, honours: Collection[str], kernel: str) -> None:
    for feature, name in unhonoured(problem, honours):
        raise UnsupportedProblemError(
            f"The sm_90 {kernel} kernel cannot take {name}. {_ADVICE.get(feature, 'Leave it out')}."
        )
    for x in (problem.query, problem.key, problem.value):
        if x.dtype in (DType.NVFP4, DType.INT8):
            raise UnsupportedProblemError(
                f"No sm_90 kernel can take {x.name} in {x.dtype.name}. {_NEEDS_BLACKWELL}; here, "
                "use bf16, fp16 or e4m3."
            )
    check_soft_cap(problem, _KERNELS)


def check_layouts(problem: AttentionProblem) -> None:
    if problem.out.dtype not in _OUT_DTYPES:
        raise UnsupportedProblemError(
            f"sm_90 kernels cannot write {problem.out.dtype} output. Make {problem.out.name} or "
            f"{problem.argument_name('out_dtype')} bf16, fp16 or e4m3."
        )
    if problem.value.dtype != problem.key.dtype:
        raise UnsupportedProblemError(
            f"{problem.key.name} is {problem.key.dtype} but {problem.value.name} is "
            f"{problem.value.dtype}. sm_90 kernels need one dtype for K and V."
        )
    for pool in (problem.key, problem.value):
        check_pool(pool, _KERNELS)
    for rows in (problem.query, problem.out):
        check_even_strides(rows, _KERNELS)


def box_tokens_for(problem: AttentionProblem, tile_tokens: int) -> int:
    """The longest run of a tile's keys that never leaves its page."""
    table = problem.page_table
    has_one_page_each = table is None or (not problem.page_offsets and table.shape[-1] == 1)
    return tile_tokens if has_one_page_each else math.gcd(tile_tokens, problem.tokens_per_page)


def fits_tensor_map(pool: Operand) -> bool:
    """False for an empty pool and for broadcast axes, which a tensor map cannot describe."""
    axes = zip(pool.shape, pool.stride_bytes, strict=True)
    return all(size == 1 or (size != 0 and 0 < stride < 1 << 40) for size, stride in axes)


def uses_tma(problem: AttentionProblem) -> bool:
    """Otherwise K and V are gathered row by row."""
    has_long_runs = box_tokens_for(problem, _SMALLEST_BOX_TOKENS) == _SMALLEST_BOX_TOKENS
    return has_long_runs and all(map(fits_tensor_map, (problem.key, problem.value)))


def pool_tensor_map(pool: Operand, kernel_head_dim: int, box_tokens: int) -> TensorMap:
    """Columns beyond the real head_dim are out of bounds, so TMA fills them with zeros."""
    pages, heads, tokens, width = pool.shape
    page_bytes, head_bytes, token_bytes = (stride or COPY_BYTES for stride in pool.stride_bytes[:3])
    panel_bytes = _PANEL_BYTES // (2 if kernel_head_dim * pool.dtype.itemsize % _PANEL_BYTES else 1)
    return TensorMap(
        address=Address.of(pool, COPY_BYTES),
        dtype=tensor_map_dtype(pool.dtype),
        dims=(width, tokens, heads, pages),
        strides=(token_bytes, head_bytes, page_bytes),
        box=(panel_bytes // pool.dtype.itemsize, box_tokens, 1, 1),
        swizzle=f"{panel_bytes}B",
    )
