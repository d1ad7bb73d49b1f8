"""The layouts that hopper-fmha kernels can read, and the params fields that describe them."""

import math
from collections.abc import Collection

from cubin_dispatch._core.errors import UnsupportedProblemError
from cubin_dispatch._core.launch import (
    PRIVATE_SCRATCH,
    Address,
    FieldValue,
    LaunchSpec,
    Number,
    Selection,
    TensorMap,
)
from cubin_dispatch._core.problem import (
    AttentionProblem,
    DType,
    MergeProblem,
    Operand,
    Scalar,
    Scale,
)
from cubin_dispatch._core.sizes import larger, smaller
from cubin_dispatch.selectors._features import HINTS, unhonoured
from cubin_dispatch.selectors._hopper.index import head_dim_step

_OUT_DTYPES = (DType.BF16, DType.FP16, DType.E4M3)
_COPY_BYTES = 16  # TMA and cp.async both move aligned runs of this size
_PANEL_BYTES = 128  # the widest swizzle
_SMALLEST_BOX_TOKENS = 8  # one period of the swizzle
# Keeps positions, windows and their differences inside the kernels' 32-bit arithmetic.
MAX_TOKENS = 1 << 30
# cap_logit subtracts two numbers near the cap, so a logit's error is about 2e-7 of it.
_LEAST_SOFT_CAP, _MOST_SOFT_CAP = 1e-6, 1e3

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
    if problem.soft_cap and not _LEAST_SOFT_CAP <= problem.soft_cap <= _MOST_SOFT_CAP:
        name = problem.argument_name("soft_cap")
        raise UnsupportedProblemError(
            f"sm_90 kernels are not accurate with {name}={problem.soft_cap:g}. "
            f"Pass a value from {_LEAST_SOFT_CAP:g} to {_MOST_SOFT_CAP:g}, or None for no cap."
        )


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
        step = head_dim_step(pool.dtype)
        if (width := pool.shape[-1]) % step:
            raise UnsupportedProblemError(
                f"{pool.name} has head_dim {width}, but sm_90 kernels need a multiple of "
                f"{step} in {pool.dtype}. Pad it to {width + -width % step} with zeros."
            )
        if any(stride % _COPY_BYTES for stride in pool.stride_bytes[:-1]):
            raise UnsupportedProblemError(
                f"{pool.name} has page, head and token strides of {pool.stride_bytes[:-1]} bytes, "
                f"but each must be a multiple of {_COPY_BYTES}. The cache is never copied: "
                "allocate it with aligned rows."
            )
    for rows in (problem.query, problem.out):
        if any(stride % 2 for stride in rows.strides[:-1]):
            raise UnsupportedProblemError(
                f"{rows.name} has token and head strides {rows.strides[:-1]}, but sm_90 kernels "
                "need even ones. Pass a contiguous tensor."
            )


def kv_capacity(problem: AttentionProblem) -> int:
    """No request has more keys."""
    pages = problem.page_table.shape[-1] if problem.page_table else 1
    return smaller(pages * problem.tokens_per_page, MAX_TOKENS)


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


def with_scratch(
    problem: AttentionProblem,
    launches: list[LaunchSpec],
    size: int,
    alignment: int = _COPY_BYTES,
    *,
    may_outgrow: bool = False,
) -> Selection:
    """Gives the launches `size` bytes to share, from the workspace unless they outgrow it."""
    space = problem.workspace
    address = Address(space.name, space.slot, space.reserved_bytes, alignment, round_up=True)
    workspace_bytes, own_bytes = space.reserved_bytes + alignment + size, 0
    # Callers size their workspaces for other kernels, and fixed chunks can need more.
    may_outgrow = may_outgrow or problem.batch_invariant
    if may_outgrow and (space.given_bytes or workspace_bytes) < workspace_bytes:
        address = address._replace(slot=PRIVATE_SCRATCH, offset_bytes=0)
        workspace_bytes, own_bytes = 0, alignment + size
    launches = [spec._replace(fields={**spec.fields, "scratch": address}) for spec in launches]
    return Selection(tuple(launches), workspace_bytes, own_bytes)


def pool_tensor_map(pool: Operand, kernel_head_dim: int, box_tokens: int) -> TensorMap:
    """Columns beyond the real head_dim are out of bounds, so TMA fills them with zeros."""
    pages, heads, tokens, width = pool.shape
    page_bytes, head_bytes, token_bytes = (
        stride or _COPY_BYTES for stride in pool.stride_bytes[:3]
    )
    panel_bytes = _PANEL_BYTES // (2 if kernel_head_dim * pool.dtype.itemsize % _PANEL_BYTES else 1)
    return TensorMap(
        address=Address.of(pool, _COPY_BYTES),
        dtype={DType.BF16: "BFLOAT16", DType.FP16: "FLOAT16"}.get(pool.dtype, "UINT8"),
        dims=(width, tokens, heads, pages),
        strides=(token_bytes, head_bytes, page_bytes),
        box=(panel_bytes // pool.dtype.itemsize, box_tokens, 1, 1),
        swizzle=f"{panel_bytes}B",
    )


def scale_fields(name: str, scale: Scale) -> dict[str, FieldValue]:
    if isinstance(scale.source, Scalar):
        return {name: Number(scale.source.name, scale.source.slot, scale.factor)}
    if scale.source is None:
        return {name: scale.factor}
    return {name: scale.factor, f"{name}_tensor": Address.of(scale.source)}


def addresses(problem: AttentionProblem, *names: str) -> dict[str, FieldValue]:
    """Of those operands that are given, in the fields of the same names."""
    return {name: Address.of(operand) for name in names if (operand := getattr(problem, name))}


def lse_unit(problem: AttentionProblem | MergeProblem) -> float:
    return math.log(2) if problem.natural_log_lse else 1.0


def attention_fields(problem: AttentionProblem) -> dict[str, FieldValue]:
    """What every attention kernel takes from the call, whatever the tiling."""
    out = problem.out
    page_size = smaller(larger(problem.tokens_per_page, 1), MAX_TOKENS)
    page_log2 = (page_size - 1).bit_length()
    window_left = MAX_TOKENS if problem.window_left is None else problem.window_left
    window_right = MAX_TOKENS if problem.window_right is None else problem.window_right
    fields: dict[str, FieldValue] = {
        "out": Address.of(out, 2 * out.dtype.itemsize),
        "out_token_stride": out.strides[0],
        "out_head_stride": out.strides[1],
        "key": Address.of(problem.key, _COPY_BYTES),
        "k_page_bytes": problem.key.stride_bytes[0],
        "k_token_bytes": problem.key.stride_bytes[2],
        "batch_size": problem.batch_size,
        "num_q_tokens": problem.query.shape[0],
        "max_q_len": problem.max_q_len,
        "num_pages": smaller(problem.key.shape[0], problem.value.shape[0]),
        "tokens_per_page_log2": page_log2,
        "out_dtype": problem.out.dtype,
        "tokens_per_page": page_size,
        "page_reciprocal": -(-(1 << 31 + page_log2) // page_size),
        "window_left": min(window_left, MAX_TOKENS),
        "window_right": 0 if problem.causal else min(window_right, MAX_TOKENS),
        "kv_capacity": kv_capacity(problem),
        **scale_fields("qk_scale", problem.qk_scale),
        **scale_fields("out_scale", problem.out_scale),
        **addresses(problem, "page_table", "kv_lens", "q_offsets", "lse", "sinks"),
    }
    if problem.page_table is not None:
        fields["table_request_stride"] = problem.page_table.strides[0]
    if problem.lse is not None:
        fields["lse_token_stride"], fields["lse_head_stride"] = problem.lse.strides
        fields["lse_unit"] = lse_unit(problem)
    if problem.sinks is not None:
        fields["sinks_dtype"] = problem.sinks.dtype
    return fields


def gqa_fields(problem: AttentionProblem) -> dict[str, FieldValue]:
    """Those, and what decode and prefill take as well."""
    v_page_bytes, v_head_bytes, v_token_bytes, _ = problem.value.stride_bytes
    fields: dict[str, FieldValue] = {
        **attention_fields(problem),
        "k_head_bytes": problem.key.stride_bytes[1],
        "value": Address.of(problem.value, _COPY_BYTES),
        "v_page_bytes": v_page_bytes,
        "v_head_bytes": v_head_bytes,
        "v_token_bytes": v_token_bytes,
        "head_dim_qk": problem.key.shape[-1],
        "head_dim_v": problem.value.shape[-1],
        "alibi": int(problem.alibi),
        "soft_cap": problem.soft_cap or 0.0,
        **addresses(problem, "page_offsets", "alibi_slopes"),
    }
    for name, scale in zip(("q_scale", "k_scale", "v_scale"), problem.input_scales, strict=True):
        fields |= scale_fields(name, scale or Scale(None))
        if scale is not None and isinstance(scale.source, Operand):
            fields[f"{name}_stride"] = scale.source.strides[0]
    if (table := problem.page_table) is not None:
        fields["table_width"] = smaller(table.shape[-1], (1 << 31) - 1)
        fields["table_v_offset"] = table.strides[1]
    return fields
