"""Fills the params fields that describe a call, whichever of our kernels serves it."""

import math

from cubin_dispatch._core.launch import (
    PRIVATE_SCRATCH,
    Address,
    FieldValue,
    LaunchSpec,
    Number,
    Selection,
)
from cubin_dispatch._core.problem import (
    AttentionProblem,
    MergeProblem,
    Operand,
    Scalar,
    Scale,
)
from cubin_dispatch._core.sizes import larger, smaller

COPY_BYTES = 16  # TMA and cp.async both move aligned runs of this size
# Keeps positions, windows and their differences inside the kernels' 32-bit arithmetic.
MAX_TOKENS = 1 << 30


def kv_capacity(problem: AttentionProblem) -> int:
    """No request has more keys."""
    pages = problem.page_table.shape[-1] if problem.page_table else 1
    return smaller(pages * problem.tokens_per_page, MAX_TOKENS)


def reciprocal_of(divisor: int) -> tuple[int, int]:
    """A factor and a shift, with which `__umulhi(2 * n, factor) >> shift` is n / divisor."""
    shift = (divisor - 1).bit_length()
    return -(-(1 << 31 + shift) // divisor), shift


def with_scratch(
    problem: AttentionProblem,
    launches: list[LaunchSpec],
    size: int,
    alignment: int = COPY_BYTES,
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
    page_reciprocal, page_log2 = reciprocal_of(page_size)
    window_left = MAX_TOKENS if problem.window_left is None else problem.window_left
    window_right = MAX_TOKENS if problem.window_right is None else problem.window_right
    fields: dict[str, FieldValue] = {
        "out": Address.of(out, 2 * out.dtype.itemsize),
        "out_token_stride": out.strides[0],
        "out_head_stride": out.strides[1],
        "key": Address.of(problem.key, COPY_BYTES),
        "k_page_bytes": problem.key.stride_bytes[0],
        "k_token_bytes": problem.key.stride_bytes[2],
        "batch_size": problem.batch_size,
        "num_q_tokens": problem.query.shape[0],
        "max_q_len": problem.max_q_len,
        "num_pages": smaller(problem.key.shape[0], problem.value.shape[0]),
        "tokens_per_page_log2": page_log2,
        "out_dtype": problem.out.dtype,
        "tokens_per_page": page_size,
        "page_reciprocal": page_reciprocal,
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
        "value": Address.of(problem.value, COPY_BYTES),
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


def mask_fields(problem: AttentionProblem) -> dict[str, FieldValue]:
    fields = addresses(problem, "mask_bits", "mask_offsets", "prefix_lens", "item_positions")
    if (bits := problem.mask_bits) is not None:
        (requests, tokens, width), (request_bytes, token_bytes, _) = bits.shape, bits.strides
        span = (requests - 1) * request_bytes + (tokens - 1) * token_bytes + width
        fields |= {
            "has_mask_bits": 1,
            "mask_bytes": 0 if 0 in bits.shape else span,
            "mask_request_bytes": request_bytes,
            "mask_token_bytes": token_bytes,
            "mask_tokens": MAX_TOKENS if tokens == 1 else smaller(tokens, MAX_TOKENS),
            "mask_keys": smaller(8 * width, MAX_TOKENS),
        }
    if (ranges := problem.key_ranges) is not None:
        fields |= {"key_ranges": Address.of(ranges), "ranges_token_stride": ranges.strides[0]}
    if (positions := problem.item_positions) is not None:
        fields["items_request_stride"] = positions.strides[0]
        fields["items_width"] = smaller(positions.shape[1], MAX_TOKENS)
    return fields
